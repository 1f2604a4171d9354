"""How long a robot's ticks and decisions take, as it has measured them."""

from __future__ import annotations

import math
import random
from collections import deque

from baton_client.messages import Source

_RECENT = 32
_MARGIN_TICKS = 1


class Timing:
    def __init__(self, period_s: float, dice: random.Random | None = None) -> None:
        """`period_s` stands until ticks have been measured."""
        self.dice = dice or random.Random()
        """Sets this robot's phase apart from the others'."""
        self._periods = deque([period_s], maxlen=9)
        self._latencies: dict[Source, deque[float]] = {"remote": deque(maxlen=_RECENT), "local": deque(maxlen=_RECENT)}

    @property
    def period_s(self) -> float:
        return max(_median(self._periods), 1e-6)

    def ticked(self, period_s: float) -> None:
        self._periods.append(period_s)

    def answered(self, source: Source, latency_s: float) -> None:
        self._latencies[source].append(latency_s)

    def usual_ticks(self, source: Source) -> int:
        return round(_median(self._latencies[source]) / self.period_s) if self._latencies[source] else 0

    def lead_ticks(self, source: Source) -> int:
        """How far ahead to ask, for the slowest recent answer to be in time. Answers are noticed at ticks."""
        slowest = max(self._latencies[source], default=0) / self.period_s
        return max(1, math.ceil(slowest - 0.25)) + _MARGIN_TICKS


def _median(values: deque[float]) -> float:
    return sorted(values)[len(values) // 2]
