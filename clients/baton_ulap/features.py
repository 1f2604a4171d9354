"""Runs the frozen encoder over each episode once, and keeps the result."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from baton_client.bundle import Manifest
from baton_client.frames import stretch
from baton_ulap.data import Trajectory

_IMAGES_PER_PASS = 32


def encode_views(encoder: nn.Module, images: Tensor) -> Tensor:
    """uint8 (B, views, height, width, 3) to (B, views, tokens, width), for training and for export alike."""
    # The cast comes first: TensorRT accepts uint8 only as a graph input that feeds a Cast.
    features: Tensor = encoder(images.float().flatten(0, 1).permute(0, 3, 1, 2) / 255)
    return features.reshape(*images.shape[:2], *features.shape[1:])


def seen_frames(trajectory: Trajectory, manifest: Manifest) -> Tensor:
    """uint8 (frames, cameras, height, width, 3), as the robot will stretch them."""
    views = [[stretch(frame, size) for frame in trajectory.images[name]] for name, size in manifest.cameras.items()]
    return torch.from_numpy(np.array(views)).transpose(0, 1)


def fingerprint(tensors: Iterable[Tensor], *facts: object) -> str:
    digest = hashlib.sha256(repr(facts).encode())
    for tensor in tensors:
        digest.update(np.ascontiguousarray(tensor.cpu().numpy()))
    return digest.hexdigest()[:32]


def save_whole(tensors: dict[str, Tensor], path: Path) -> None:
    """An interrupted run leaves the old file or the new, and never half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, partial)
    partial.replace(path)


class Features:
    def __init__(self, encoder: nn.Module, manifest: Manifest, device: str, cache: Path | None) -> None:
        self._encoder, self._manifest, self._device, self._cache = encoder, manifest, device, cache
        self._maker = fingerprint(encoder.state_dict().values(), manifest.cameras)

    @torch.no_grad()
    def of(self, trajectory: Trajectory) -> Tensor:
        """float16 (frames, cameras, tokens, width)."""
        name = fingerprint([], self._maker, trajectory.source, list(trajectory.ticks))
        path = self._cache / f"{name}.safetensors" if self._cache and trajectory.source else None
        if path and path.exists():
            return load_file(path)["features"]
        passes = seen_frames(trajectory, self._manifest).split(max(1, _IMAGES_PER_PASS // len(self._manifest.cameras)))
        features = torch.cat([encode_views(self._encoder, part.to(self._device)).half().cpu() for part in passes])
        if path:
            save_whole({"features": features}, path)
        return features
