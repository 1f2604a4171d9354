"""Checks a checkpoint's normalisation statistics. Where one is missing, LeRobot skips the step without a word."""

from typing import Any

import numpy as np
from lerobot.configs import FeatureType, NormalizationMode
from numpy.typing import NDArray

from baton_service.errors import SetupError
from baton_service.value_ranges import get_interval

_NEEDED = {
    NormalizationMode.IDENTITY: (),
    NormalizationMode.MEAN_STD: ("mean", "std"),
    NormalizationMode.MIN_MAX: ("min", "max"),
    NormalizationMode.QUANTILES: ("q01", "q99"),
    NormalizationMode.QUANTILE10: ("q10", "q90"),
}
_GROUPED = ".buffer."  # as in so100.buffer.action


def groups(step: Any) -> list[str]:
    return sorted({key.partition(_GROUPED)[0] for key in step.stats or {} if _GROUPED in key})


def choose_group(steps: list[Any], group: str) -> None:
    """Puts one dataset's statistics where the normalising steps look for them."""
    if group not in (held := sorted({name for step in steps for name in groups(step)})):
        raise SetupError(
            f"statistics: expected {f'one of {held}' if held else 'none, as there is one set'}, got {group!r}"
        )
    for step in steps:
        tensors, start = step.state_dict(), group + _GROUPED
        chosen = {key.removeprefix(start): tensor for key, tensor in tensors.items() if key.startswith(start)}
        step.load_state_dict({**{key: tensor for key, tensor in tensors.items() if _GROUPED not in key}, **chosen})


def require(step: Any, key: str, kind: FeatureType) -> int | None:
    """Return how many values of `key` the step normalizes, or None if it leaves them unchanged.

    The result is 1 for scalar statistics, which apply to any number of values.
    """
    held, needed = step.stats or {}, _NEEDED[step.norm_map.get(kind, NormalizationMode.IDENTITY)]
    for name in needed:
        if name not in held.get(key, {}) or key not in step.features:
            choices = [group for group in groups(step) if f"{group}{_GROUPED}{key}" in held]
            remedy = (
                f"Choose your robot's group with --statistics, one of {choices}, or save"
                if choices
                else "Fine-tune it on your robot's data, or save"
            )
            raise SetupError(
                f"the checkpoint has no {name} for {key!r} (it has statistics for {sorted(held) or 'nothing'}), so "
                f"actions would not be in the robot's units. {remedy} its processors again with "
                "`make_pre_post_processors(config, dataset_stats=dataset.meta.stats)`."
            )
        if not np.isfinite(held[key][name]).all():
            raise SetupError(f"the checkpoint's {name} for {key!r} is not finite; compute its statistics again")
    return int(np.atleast_1d(held[key][needed[0]]).shape[-1]) if needed else None


def get_normalization_interval(step: Any, key: str, kind: FeatureType, size: int) -> NDArray[np.float64] | None:
    """Return the interval of the statistics that `step` scales `key` by, or None if it leaves `key` unchanged."""
    names = _NEEDED[step.norm_map.get(kind, NormalizationMode.IDENTITY)]
    return get_interval(step.stats, key, names, size) if names else None
