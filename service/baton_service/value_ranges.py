"""The ranges of states and actions in training, from LeRobot's statistics in any of their forms."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Robots clamp actions to the range, so an estimate extends each end of an interval by this fraction of its width.
# For normally distributed values, each result is 3.5 to 4.5 standard deviations from the mean.
_RANGE_MARGINS = {("mean", "std"): 0.25, ("q01", "q99"): 0.25, ("q10", "q90"): 1.0}


def get_interval(
    stats: dict[str, Any] | None, key: str, names: tuple[str, ...], size: int
) -> NDArray[np.float64] | None:
    """Return the (2, size) interval that the pair `names` describes: its two ends, or mean ± 3 std.

    Scalars are broadcast, and per-step statistics are merged. Returns None if the pair is missing, is not finite or
    has another size.
    """
    entry = (stats or {}).get(key, {})
    if not entry.keys() >= set(names):
        return None
    low, high = (np.atleast_1d(np.asarray(entry[name], np.float64)) for name in names)
    if not all(values.shape[-1] in (1, size) and np.isfinite(values).all() for values in (low, high)):
        return None
    if names == ("mean", "std"):
        low, high = low - 3 * high, low + 3 * high
    low, high = (values.reshape(-1, values.shape[-1]) for values in (low, high))
    return np.stack([np.broadcast_to(low.min(0), size), np.broadcast_to(high.max(0), size)])


def estimate_range(stats: dict[str, Any] | None, key: str, size: int) -> tuple[list[float], list[float]] | None:
    """Return the training minimum and maximum of `key`, or else the widest estimate from its other statistics."""
    if (recorded := get_interval(stats, key, ("min", "max"), size)) is not None:
        return recorded[0].tolist(), recorded[1].tolist()
    estimates = [
        interval + np.array([[-margin], [margin]]) * (interval[1] - interval[0])
        for names, margin in _RANGE_MARGINS.items()
        if (interval := get_interval(stats, key, names, size)) is not None
    ]
    if not estimates:
        return None
    return np.min(estimates, axis=(0, 1)).tolist(), np.max(estimates, axis=(0, 1)).tolist()
