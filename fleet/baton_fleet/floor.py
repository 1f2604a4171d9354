"""The robots that one replica serves: who fits, what each may claim, and how its calls rank. Time is passed in."""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass

from baton_client.errors import Refusal
from baton_client.messages import Urgency
from baton_client.schedule import Schedule
from baton_fleet.allocator import TARGET, Allocator, Claim
from baton_fleet.bucket import Bucket
from baton_fleet.queue import PATIENCE_S, Call, DeadlineQueue

REVIEW_S = 0.5
_FAIR_BURST = 4
_DECLARED_ALLOWANCE = 2  # a robot asks at most twice as often as its cadence, however slow replies are
_SMOOTHING, _RISK_SMOOTHING = 0.2, 0.05
_FORGET_S = 10.0
# Importance, in points of priority.
_MOVING, _AT_REST, _BEYOND_SHARE, _FULL_RISK = 2000, 1000, -3000, 20
_EACH_LOSS, _EACH_COVERED_LOSS = 1250, 25


@dataclass(eq=False)
class Seat:
    robot: Hashable
    schedule: Schedule
    """The operator's."""
    share: Bucket
    decisions_per_s: float | None = None
    """What a real-time robot declared. Others' demand is measured."""
    holders: int = 0
    predicts: bool | None = None
    is_idle: bool = True
    risk: float = 0.5
    losses: int = 0
    """The importance that calls refused in a row have earned it."""

    @property
    def local_fraction(self) -> float:
        return 0 if self.predicts is False or self.schedule.mode == "remote" else self.schedule.local_fraction

    @property
    def ceiling(self) -> float:
        is_elastic = self.predicts is not False and self.schedule.mode != "remote"
        return max(self.local_fraction, is_elastic * (self.schedule.max_local_fraction or 0))

    def saw_risk(self, risk: float) -> None:
        self.risk += _RISK_SMOOTHING * (risk - self.risk)

    def settled(self, call: Call, *, served: bool) -> None:
        if call.beyond_share and not served:
            return
        self.share.tokens += not served
        self.losses = 0 if served else self.losses + (_EACH_COVERED_LOSS if call.covered else _EACH_LOSS)


class Floor:
    def __init__(self, queue: DeadlineQueue) -> None:
        self.queue, self.allocator = queue, Allocator()
        self.seats: dict[Hashable, Seat] = {}
        self.capacity, self.demand = queue.capacity, 0.0
        """Calls a second. The demand is what there would be with no elastic relief."""
        self._fair_per_s = self.capacity
        self._calls, self._counted_since = 0, math.inf
        self._unplanned = 0.0
        self._admitted_ms: deque[float] = deque(maxlen=32)

    def sit(self, robot: Hashable, schedule: Schedule, now: float, decisions_per_s: float | None = None) -> Seat:
        """Raises Refusal if a real-time robot does not fit. Each call that returns needs a `leave`."""
        seat = self.seats.get(robot) or Seat(robot, schedule, Bucket(_FAIR_BURST, now))
        seat.schedule = schedule
        if decisions_per_s:
            others = sum(_least(other) for other in self.seats.values() if other is not seat)
            needed = decisions_per_s * (1 - seat.ceiling)
            if others and needed > _least(seat) and others + needed > self.capacity:
                raise Refusal(
                    "overloaded",
                    f"this robot needs at least {needed:.2g} calls a second, but others hold {others:.4g} of the "
                    f"replica's {self.capacity:.4g}; add a replica, or raise max_local_fraction",
                    retry_after_ms=5000,
                )
            seat.decisions_per_s = decisions_per_s
        seat.holders += 1
        self.seats[robot] = seat
        return seat

    def leave(self, seat: Seat, *, for_good: bool = False) -> None:
        """Otherwise the seat stays a while, so that reconnecting does not refill a fair share."""
        seat.holders -= 1
        if not seat.holders:
            seat.decisions_per_s = None
            if for_good:
                del self.seats[seat.robot]

    def local_fraction_of(self, seat: Seat) -> float:
        """The operator's, or the higher one that the allocator has chosen."""
        return max(seat.schedule.local_fraction, min(self.allocator.raised.get(seat.robot, 0), seat.ceiling))

    def schedule_of(self, seat: Seat) -> Schedule:
        return seat.schedule.model_copy(update={"local_fraction": self.local_fraction_of(seat)})

    def call(self, seat: Seat, urgency: Urgency, arrived: float) -> Call:
        """What the robot says of its urgency counts only within its fair share."""
        seat.is_idle = False
        seat.predicts = seat.predicts if urgency.predicts is None else urgency.predicts
        declared = _DECLARED_ALLOWANCE * (seat.decisions_per_s or 0) * (1 - seat.local_fraction)
        beyond_share = seat.share.take(arrived, max(self._fair_per_s, declared), _FAIR_BURST) > 0
        self._calls += not beyond_share
        needed_ms = urgency.due_ms or urgency.deadline_ms
        if needed_ms and seat.decisions_per_s and not beyond_share:
            self._admitted_ms.append(min(needed_ms, PATIENCE_S * 1000))
        elif needed_ms and self._admitted_ms:  # no room was kept for it, so it may not hurry those that have some
            needed_ms = max(needed_ms, sorted(self._admitted_ms)[len(self._admitted_ms) // 2])
        if seat.losses >= _EACH_LOSS:  # it stands still, and must not be kept until its deadline again
            needed_ms = min(needed_ms or math.inf, PATIENCE_S * 1000 / 2)
        importance = seat.schedule.priority + seat.losses
        if not beyond_share:
            risk = seat.risk if urgency.risk is None else urgency.risk
            importance += round(_FULL_RISK * risk) + (0 if urgency.covered else _MOVING if urgency.due_ms else _AT_REST)
        return Call(
            seat.robot,
            arrived,
            slack_s=needed_ms / 1000 if needed_ms and not beyond_share else None,
            expires=arrived + (urgency.deadline_ms or math.inf) / 1000,
            importance=importance + _BEYOND_SHARE * beyond_share,
            covered=urgency.covered,
            beyond_share=beyond_share,
        )

    def review(self, now: float) -> list[Seat]:
        """Call it every REVIEW_S. Returns the seats whose local fraction it has changed."""
        self.seats = {robot: s for robot, s in self.seats.items() if s.holders or now - s.share.at < _FORGET_S}
        self.capacity += _SMOOTHING * (self.queue.capacity - self.capacity)
        working = [seat for seat in self.seats.values() if not (seat.is_idle or seat.schedule.paused)]
        claims = [
            Claim(s.robot, s.decisions_per_s, s.local_fraction, s.ceiling, s.schedule.priority, s.risk)
            for s in working
            if s.decisions_per_s
        ]
        if not claims:
            self._admitted_ms.clear()
        planned = sum(claim.decisions_per_s * (1 - claim.local_fraction) for claim in claims)
        relieved = planned - self.allocator.relief
        # Episode starts, early asks, and the fair shares of robots that declare nothing.
        if now > self._counted_since:
            self._unplanned += _SMOOTHING * (self._calls / (now - self._counted_since) - relieved - self._unplanned)
        self._calls, self._counted_since = 0, now
        self.demand = max(0, planned + self._unplanned)
        others = sum(not seat.decisions_per_s and now - seat.share.at < _FORGET_S for seat in working)
        spare = TARGET * self.capacity - relieved
        self._fair_per_s = max(self.capacity / max(1, len(claims) + others), spare / max(1, others) * bool(others))
        before = self.allocator.raised
        self.allocator.update(claims, self.demand, self.capacity, now)
        after = self.allocator.raised
        return [
            self.seats[r] for r in before.keys() | after.keys() if before.get(r) != after.get(r) and r in self.seats
        ]


def _least(seat: Seat) -> float:
    return (seat.decisions_per_s or 0) * (1 - seat.ceiling)
