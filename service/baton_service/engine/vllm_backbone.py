"""GR00T's backbone on a stock `vllm serve`, in place of our own."""

import base64
import copy
import json
import logging
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import cv2
import httpx
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from baton_client.errors import Refusal
from baton_service.engine.backend import probe_for
from baton_service.engine.request import Request
from baton_service.errors import SetupError
from baton_service.kernels.plain import Stream
from baton_service.policies.groot import Groot
from baton_service.policies.groot_processing import GrootProcessing
from baton_service.policies.loading import Policy
from baton_service.settings import PolicySettings

logger = logging.getLogger(__name__)

# Of the states after LayerNorm: the RMS error of the median token, and of the worst. They leave room for bf16.
_MOST_USUAL_ERROR, _MOST_ERROR = 0.05, 0.5
_UNCOMPRESSED = (cv2.IMWRITE_PNG_COMPRESSION, 0, cv2.IMWRITE_PNG_FILTER, cv2.IMWRITE_PNG_FILTER_NONE)
_TRUSTED_S = 30.0
_TIMEOUT_S, _FIRST_TIMEOUT_S = 10.0, 300.0


class _Fetched(nn.Module):
    """Stands in for `Qwen3VL`. What it is given as one camera's image is already the backbone's output."""

    head: Tensor

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        for name in ("head", "image_slots"):
            self.register_buffer(name, backbone.get_buffer(name))

    def forward(self, states: Tensor, tokens: Tensor) -> Stream:
        return Stream(states[:, 0, : self.head.shape[1] + tokens.shape[1]].contiguous())


class VllmBackbone:
    """Takes the policy's own backbone out, once a probe has shown that the server's is the same. For any thread."""

    def __init__(self, policy: Policy, settings: PolicySettings) -> None:
        model, processing = policy.model, policy.processing
        if not (isinstance(model, Groot) and isinstance(processing, GrootProcessing)):
            raise SetupError(
                f"backbone: expected none, as only Baton's own GR00T pass can use vLLM, got {policy.family}"
            )
        self._processing, self._tokenizing = copy.deepcopy(processing), threading.Lock()
        _, self._start, self._width = model.backbone.head.shape
        self.states_shape = (self._start + processing.max_tokens, self._width)
        self._device, self._dtype = policy.hardware.device, policy.hardware.compute.dtype
        url, limits = str(settings.backbone).rstrip("/").removesuffix("/v1"), httpx.Limits(keepalive_expiry=4)
        self._http = httpx.Client(base_url=url, limits=limits, trust_env=False)
        self._threads = ThreadPoolExecutor(2 * settings.max_batch + 2, "baton-vllm")
        self._verified_at = -math.inf

        # Coarse noise, different for each frame, shows a wrong weight, order or image size.
        rng, blank = np.random.default_rng(0), probe_for(policy.spec)
        sizes = list(policy.spec.cameras.values()) * len(policy.spec.frame_offsets)
        images: list[Any] = [cv2.resize(rng.integers(0, 256, (8, 8, 3), np.uint8), size[::-1]) for size in sizes]
        self._probe = replace(blank, images=images, prompt="Put the red block in the bowl.")
        tokens = torch.tensor(processing.model_inputs([blank.state], [self._probe.prompt])[1], device=self._device)
        fitted = model.fit_images(torch.from_numpy(np.stack(images)))
        self._expected = model.backbone(fitted[None], tokens).total()[0].cpu()
        try:
            self._verify(_FIRST_TIMEOUT_S)
        except (httpx.HTTPError, ValueError, KeyError) as error:
            raise SetupError(
                f"backbone: cannot use {url}: {error}. Start it as `baton export-backbone` says"
            ) from error
        model.backbone = _Fetched(model.backbone)  # type: ignore[assignment]
        torch.cuda.empty_cache()

    def states(self, requests: Sequence[Request]) -> Tensor:
        """(len(requests), *states_shape), padded on the right. Raises Refusal if the server is away or changed."""
        is_due = time.monotonic() - self._verified_at > _TRUSTED_S  # it may have been started again, on other weights
        check = self._threads.submit(self._verify, _TIMEOUT_S) if is_due else None
        answers = [self._threads.submit(self._fetch, request, _TIMEOUT_S) for request in requests]
        states = torch.zeros(len(requests), *self.states_shape, dtype=self._dtype)
        try:
            if check and (fault := check.exception()):
                raise httpx.TransportError(str(fault))
            for row, answer in zip(states, answers, strict=True):
                row[: len(answer.result())] = answer.result()
        except httpx.HTTPError as error:
            self._verified_at = -math.inf
            if isinstance(error, httpx.HTTPStatusError) and error.response.status_code == httpx.codes.BAD_REQUEST:
                raise  # one observation is at fault, and the batcher finds it
            logger.error("The vLLM server cannot be used: %r", error)
            raise Refusal("unavailable", "the backbone's server is away or has changed", retry_after_ms=1000) from error
        return states

    def _verify(self, timeout_s: float) -> None:
        theirs, ours = (
            functional.layer_norm(states.float(), (self._width,), eps=1e-12)
            for states in (self._fetch(self._probe, timeout_s), self._expected)
        )
        errors = (theirs - ours).square().mean(1).sqrt()
        usual = float(errors.median())
        logger.info("vLLM's states differ from ours by %.2g, and at worst by %.2g.", usual, errors.max())
        if not (usual <= _MOST_USUAL_ERROR and errors.max() <= _MOST_ERROR):
            raise ValueError(
                f"its states differ from this checkpoint's by {usual:.1%}, and at worst {errors.max():.1%}"
            )
        self._verified_at = time.monotonic()

    def _fetch(self, request: Request, timeout_s: float) -> Tensor:
        with self._tokenizing:
            text, length = self._processing.text_of(request.prompt), self._processing.count_tokens(request.prompt)
        # As token ids with images beside them, vLLM answers 200 with wrong states.
        images = [{"type": "image_url", "image_url": {"url": self._data_url(image)}} for image in request.images]
        content = [*images * self._processing.frame_repeats, {"type": "text", "text": text}]
        body = {
            "messages": [{"role": "user", "content": content}],
            "task": "token_embed",
            "use_activation": False,
            "encoding_format": "bytes",
            "embed_dtype": str(self._dtype).removeprefix("torch."),
        }
        reply = self._http.post("/pooling", json=body, timeout=timeout_s)
        if reply.is_error:
            raise httpx.HTTPStatusError(f"{reply.status_code} {reply.text:.300}", request=reply.request, response=reply)
        shape, expected = json.loads(reply.headers["metadata"])["data"][0]["shape"], [self._start + length, self._width]
        if shape != expected:  # as when a prompt spells a special token, which vLLM would obey
            raise ValueError(f"expected states of shape {expected}, got {shape}")
        return torch.frombuffer(bytearray(reply.content), dtype=self._dtype).view(shape)

    def _data_url(self, image: np.ndarray | None) -> str:
        """Already of the model's size, so that vLLM resizes nothing."""
        fitted = self._processing.fit_images(torch.tensor(image)[None], torch.device("cpu"))[0]
        pixels = fitted.mul(255).round().byte().flip(0).permute(1, 2, 0).contiguous().numpy()
        return "data:image/png;base64," + base64.b64encode(cv2.imencode(".png", pixels, _UNCOMPRESSED)[1].data).decode()
