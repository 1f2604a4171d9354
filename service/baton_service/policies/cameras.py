"""Which cameras a robot sends, and under what names."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from baton_service.errors import SetupError
from baton_service.settings import PolicySettings


@dataclass(frozen=True)
class Camera:
    name: str
    key: str
    """Its name on the way into the checkpoint's preprocessor."""
    feature: str
    """Its name on the way out."""
    size: tuple[int, int]
    optional: bool = False


def _short(key: str) -> str:
    return key.removeprefix("observation.").removeprefix("images.")


def listed_cameras(features: dict[str, Any], renames: dict[str, str]) -> list[Camera]:
    """Under the names of the training data. LeRobot fills the blank ones itself, and then masks them."""
    sent_as = {feature: sent for sent, feature in renames.items()}
    return [
        Camera(_short(sent_as.get(key, key)), sent_as.get(key, key), key, tuple(feature.shape[1:]))
        for key, feature in features.items()
        if "empty_camera_" not in key
    ]


def untrained_optional(cameras: list[Camera], measured: Collection[str]) -> list[Camera]:
    """A fine-tuned config keeps every camera of its base. The dataset's statistics, `measured`, show which it had."""
    marked = [replace(camera, optional=not {camera.key, camera.feature} & set(measured)) for camera in cameras]
    return cameras if all(camera.optional for camera in marked) else marked


def as_declared(cameras: list[Camera], settings: PolicySettings) -> list[Camera]:
    names = [camera.name for camera in cameras]
    robots_name = {_short(theirs): ours for ours, theirs in settings.cameras.items()}
    if len(robots_name) < len(settings.cameras) or not robots_name.keys() <= set(names):
        raise SetupError(f"cameras: expected to rename each of {names} at most once, got {settings.cameras}")
    names = [robots_name.get(name, name) for name in names]
    if len(set(names)) < len(names):
        raise SetupError(f"cameras: expected a different name for each, got {names}")
    optional = {*settings.optional_cameras, *(name for name, c in zip(names, cameras, strict=True) if c.optional)}
    if not optional < set(names):
        raise SetupError(f"optional_cameras: expected some but not all of {names}, got {sorted(optional)}")
    return [
        replace(camera, name=name, size=settings.camera_size or camera.size, optional=name in optional)
        for camera, name in zip(cameras, names, strict=True)
    ]
