"""Which calls reach the engine, in what order and in what batches. Time is passed in, in seconds.

Deadlines decide who must go next. Importance decides who fills the room that is left, and who gives way when not all
can be in time.
"""

import bisect
import math
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from baton_client.errors import Refusal
from baton_fleet.latency import LatencyTable

PATIENCE_S = 1.0
"""No call is due later than this, and one that has waited so long gives way to no other."""

_RATE_WINDOW_S = 1.0
_SHARE_OF_TIGHTEST, _MOST_OF_USUAL = 0.5, 0.65
_SUSTAINING_MARGIN = 1.1
_BUSY, _SATURATED = 0.9, 1.1  # arrivals, as a share of the engine's rate
_SOME_BACKLOG, _FULL_BACKLOG = 0.5, 0.8  # the time to run what is due soon, as a share of the usual slack
_REORDERING_MARGIN = 1.5
_WORTH_SPLITTING = 1.03
_BACK_OFF_MS = 500  # a refusal costs a decode too, so quick retries would prolong an overload
_DUE = attrgetter("due")


@dataclass(eq=False, slots=True)
class Call:
    robot: Hashable
    arrived: float
    slack_s: float | None = None
    """How soon the robot needs the reply. None is a robot that waits at rest, or one beyond its fair share."""
    expires: float = math.inf
    """From then on the reply is of no use."""
    importance: float = 0
    covered: bool = False
    """Whether a predictor stands in if it is refused."""
    beyond_share: bool = False
    payload: Any = None
    due: float = field(init=False)
    waiting_since: float = field(init=False)
    is_late: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.waiting_since = self.arrived
        self.due = self.arrived + min(self.slack_s or math.inf, PATIENCE_S)


Refused = list[tuple[Call, str]]
"""Each with the code of its refusal."""


def explain(call: Call, code: str) -> Refusal:
    if code == "superseded":
        return Refusal(code, "a newer call of this robot took its place")
    if call.beyond_share:
        return Refusal("over_budget", "this robot is calling beyond its fair share of a busy engine", _BACK_OFF_MS)
    why = "it could not be answered in time" if code == "late" else "the engine is needed for more urgent calls"
    return Refusal(code, why, _BACK_OFF_MS)


class DeadlineQueue:
    """Holds one call for each robot."""

    def __init__(self, table: LatencyTable) -> None:
        self.table = table
        self.free_at = -math.inf
        """When the batches that have been taken should end."""
        self._calls: list[Call] = []  # by due time
        self._by_robot: dict[Hashable, Call] = {}
        self._slacks: deque[float] = deque([PATIENCE_S], maxlen=128)
        self._rate, self._rate_at = 0.0, -math.inf
        self._pressure = 0.0
        self.largest = self._largest()
        """The largest batch that it now forms."""

    def __len__(self) -> int:
        return len(self._calls)

    @property
    def capacity(self) -> float:
        """Calls a second."""
        return self.table.rate(self._steady)

    @property
    def _steady(self) -> int:
        """The largest batch that most callers can wait out, and then run in the next and still be in time."""
        return self.table.largest_within(self._usual_slack_s / 2)

    @property
    def _usual_slack_s(self) -> float:
        """What three in four recent calls had at least."""
        return sorted(self._slacks)[len(self._slacks) // 4]

    def push(self, call: Call, now: float) -> Refused:
        refused: Refused = []
        if older := self._by_robot.get(call.robot):
            if older.arrived > call.arrived:  # it took longer to decode
                return [(call, "superseded")]
            self.remove(older)
            refused.append((older, "superseded"))
            call.waiting_since = older.waiting_since
            call.due = min(call.due, older.waiting_since + PATIENCE_S)
        if not call.beyond_share:
            self._rate = self._rate * math.exp((self._rate_at - now) / _RATE_WINDOW_S) + 1 / _RATE_WINDOW_S
            self._rate_at = now
            if (slack_s := min(call.slack_s or math.inf, PATIENCE_S)) > self.table(1):
                self._slacks.append(slack_s)
        self._by_robot[call.robot] = call
        bisect.insort(self._calls, call, key=_DUE)
        return refused + self._triage(now)

    def remove(self, call: Call) -> None:
        if self._by_robot.get(call.robot) is call:
            del self._by_robot[call.robot]
            self._calls.remove(call)

    def take(self, now: float) -> tuple[list[Call], Refused]:
        """Removes the next batch, which starts when those already taken end."""
        self.largest, start = self._largest(), max(now, self.free_at)
        self._pressure = self._measure_pressure(now)
        if self._pressure == 1:  # so that importance decides who is served, and not the moment of arrival
            self.largest = min(self.largest, self._steady)
        refused = self._triage(now)
        if not self._calls:
            return [], refused
        size = self._best_size(start)
        end = start + self.table(size)
        for call in list(self._calls):
            if call.expires < end or (call.covered and call.due < end and len(self._calls) > size):
                self.remove(call)
                refused.append((call, "late"))
        batch = self._fill(size, start, now)
        for call in batch:
            self.remove(call)
        self.free_at = start + self.table(len(batch))
        return batch, refused

    def finished(self, count: int, seconds: float, now: float, still_running: int = 0) -> None:
        self.table.observe(count, seconds)
        self.free_at = now + self.table(still_running)

    def _largest(self) -> int:
        """Leaves time for an urgent call that comes just after the batch starts, unless the load would then pile up."""
        table, needed = self.table, self._rate * _SUSTAINING_MARGIN
        roomy = table.largest_within(self._usual_slack_s * _MOST_OF_USUAL)
        sustaining = next((size for size in table.sizes if size / table(size) >= needed), roomy)
        return max(table.largest_within(min(self._slacks) * _SHARE_OF_TIGHTEST), min(sustaining, roomy))

    def _measure_pressure(self, now: float) -> float:
        """From 0, when there is time to spare, to 1, when some calls must be lost whatever is done."""
        usual_s = self._usual_slack_s
        backlog = self._time_for(bisect.bisect(self._calls, now + usual_s, key=_DUE)) / usual_s
        load = self._rate / self.table.rate(self.largest)
        return max(_between(load, _BUSY, _SATURATED), _between(backlog, _SOME_BACKLOG, _FULL_BACKLOG))

    def _time_for(self, count: int) -> float:
        full, rest = divmod(count, self.largest)
        return full * self.table(self.largest) + self.table(rest)

    def _triage(self, now: float) -> Refused:
        """Wherever a call would be late, the least important up to it gives way."""
        calls, start, position = self._calls, max(now, self.free_at), 0
        refused: Refused = []
        while position < len(calls):
            call, end = calls[position], start + self._time_for(position + 1)
            if end <= call.expires and (call.is_late or end <= call.due):
                position += 1
                continue
            loser = call
            if not call.is_late and start + self.table(1) <= call.due < end:
                loser = min(reversed(calls[: position + 1]), key=lambda ahead: _standing(ahead, now))
            if loser.covered or (loser is call and end > call.expires):
                self.remove(loser)
                refused.append((loser, "late" if loser is call else "overloaded"))
            elif loser is call:
                call.is_late = True
            else:
                calls.remove(loser)
                loser.due = call.due
                calls.insert(position, loser)
            position -= loser is not call
        return refused

    def _best_size(self, start: float) -> int:
        """The fewest late calls. Near saturation, the time that a small batch wastes makes later calls late too."""
        table, most = self.table, min(len(self._calls), self.largest)
        best_rate = table.rate(self.largest)

        def cost(size: int) -> tuple[float, float]:
            wasted_calls = table(size) * best_rate - size
            efficiency = size / table(size) * (_WORTH_SPLITTING if size == most else 1)
            late = self._count_late(self._calls, size, start)
            return late + self._pressure * wasted_calls * (size < most), -efficiency

        return min([*(size for size in table.sizes if size < most), most], key=cost)

    def _fill(self, size: int, start: float, now: float) -> list[Call]:
        """The most important calls, if the rest can well wait. Under full pressure, it need only do no harm."""
        if len(self._calls) > size:
            favoured = sorted(self._calls, key=lambda call: -_standing(call, now))[:size]
            order = favoured + [call for call in self._calls if call not in favoured]
            if all(
                self._count_late(order, size, start, margin)
                <= (self._count_late(self._calls, size, start, margin) if self._pressure == 1 else 0)
                for margin in (_REORDERING_MARGIN, 1)
            ):
                return favoured
        return self._calls[:size]

    def _count_late(self, order: Sequence[Call], size: int, start: float, margin: float = 1) -> float:
        """Under pressure a covered call counts for less: if it is not lost now, another will be."""
        first_s = self.table(size)
        return sum(
            1 - self._pressure * call.covered
            for count, call in enumerate(order, 1)
            if (margin > 1 or not call.is_late)
            and start + margin * (first_s + self._time_for(max(0, count - size))) > call.due
        )


def _between(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0), 1)


def _standing(call: Call, now: float) -> float:
    return math.inf if now - call.waiting_since >= PATIENCE_S else call.importance
