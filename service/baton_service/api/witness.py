"""Tells of each call: in its robot's status, in the metrics and in the log."""

import logging
import time
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from baton_client.errors import Refusal
from baton_client.messages import Tally
from baton_fleet.bucket import Bucket
from baton_fleet.coordinator import Coordinator
from baton_fleet.floor import Seat
from baton_fleet.meter import REFUSALS
from baton_fleet.robots import Identity
from baton_service.api.observations import Observation

logger = logging.getLogger(__name__)

_SMOOTHING = 0.1
_RECENT_TICKS = 300
_LINES_PER_S, _LINE_BURST = 50, 2000
_OWN_LINES_PER_S, _OWN_LINE_BURST = 0.1, 5


@dataclass
class _Recent:
    latency_ms: float | None = None
    starved: float = 0
    lines: Bucket = field(default_factory=lambda: Bucket(_OWN_LINE_BURST, 0))


@dataclass
class Timing:
    """Monotonic times of one call."""

    arrived: float
    read: float
    started: float
    """Its batch."""


class Witness:
    def __init__(self, coordinator: Coordinator) -> None:
        self._ledger, self._meter = coordinator.ledger, coordinator.meter
        self._recent: WeakKeyDictionary[Seat, _Recent] = WeakKeyDictionary()
        self._lines = Bucket(_LINE_BURST, 0)

    def log(self, event: str, robot: Identity | None, request: str, level: int = logging.INFO, **more: object) -> None:
        """Drops lines rather than let a flood fill the disk."""
        if not self._lines.take(time.monotonic(), _LINES_PER_S, _LINE_BURST):
            logger.log(level, event, extra={"robot": robot and robot.id, "request": request, **more})

    def tally(self, robot: Identity | None, seat: Seat, tally: Tally, risk: float | None) -> None:
        for seen in (*tally.local_risks, *([] if risk is None else [risk])):
            seat.saw_risk(seen)
            self._meter.observe("risk", seen)
        self._meter.add("local_decisions", len(tally.local_risks))
        recent = self._recent_of(seat)
        if ticks := tally.ticks + tally.starved_ticks:
            self._meter.add("ticks", tally.ticks)
            self._meter.add("starved_ticks", tally.starved_ticks)
            recent.starved += min(1, ticks / _RECENT_TICKS) * (tally.starved_ticks / ticks - recent.starved)
        if robot:
            self._ledger.tally(robot, tally, risk, seat.risk, recent.starved)

    def batch(self, size: int, seconds: float) -> None:
        self._meter.observe("batch_size", size)
        self._meter.observe("compute_seconds", seconds)

    def answered(
        self, robot: Identity | None, seat: Seat, request: str, observation: Observation, timing: Timing, delayed: bool
    ) -> float:
        """Returns the milliseconds that it took."""
        options, meter, latency_ms = observation.options, self._meter, (time.monotonic() - timing.arrived) * 1000
        meter.add("calls")
        meter.add("delayed_calls", delayed)
        meter.add("deadline_misses", latency_ms > (options.due_ms or options.deadline_ms or latency_ms))
        meter.observe("preprocess_seconds", timing.read - timing.arrived)
        meter.observe("queue_seconds", timing.started - timing.read)
        meter.observe("call_seconds", latency_ms / 1000)
        if robot:
            recent = self._recent_of(seat)
            usual_ms = recent.latency_ms or latency_ms
            recent.latency_ms = usual_ms + _SMOOTHING * (latency_ms - usual_ms)
            prompt, warning = observation.prompt, observation.warning
            self._ledger.answered(robot, recent.latency_ms, options.risk, prompt, warning, delayed=delayed)
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug(
                "answered", extra={"robot": robot and robot.id, "request": request, "ms": round(latency_ms, 1)}
            )
        return latency_ms

    def refused(self, robot: Identity | None, seat: Seat | None, request: str, refusal: Refusal) -> None:
        self._meter.add(f"{REFUSALS}:{refusal.code}")
        self._meter.add("deadline_misses", refusal.code == "late")
        if robot:
            self._ledger.refused(robot, refusal)
        if not (seat and self._recent_of(seat).lines.take(time.monotonic(), _OWN_LINES_PER_S, _OWN_LINE_BURST)):
            level = logging.WARNING if refusal.code in ("failed", "unavailable") else logging.INFO
            # What came may be part of an image.
            self.log("refused", robot, request, level, code=refusal.code, detail=refusal.detail.partition(", got ")[0])

    def _recent_of(self, seat: Seat) -> _Recent:
        return self._recent.get(seat) or self._recent.setdefault(seat, _Recent())
