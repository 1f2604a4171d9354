"""The host's side of one batch. While the GPU runs one lane's batch, another lane prepares the next."""

import contextlib
import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from baton_client.wire import Floats
from baton_service.engine.buffers import PackedInputs
from baton_service.engine.request import Request
from baton_service.engine.sampler import FlowModel
from baton_service.engine.shapes import Shape, Shapes
from baton_service.engine.vllm_backbone import VllmBackbone
from baton_service.policies.loading import Policy

_STAGED_BYTES = 64 << 20  # of frames at a time, so that huge ones cannot take the device's memory
_TARGET_LIMIT = 10.0  # in normalised units: far past all training data, and finite for a joint that never moved


class Lane:
    """For one thread at a time."""

    def __init__(self, policy: Policy, model: FlowModel, shapes: Shapes, backbone: VllmBackbone | None) -> None:
        self._spec, self._model, self._shapes, self._backbone = policy.spec, model, shapes, backbone
        self._processing, self._generator = copy.deepcopy(policy.processing), torch.Generator()
        self._generator.seed()
        self.stream = torch.cuda.Stream() if policy.hardware.device.type == "cuda" else None
        sizes = (next(iter(shapes)), math.prod(policy.spec.state_shape), model.noise_shape)
        self._packed = PackedInputs(*sizes, torch.device("cpu"), pinned=self.stream is not None)

    def active(self) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.stream(self.stream) if self.stream else contextlib.nullcontext()

    def prepare(self, requests: Sequence[Request]) -> tuple[Shape, Tensor, Tensor]:
        """The batch's shape, its images on their way to the device, and its other inputs, padded and packed.

        Every request must hold as many images.
        """
        images, count = (self._backbone.states if self._backbone else self._images)(requests), len(requests)
        states, prompts = [r.state for r in requests], [r.prompt for r in requests]
        state, texts, ahead = self._processing.model_inputs(states, prompts, self._ahead(requests))
        guided = any(request.guidance for request in requests)
        shape = self._shapes.fit(count, len(images) // count, max(map(len, texts)), guided=guided)

        packed, fields = self._packed.of(shape)
        packed.numpy().fill(0)
        tokens, token_counts, states_held, _, guidance, target, pull = (field.numpy() for field in fields)
        states_held[:count], noise = state, fields[3].normal_(generator=self._generator)
        for row, (request, text) in enumerate(zip(requests, texts, strict=True)):
            tokens[row, : len(text)], token_counts[row], guidance[row] = text, len(text), request.guidance
            if request.seed is not None:  # drawn on the CPU, so that a seed means the same on every device
                noise[row].normal_(generator=torch.Generator().manual_seed(request.seed))
            if ahead is not None and request.ahead is not None:
                steps = len(request.ahead)
                target[row, :steps, : ahead.shape[2]] = ahead[row, :steps].clamp(-_TARGET_LIMIT, _TARGET_LIMIT)
                # 1 if committed, and fading if only planned. Later steps have no target at all.
                pull[row, :steps, 0] = np.minimum(np.arange(steps, 0, -1) / (steps - request.committed + 1), 1)
        return shape, images, packed

    def finish(self, requests: Sequence[Request], actions: Tensor) -> Floats:
        """From the model's chunks for the last `prepare` to the robots' units."""
        chunks = self._processing.robot_actions(actions[:, : self._spec.horizon, : self._spec.action_dim])
        for chunk, request in zip(chunks, requests, strict=True):
            if request.ahead is not None:
                chunk[: request.committed] = request.ahead[: request.committed]
        return chunks

    def _images(self, requests: Sequence[Request]) -> Tensor:
        """(frames, 3, H, W). They cross to the device as bytes and are resized there, a pass for each size."""
        frames = [image for request in requests for image in request.images if image is not None]
        by_size = defaultdict(list)
        for slot, frame in enumerate(frames):
            by_size[frame.shape].append(slot)
        pieces: list[Tensor] = []
        order: list[int] = []
        for size, slots in by_size.items():
            for some in itertools.batched(slots, max(1, _STAGED_BYTES // frames[slots[0]].nbytes)):
                staged = torch.empty(len(some), *size, dtype=torch.uint8, pin_memory=self.stream is not None)
                np.stack([frames[slot] for slot in some], out=staged.numpy())
                pieces.append(self._model.fit_images(staged))
                order += some
        if len(pieces) > 1:
            fitted = dict(zip(order, itertools.chain(*pieces), strict=True))
            pieces = [torch.stack([fitted[slot] for slot in range(len(frames))])]
        return pieces[0]

    def _ahead(self, requests: Sequence[Request]) -> Tensor | None:
        """Each request's actions to continue, as one array. What lies past a request's own is never read."""
        lengths = [0 if request.ahead is None else len(request.ahead) for request in requests]
        if not any(lengths):
            return None
        ahead = np.zeros((len(requests), max(lengths), self._spec.action_dim), np.float32)
        for row, request in zip(ahead, requests, strict=True):
            if request.ahead is not None:
                row[: len(request.ahead)] = request.ahead
        return torch.from_numpy(ahead)
