"""The earlier observations that a policy reads besides the current one: their buffer, and their form in a call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from baton_client.body import Sensed
from baton_client.frames import encode
from baton_client.messages import PolicySpec


class HistoryBuffer:
    """The observations of one episode's latest ticks. It has no clock: the caller numbers the ticks.

    An offset from before the first recorded tick gives that tick's observation, as LeRobot's datasets and both
    LeRobot's and NVIDIA's evaluation loops pad the start of an episode.
    """

    def __init__(self, policy: PolicySpec, decision_interval: int = 1) -> None:
        """Decisions come only at multiples of `decision_interval` ticks after the first. Other ticks are not kept."""
        self._offsets = policy.past_offsets
        self._keeps_frames = len(policy.frame_offsets) > 1
        self._decision_interval = decision_interval
        self._observations: dict[int, Sensed] = {}
        self._first_tick = 0
        self.latest_tick: int | None = None

    def needs_tick(self, tick: int) -> bool:
        """Whether a later decision can read the observation of `tick`."""
        if self.latest_tick is None or tick == self._first_tick:
            return bool(self._offsets)
        return any((tick - offset - self._first_tick) % self._decision_interval == 0 for offset in self._offsets)

    def record(self, tick: int, sensed: Sensed, copy: Callable[[Sensed], Sensed] = Sensed.copy) -> None:
        """Store `copy(sensed)` if it is needed. Ticks never decrease, and a repeated one replaces its observation."""
        if not self._offsets:
            return
        if self.latest_tick is None:
            self._first_tick = tick
        self.latest_tick = tick
        if self.needs_tick(tick):
            self._observations[tick] = copy(sensed) if self._keeps_frames else Sensed({}, sensed.state)
        while self._observations and (oldest := next(iter(self._observations))) < tick + self._offsets[0]:
            del self._observations[oldest]

    def get_past(self, tick: int) -> dict[int, Sensed]:
        """By negative offset, the observations for a decision at `tick`. It omits those that were not recorded."""
        ticks = {offset: max(tick + offset, self._first_tick) for offset in self._offsets}
        return {offset: self._observations[index] for offset, index in ticks.items() if index in self._observations}

    def clear(self) -> None:
        self._observations.clear()
        self.latest_tick = None


def encode_observation(
    policy: PolicySpec, current: Sensed, past: Mapping[int, Sensed], jpeg_quality: int | None
) -> dict[str, Any]:
    """A call's `images` and `state`. Each has a leading time axis only if the policy has several offsets for it."""
    observations = {**past, 0: current}
    images: dict[str, Any] = {}
    for camera, current_frame in current.images.items():
        # An optional camera may have been absent at an earlier tick.
        frames = [observations[offset].images.get(camera, current_frame) for offset in policy.frame_offsets]
        encoded = [encode(frame, policy.resize.get(camera), jpeg_quality) for frame in frames]
        images[camera] = encoded if len(encoded) > 1 else encoded[0]
    states = [observations[offset].state for offset in policy.state_offsets]
    return {"images": images, "state": np.stack(states) if len(states) > 1 else current.state}
