"""Ticks many replayed robots on the wall clock, from one loop, and notes how well it keeps up."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator
from typing import Protocol

from baton_sim.capacity.replay import Replay

GRAIN_S = 0.002


class Paced(Protocol):
    @property
    def replay(self) -> Replay: ...


class Pacer[Robot: Paced]:
    def __init__(self) -> None:
        self._due: list[tuple[float, int, Robot]] = []
        self.lags_ms: Counter[int] = Counter()
        self.network_s = 0.0
        """What a usual call spends outside the service."""

    def add(self, robot: Robot) -> None:
        heapq.heappush(self._due, (robot.replay.next_tick, len(self._due), robot))

    def due(self, now: float) -> Iterator[Robot]:
        """Call it every GRAIN_S, and tick each robot that it gives without letting other code run."""
        while self._due and self._due[0][0] <= now:
            at, number, robot = self._due[0]
            self.lags_ms[round((now - at) * 1000)] += 1
            yield robot
            heapq.heapreplace(self._due, (robot.replay.next_tick, number, robot))

    def answered(self, round_trip_s: float, in_service_ms: float) -> None:
        self.network_s += 0.05 * (round_trip_s - in_service_ms / 1000 - self.network_s)

    @property
    def lag_ms(self) -> float:
        """How late ticks were, at the 99th percentile."""
        lags, most = sorted(self.lags_ms), 0.99 * self.lags_ms.total()
        counts = itertools.accumulate(self.lags_ms[lag] for lag in lags)
        return next((lag for lag, count in zip(lags, counts, strict=True) if count >= most), 0)
