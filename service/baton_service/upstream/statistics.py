"""A LeRobot checkpoint's normalization, in NumPy, for an upstream server that applies none."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file

from baton_client.wire import Floats
from baton_service.errors import SetupError
from baton_service.state_bounds import StateBounds, compute_state_bounds
from baton_service.value_ranges import estimate_range, get_interval

_STATISTIC_NAMES = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
# Baton applies the first two. The server does the work of the others, or they do not change values.
_SUPPORTED_STEPS = {
    "normalizer_processor",
    "unnormalizer_processor",
    "device_processor",
    "pi0_new_line_processor",
    "pi05_prepare_state_tokenizer_processor_step",
    "rename_observations_processor",
    "smolvla_new_line_processor",
    "to_batch_processor",
    "tokenizer_processor",
}


@dataclass(frozen=True)
class FeatureScale:
    """The affine map `value = offset + scale * normalized`, to which each of LeRobot's modes reduces."""

    offset: NDArray[np.float64]
    scale: NDArray[np.float64]
    bounds: StateBounds | None
    value_range: tuple[list[float], list[float]] | None

    def normalize(self, values: Floats) -> Floats:
        trained_values = self.bounds.apply(values) if self.bounds else values
        return np.asarray((trained_values - self.offset) / self.scale, np.float32)

    def unnormalize(self, values: Floats) -> Floats:
        return np.asarray(self.offset + self.scale * values, np.float32)


@dataclass(frozen=True)
class CheckpointStatistics:
    policy_type: str
    state: FeatureScale
    action: FeatureScale
    unsupported_steps: list[str]
    """Processor steps that change values, and that only the server could apply."""

    def compute_digest(self) -> str:
        arrays = [self.state.offset, self.state.scale, self.action.offset, self.action.scale]
        return hashlib.sha256(np.concatenate(arrays).tobytes()).hexdigest()


def load_statistics(checkpoint: str, state_dim: int, action_dim: int) -> CheckpointStatistics:
    """Read the processor files of a directory or hub id, without the weights. Raises SetupError."""
    try:
        directory = Path(checkpoint).expanduser()
        if not directory.exists():
            repository, _, revision = checkpoint.partition("@")
            patterns = ["config.json", "policy_*processor*"]
            directory = Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
        steps = {
            step.get("registry_name") or step["class"]: step
            for name in ("policy_preprocessor.json", "policy_postprocessor.json")
            for step in json.loads((directory / name).read_bytes())["steps"]
        }
        return CheckpointStatistics(
            json.loads((directory / "config.json").read_bytes())["type"],
            _read_scale(directory, steps["normalizer_processor"], "observation.state", "STATE", state_dim),
            _read_scale(directory, steps["unnormalizer_processor"], "action", "ACTION", action_dim),
            [name for name, step in steps.items() if name not in _SUPPORTED_STEPS and _is_enabled(step)],
        )
    except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
        expected = "the directory or hub id of a LeRobot checkpoint with its policy_*processor files"
        raise SetupError(f"upstream.checkpoint: expected {expected}, got {checkpoint!r}: {error!r}") from error


def _is_enabled(step: dict[str, Any]) -> bool:
    return bool(step.get("config", {}).get("enabled", True))


def _read_scale(directory: Path, step: dict[str, Any], feature: str, feature_type: str, size: int) -> FeatureScale:
    tensors = load_file(directory / step["state_file"]) if "state_file" in step else {}
    values = {
        key.rpartition(".")[2]: tensor.astype(np.float64).reshape(-1)
        for key, tensor in tensors.items()
        if key.rpartition(".")[0] == feature
    }
    mode = step["config"]["norm_map"].get(feature_type, "IDENTITY")
    stats = {feature: values}
    value_range = estimate_range(stats, feature, size)
    if mode == "IDENTITY":
        return FeatureScale(np.zeros(size), np.ones(size), None, value_range)

    for name in _STATISTIC_NAMES[mode]:
        if not _is_finite_vector(values.get(name), size):
            received = f"{values[name].size} values, {values[name]!s:.200}" if name in values else "nothing"
            raise SetupError(f"upstream.checkpoint: expected {size} finite values as {feature}.{name}, got {received}")
    first, second = (values[name] for name in _STATISTIC_NAMES[mode])
    epsilon = step["config"].get("eps", 1e-8)
    interval = get_interval(stats, feature, _STATISTIC_NAMES[mode], size)
    assert interval is not None
    bounds = compute_state_bounds(interval, get_interval(stats, feature, ("min", "max"), size))
    if mode == "MEAN_STD":
        return FeatureScale(first, second + epsilon, bounds, value_range)
    scale = np.where(first == second, epsilon, second - first) / 2
    return FeatureScale(first + scale, scale, bounds, value_range)


def _is_finite_vector(values: NDArray[np.float64] | None, size: int) -> bool:
    return values is not None and values.size == size and bool(np.isfinite(values).all())
