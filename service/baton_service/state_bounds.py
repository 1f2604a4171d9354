"""Finds the state values that were constant, or nearly so, in training, whose noise a normalizer would amplify."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_ROUNDING_TOLERANCE = 1e-5  # relative to the value; float32 resolves 1.2e-7
_NARROW_FRACTION, _WIDE_FRACTION = 0.01, 0.1
_HISTOGRAM_BINS = 5000  # LeRobot estimates quantiles to within one such bin of the range


class StateBounds(NamedTuple):
    """A value is clamped to `low`..`high`, and is then replaced by `constant` if it is within `snap_radius` of it."""

    low: NDArray[np.float64]
    high: NDArray[np.float64]
    constant: NDArray[np.float64]
    snap_radius: NDArray[np.float64]

    def apply(self, state: NDArray[np.floating]) -> NDArray[np.float64]:
        clamped = np.clip(state, self.low, self.high)
        return np.where(np.abs(clamped - self.constant) <= self.snap_radius, self.constant, clamped)


def compute_state_bounds(interval: NDArray[np.float64], recorded: NDArray[np.float64] | None) -> StateBounds | None:
    """Return None if every value varied. Both arguments are (2, state_dim).

    `interval` is what the normalizer scales by, or mean ± 3 std. `recorded` is the training minimum and maximum.
    """
    center, width = interval.mean(0), interval[1] - interval[0]
    magnitude = np.maximum(1, np.abs(center))
    # The units are unknown, so an interval is compared with its own value and with the other intervals.
    is_narrow = width < _NARROW_FRACTION * np.maximum(magnitude, np.median(width))
    is_narrow &= width < _WIDE_FRACTION * magnitude  # such as a gripper from 0 to 1, beside joints in degrees
    if not is_narrow.any():
        return None
    low, high = interval if recorded is None else recorded
    span = high - low
    is_constant = span <= _ROUNDING_TOLERANCE * magnitude
    # A gripper that closes in under 1% of the frames has equal quantiles but a wide range. It usually rests at
    # an end of that range, which is known exactly, whereas the quantiles are estimates.
    is_mostly_constant = is_narrow & (width < _NARROW_FRACTION * span)
    constant = np.clip(center, low, high)
    for end in (low, high):
        constant = np.where(np.abs(center - end) <= span / _HISTOGRAM_BINS, end, constant)
    return StateBounds(
        np.where(is_narrow, low, -np.inf),
        np.where(is_narrow, high, np.inf),
        constant,
        np.select([is_narrow & is_constant, is_mostly_constant], [np.inf, _NARROW_FRACTION * span], 0),
    )
