"""One replica and its robots on a simulated clock: the real planner, queue and allocator, on a latency table."""

import contextlib
import heapq
import itertools
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from baton_client import PolicySpec, Refusal
from baton_client.planner import Ask
from baton_fleet.floor import REVIEW_S, Floor, Seat
from baton_fleet.latency import LatencyTable
from baton_fleet.queue import Call, DeadlineQueue, Refused, explain
from baton_sim.capacity.replay import UNIFORM_RISKS, Kind, Replay, Trial, roster

_POLICY = PolicySpec.model_validate(
    dict.fromkeys(("action_low", "action_high", "control_hz", "joint_names", "action_type"))
    | dict.fromkeys(("state_dim", "action_dim", "horizon", "executed_steps", "guidance"), 1)
    | {"name": "simulated", "fingerprint": "", "cameras": {}}
)


@dataclass(frozen=True)
class Engine:
    seconds: Mapping[int, float]
    jitter: float = 0.05
    """The usual relative error of those."""
    network_s: float = 0.005
    """The round trip, with encoding and decoding."""


class Simulation:
    def __init__(
        self,
        engine: Engine,
        kinds: Sequence[Kind],
        count: int,
        seconds: float = 30,
        *,
        seed: int = 0,
        risks: Sequence[float] = UNIFORM_RISKS,
        make_queue: Callable[[LatencyTable], DeadlineQueue] = DeadlineQueue,
        admits: bool = True,
        warm_up_s: float = 4,
        make_robot: Callable[[Kind, random.Random, tuple[float, float]], Replay] | None = None,
    ) -> None:
        self._engine, self._truth, self._rng = engine, LatencyTable(engine.seconds), random.Random(seed)
        self._count, self._seconds, self._window = count, seconds, (warm_up_s, warm_up_s + seconds)
        self.floor = Floor(make_queue(LatencyTable(engine.seconds)))
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._order, self._is_busy = itertools.count(), False
        self._chunk = np.zeros((max(kind.chunk for kind in kinds), 1), np.float32)
        self.robots: dict[Seat, Replay] = {}
        self.changes: list[tuple[float, int]] = []
        """At each review, how many local fractions changed."""
        self.floor.capacity = self.floor.capacity if admits else math.inf
        for number, kind in enumerate(roster(kinds, count)):
            with contextlib.suppress(Refusal):
                seat = self.floor.sit(number, kind.schedule, 0, kind.decisions_per_s)
                dice = random.Random(f"{seed} {number}")
                robot = self.robots[seat] = (
                    make_robot(kind, dice, self._window)
                    if make_robot
                    else Replay(kind, _POLICY, risks, dice, self._window)
                )
                self._at(robot.next_tick, self._tick, seat, robot)
        self.floor.capacity = self.floor.queue.capacity
        self._at(0, self._review)

    def run(self) -> Trial:
        while self._events[0][0] < self._window[1] + 1:
            now, _, event, arguments = heapq.heappop(self._events)
            event(now, *arguments)
        return Trial.of(self._count, list(self.robots.values()), self._seconds)

    def _at(self, when: float, event: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (when, next(self._order), event, arguments))

    def _tick(self, now: float, seat: Seat, robot: Replay) -> None:
        if ask := robot.tick(now):
            self._at(now + self._engine.network_s / 2, self._arrive, seat, ask)
        self._at(robot.next_tick, self._tick, seat, robot)

    def _arrive(self, now: float, seat: Seat, ask: Ask) -> None:
        risks = self.robots[seat].local_risks
        while risks:
            seat.saw_risk(risks.pop(0))
        call = self.floor.call(seat, ask.urgency(self._engine.network_s), now)
        call.payload = (seat, ask)
        self._refuse(now, self.floor.queue.push(call, now))
        self._start(now)

    def _start(self, now: float) -> None:
        while self.floor.queue and not self._is_busy:
            batch, refused = self.floor.queue.take(now)
            self._refuse(now, refused)
            if batch:
                spread = self._engine.jitter * math.sqrt(math.pi / 2)
                seconds = self._truth(len(batch)) * self._rng.lognormvariate(-(spread**2) / 2, spread)
                self._is_busy = True
                self._at(now + seconds, self._finish, batch, seconds)

    def _finish(self, now: float, batch: list[Call], seconds: float) -> None:
        self._is_busy = False
        self.floor.queue.finished(len(batch), seconds, now)
        for call in batch:
            self._reply(now, call, self._chunk)
        self._start(now)

    def _refuse(self, now: float, refused: Refused) -> None:
        for call, code in refused:
            self._reply(now, call, explain(call, code))

    def _reply(self, now: float, call: Call, outcome: Any) -> None:
        seat, ask = call.payload
        seat.settled(call, served=not isinstance(outcome, Refusal))
        self.robots[seat].answer(ask, outcome, now + self._engine.network_s / 2)

    def _review(self, now: float) -> None:
        changed = self.floor.review(now)
        for seat in changed:
            self.robots[seat].schedule = self.floor.schedule_of(seat)
        self.changes.append((now, len(changed)))
        self._at(now + REVIEW_S, self._review)
