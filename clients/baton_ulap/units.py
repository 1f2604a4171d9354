"""Converts a dataset's states and actions to the policy's units, and rejects those that remain in other units.

A predictor outputs whatever units it was trained on, and the robot executes them as if they were the policy's.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from baton_client.messages import PolicySpec
from baton_client.wire import Floats
from baton_ulap.episode import Episode
from baton_ulap.errors import TrainingError

Feature = Literal["action", "state"]
Infer = Callable[[Episode, int], Floats]
"""Returns the policy's chunk, (horizon, action_dim), for one tick of an episode."""

_RANGE_MARGIN = 0.25  # of the width of the policy's range
_MAX_OUTSIDE_SHARE = 0.05
_MIN_SPAN_SHARE = 1 / 40  # radians span 1/57 of the same angles in degrees
_UNIT_FACTORS = (math.degrees(1), 100, 1000)  # to degrees, percent and millimetres
_ENDPOINT_TOLERANCE = 0.15
_ABSOLUTE_TOLERANCE = 1e-3

_SAMPLE_COUNT = 32
_MIN_CORRELATION = 0.8  # below this the policy does not track the dimension, so its scale is uninformative
_MAX_SCALE_RATIO = 1.6  # 0..1 and -1..1 differ by 2
_MAX_OFFSET_SHARE = 0.4  # of the width of the policy's range


class Dimension(NamedTuple):
    feature: Feature
    column: int

    def __str__(self) -> str:
        return f"{self.feature}.{self.column}"


class Rescale(NamedTuple):
    """policy value = scale * dataset value + offset."""

    scale: float
    offset: float

    @property
    def is_identity(self) -> bool:
        return self == (1, 0)


def rescale_episode(episode: Episode, rescales: Mapping[Dimension, Rescale]) -> Episode:
    values = {"action": episode.actions.copy(), "state": episode.states.copy()}
    for (feature, column), (scale, offset) in rescales.items():
        values[feature][:, column] = scale * values[feature][:, column] + offset
    return dataclasses.replace(episode, actions=values["action"], states=values["state"])


def check_ranges(episodes: Sequence[Episode], policy: PolicySpec, exempt: Collection[Dimension] = ()) -> None:
    """Raise TrainingError listing each dimension whose values do not fit the policy's training range."""
    features: list[tuple[Feature, Floats, list[float] | None, list[float] | None]] = [
        ("action", np.concatenate([episode.actions for episode in episodes]), policy.action_low, policy.action_high),
        ("state", np.concatenate([episode.states for episode in episodes]), policy.state_low, policy.state_high),
    ]
    errors = {}
    for feature, values, lows, highs in features:
        if lows is None or highs is None:
            continue
        # One narrow dimension can be a joint that the task does not use. A majority cannot.
        narrow = np.ptp(values, axis=0) < np.subtract(highs, lows) * _MIN_SPAN_SHARE
        for column, (low, high) in enumerate(zip(lows, highs, strict=True)):
            series = values[:, column]
            if feature == "state" and low == high:  # constant in training, so the range defines no unit
                continue
            if (narrow[column] and narrow.mean() > 0.5) or _has_other_unit(series, low, high):
                errors[Dimension(feature, column)] = (
                    f"expected about {low:.3g} to {high:.3g}, as in the policy's training, "
                    f"got {series.min():.3g} to {series.max():.3g}"
                )
    _raise_unit_errors(errors, exempt)


def check_agreement(
    episodes: Sequence[Episode], policy: PolicySpec, infer: Infer, exempt: Collection[Dimension] = ()
) -> None:
    """Raise TrainingError listing each action that the policy outputs with another sign, scale or offset.

    This finds what ranges cannot, such as a reversed gripper. It runs the policy on _SAMPLE_COUNT observations.
    """
    frames = [(episode, tick) for episode in episodes for tick in range(len(episode.actions))]
    indices = np.random.default_rng(0).permutation(len(frames))[:_SAMPLE_COUNT]
    samples = [frames[index] for index in indices]
    recorded = np.stack([episode.actions[tick] for episode, tick in samples])
    predicted = np.stack([infer(episode, tick)[0] for episode, tick in samples])
    if policy.action_low and policy.action_high:
        widths = np.subtract(policy.action_high, policy.action_low)
    else:
        widths = np.ptp(np.concatenate([recorded, predicted]), axis=0)
    errors = {}
    for column, width in enumerate(widths):
        if rescale := _fit_rescale(recorded[:, column], predicted[:, column], width):
            errors[Dimension("action", column)] = (
                f"expected the policy to output the recorded values, "
                f"got {rescale.scale:.2g} * recorded {rescale.offset:+.2g} on {len(samples)} frames"
            )
    _raise_unit_errors(errors, exempt)


def _fit_rescale(recorded: Floats, predicted: Floats, width: float) -> Rescale | None:
    """Return the systematic difference between the two, or None if it is small or explained by noise."""
    if np.ptp(recorded) and np.ptp(predicted):
        correlation = np.corrcoef(recorded, predicted)[0, 1]
        scale = math.copysign(predicted.std() / recorded.std(), correlation)
        if abs(correlation) >= _MIN_CORRELATION and not 1 / _MAX_SCALE_RATIO <= scale <= _MAX_SCALE_RATIO:
            return Rescale(scale, float(predicted.mean() - scale * recorded.mean()))
    # A dimension that is constant in the dataset, such as a gripper that stays open, has only an offset to compare.
    differences = predicted - recorded
    if abs(differences.mean()) > max(_MAX_OFFSET_SHARE * width, 3 * differences.std(), _ABSOLUTE_TOLERANCE):
        return Rescale(1, float(differences.mean()))
    return None


def _has_other_unit(series: Floats, low: float, high: float) -> bool:
    width = high - low
    margin = _RANGE_MARGIN * width + _ABSOLUTE_TOLERANCE
    if np.mean((series < low - margin) | (series > high + margin)) > _MAX_OUTSIDE_SHARE:
        return True
    extent = np.array([series.min(), series.max()])
    for dataset_range, policy_range in (((0, 1), (-1, 1)), ((-1, 1), (0, 1))):  # the two gripper conventions
        if np.allclose([*extent, low, high], [*dataset_range, *policy_range], rtol=0, atol=_ENDPOINT_TOLERANCE):
            return True
    if np.ptp(extent) >= width * _MIN_SPAN_SHARE:
        return False
    converted = np.outer(_UNIT_FACTORS, extent)
    fits = (converted[:, 0] >= low - margin) & (converted[:, 1] <= high + margin)
    return bool((fits & (np.ptp(converted, axis=1) > width / 2)).any())


def _raise_unit_errors(errors: Mapping[Dimension, str], exempt: Collection[Dimension]) -> None:
    if lines := [f"  {dimension}: {error}" for dimension, error in errors.items() if dimension not in exempt]:
        raise TrainingError(
            "dataset: its units or conventions differ from the policy's.\n"
            + "\n".join(lines)
            + "\nConvert each with --rescale NAME=SCALE,OFFSET. If one is already correct, give it 1,0."
        )
