"""ULAP on the robot, run by ONNX Runtime."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import platformdirs

from baton_client.bundle import Bundle, file_hash
from baton_client.errors import PredictorError
from baton_client.frames import stretch
from baton_client.observation import read_cameras, read_pixels, read_state, tidy
from baton_client.wire import Floats, Pixels

Provider = Literal["tensorrt", "cuda", "cpu"]
_PROVIDERS: dict[Provider, str] = {  # the best first
    "tensorrt": "TensorrtExecutionProvider",
    "cuda": "CUDAExecutionProvider",
    "cpu": "CPUExecutionProvider",
}
# Matches a serialized ValueInfoProto up to its elem_type, where that is UINT8 (2).
_UINT8_VALUE_INFO = re.compile(rb"(\n(?:\x06images|\x04view|\x07permute)\x12.\n.\x08)\x02", re.DOTALL)


def upgrade_graph(model: bytes) -> bytes:
    """Declare the frames as float32 in a graph that transposes them as uint8, which TensorRT rejects.

    Bundles from earlier releases reshape `images` to `view`, transpose that to `permute`, and only then cast. Their
    three type declarations are patched in place, because the client does not depend on the `onnx` package.
    """
    patched, match_count = _UINT8_VALUE_INFO.subn(b"\\g<1>\x01", model)
    return patched if match_count > 1 else model  # a current graph declares only `images` as uint8


def cache_folder() -> Path:
    return platformdirs.user_cache_path("baton")


@dataclass(frozen=True)
class Prediction:
    actions: Floats  # (horizon, action_dim)
    risk: float


class Predictor:
    """Holds no episode state, so robots in one process can share it.

    Without a `provider` it takes the best that ONNX Runtime can start. The attribute says which that was.
    """

    provider: Provider

    def __init__(self, path: str | os.PathLike[str], provider: Provider | None = None) -> None:
        path = Path(path).expanduser()
        bundle = Bundle.load(path)
        self.hash, self.manifest, self._banks = file_hash(path), bundle.manifest, bundle.banks
        self._tasks = {tidy(task): index for index, task in enumerate(bundle.manifest.tasks)}
        try:
            self._open(bundle, provider)
            self.latency_s = self._warm_up()
        except PredictorError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise PredictorError(f"{path} holds a model that does not run here: {error}") from error

    def knows(self, prompt: str) -> bool:
        return tidy(prompt) in self._tasks

    def predict(
        self, observation: Mapping[str, Any], history: Floats, prompt: str, earlier: Mapping[str, Pixels] | None = None
    ) -> Prediction:
        """`history` holds the last executed actions, (steps, action_dim), and `earlier` the images from before them."""
        manifest, task = self.manifest, self._tasks[tidy(prompt)]
        moments: list[Mapping[str, Any]] = [observation, {"images": earlier}]
        views = [
            stretch(read_pixels(f"images.{camera}", frame), manifest.cameras[camera])
            for moment in moments[: 1 + manifest.previous_frames]
            for camera, frame in read_cameras(moment, manifest.cameras).items()
        ]
        inputs: dict[str, Any] = {
            "images": np.stack(views, dtype=self._image_dtype),
            "state": read_state(observation, manifest.state_dim),
            "history": np.asarray(history, np.float32),
            "task": np.array(task, np.int64),
        }
        actions, embedding = self._session.run(None, {name: value[None] for name, value in inputs.items()})
        return Prediction(actions[0], self._banks[task].risk(embedding[0]))

    def _open(self, bundle: Bundle, wanted: Provider | None) -> None:
        try:
            import onnxruntime  # an extra, because a Jetson needs NVIDIA's own build of it
        except ImportError as error:
            raise PredictorError("a predictor needs ONNX Runtime: pip install onnxruntime") from error
        built = [ours for ours, name in _PROVIDERS.items() if name in onnxruntime.get_available_providers()]
        if wanted not in (None, *built):
            raise PredictorError(f"provider: expected one of {built}, which this ONNX Runtime has, got {wanted!r}")
        chosen = built[built.index(wanted) :] if wanted else built  # each leaves what it cannot run to the next
        engines = cache_folder() / "tensorrt" / self.hash
        if "tensorrt" in chosen:
            engines.mkdir(parents=True, exist_ok=True)
        settings = {"tensorrt": {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(engines)}}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # the other cores belong to the control loop and the cameras
        self.is_int8 = chosen == ["cpu"] and bundle.int8_model is not None
        model = upgrade_graph(bundle.model) if "tensorrt" in chosen else bundle.model
        self._session = onnxruntime.InferenceSession(
            bundle.int8_model if self.is_int8 else model,
            options,
            providers=[(_PROVIDERS[ours], settings.get(ours, {})) for ours in chosen],
        )
        input_types = {tensor.name: tensor.type for tensor in self._session.get_inputs()}
        self._image_dtype = np.float32 if input_types.get("images") == "tensor(float)" else np.uint8
        self.provider = next(ours for ours in chosen if _PROVIDERS[ours] in self._session.get_providers())
        if wanted not in (None, self.provider):
            raise PredictorError(f"provider: ONNX Runtime could not start {wanted!r}; its own log says why")

    def _warm_up(self) -> float:
        """Also shows that the model is the one that the manifest describes. Returns the time of a warm decision."""
        manifest = self.manifest
        images = {camera: np.zeros((*size, 3), np.uint8) for camera, size in manifest.cameras.items()}
        blank = {"images": images, "state": np.zeros(manifest.state_dim)}
        history = np.zeros((manifest.steps, manifest.action_dim), np.float32)
        for task in (manifest.tasks[0], manifest.tasks[-1]):
            started = time.perf_counter()
            actions = self.predict(blank, history, task, images).actions
        if actions.shape != (manifest.horizon, manifest.action_dim) or not np.isfinite(actions).all():
            raise ValueError(
                f"expected {manifest.horizon} finite actions of {manifest.action_dim}, got {actions.shape}"
            )
        return time.perf_counter() - started
