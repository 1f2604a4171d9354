"""One episode's actions: when to ask for a chunk, whom to ask, and which action belongs to this tick.

It has no clock, thread or socket. Time is passed in, in seconds, and a tick is an action that was executed.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from baton_client.errors import Refusal
from baton_client.messages import PolicySpec, Source, Urgency
from baton_client.schedule import Pace, Schedule, should_call
from baton_client.timing import Timing
from baton_client.wire import Floats

_SHORTEST_RETRY_S, _LONGEST_RETRY_S = 0.1, 1.0


@dataclass(frozen=True)
class Pacing:
    stepped: bool = False
    """The world waits for each decision."""
    timeout_s: float = 1.0
    max_covered: int = 3
    control_hz: float | None = None
    continuity: bool = True


@dataclass(frozen=True)
class Decision:
    source: Source
    risk: float | None
    """None where the predictor did not run."""
    tick: int
    """That of its observation."""
    covers: bool
    """Whether it stood in for a call."""


@dataclass(frozen=True, eq=False)
class Ask:
    """A request for a chunk that starts at the observation of `tick`."""

    source: Source
    tick: int
    at: float
    covers: bool = False
    risk: float | None = None
    committed: Floats | None = None
    deadline_s: float = 0
    due_s: float | None = None
    """When the robot runs out of actions, if it is moving."""
    covered: bool = False
    predicts: bool = False

    def urgency(self, overhead_s: float) -> Urgency:
        """As the service should see it, when `overhead_s` of the round trip is spent elsewhere."""
        deadline_ms, due_ms = (s and max(1, (s - overhead_s) * 1000) for s in (self.deadline_s, self.due_s))
        return Urgency(
            deadline_ms=deadline_ms, due_ms=due_ms, covered=self.covered, predicts=self.predicts, risk=self.risk
        )


@dataclass(frozen=True)
class _Chunk:
    ask: Ask
    actions: Floats
    risk: float | None

    @property
    def end(self) -> int:
        return self.ask.tick + len(self.actions)


class Planner:
    """At each tick: `receive` or `refuse` what has come, `ask`, `take`, and add what was sent to `history`."""

    def __init__(self, policy: PolicySpec, pacing: Pacing, timing: Timing, predicts: bool) -> None:
        """`predicts` says whether there is a predictor for the task."""
        self._policy, self._pacing, self._timing, self._predicts = policy, pacing, timing, predicts
        self.tick = 0
        self.decisions: list[Decision] = []
        self.history: deque[Floats] = deque(maxlen=policy.executed_steps)
        self._schedule, self._pace = Schedule(), Pace()
        self._share: Fraction | None = None
        self._plan: _Chunk | None = None
        self._spare: _Chunk | None = None  # a prediction that acts only if the call that is due fails
        self._pending: dict[Source, Ask] = {}
        self._trouble: Refusal | None = None
        self._owes_call = self._owes_cover = self._owes_stagger = False
        self._call_risk: float | None = None
        self._covered = 0
        self._moved_at = self._retry_at = -np.inf

    @property
    def source(self) -> Source | None:
        """Whose chunk holds this tick's action, if anyone's."""
        return self._plan.ask.source if self._plan and self._left > 0 else None

    @property
    def is_waiting(self) -> bool:
        return bool(self._pending)

    def ask(self, now: float, schedule: Schedule, *, online: bool) -> Ask | None:
        self._expire(now)
        self._follow(schedule)
        can_predict = self._predicts and len(self.history) == self._policy.executed_steps
        can_cover = can_predict and self._covered < self._pacing.max_covered
        if can_cover and self._spare and (self._owes_cover or (self._left <= 0 and not self._pacing.stepped)):
            self._adopt(self._spare, covers=True)
            can_cover = self._covered < self._pacing.max_covered
        if "local" in self._pending:
            return None
        if "remote" in self._pending:
            ahead = max(self._left, self._spare.end - self.tick if self._spare else 0)
            running_out = not self._pacing.stepped and ahead <= self._timing.lead_ticks("local")
            return self._predict(now, covers=True) if can_cover and running_out else None
        if can_cover and self._owes_cover:
            return self._predict(now, covers=True)
        if self._is_early() and not self._owes_call:
            return None

        calls = not (can_predict and online) or self._covered > 0 or should_call(schedule, self._pace)
        if not (self._owes_call or self._is_due(calls)):
            return None
        if not (calls or self._owes_call):
            return self._predict(now, covers=False)
        if now >= self._retry_at:
            return self._call(now, can_cover)
        return self._predict(now, covers=True) if can_cover else None

    def receive(self, ask: Ask, actions: Floats, risk: float | None, now: float) -> None:
        """Raises Refusal for a chunk that must stop the robot."""
        self._expire(now)
        if self._pending.get(ask.source) is not ask:
            return
        steps, width = self._policy.executed_steps, self._policy.action_dim
        if actions.ndim != 2 or len(actions) < steps or actions.shape[1] != width or not np.isfinite(actions).all():
            raise Refusal("failed", f"the {ask.source} chunk is not {steps} finite actions of {width} values")
        chunk = _Chunk(ask, actions[:steps] if self._pacing.stepped else actions, ask.risk if risk is None else risk)
        if chunk.end <= self.tick:
            self.refuse(ask, Refusal("late", f"the {ask.source} chunk came after its last step"), now)
            return
        del self._pending[ask.source]
        self._timing.answered(ask.source, now - ask.at)
        if ask.source == "remote":
            self._adopt(chunk, covers=False)
        elif ask.covers and "remote" in self._pending:
            self._spare = chunk
        elif not ask.covers and should_call(self._schedule, self._pace, risk):
            self._spare, self._owes_call, self._call_risk = chunk, True, risk
        elif not ask.covers or self._covered < self._pacing.max_covered:
            self._adopt(chunk, ask.covers)

    def refuse(self, ask: Ask, refusal: Refusal, now: float) -> None:
        """Raises the refusal if it must stop the robot."""
        if self._pending.get(ask.source) is not ask:
            return
        del self._pending[ask.source]
        if refusal.code == "late":
            self._timing.answered(ask.source, now - ask.at)
        self._trouble, self._owes_cover = refusal, ask.source == "remote"
        self._retry_at = now + min(max((refusal.retry_after_ms or 0) / 1000, _SHORTEST_RETRY_S), _LONGEST_RETRY_S)
        if not refusal.is_passing:
            raise refusal

    def take(self, now: float) -> Floats | None:
        """This tick's action. If there is none, `trouble` says why, and a chunk that is on its way still counts."""
        if self._pacing.stepped:
            self._retry_at = -np.inf
        self._expire(now)
        if self._plan is None or self._left <= 0:
            return None
        self.tick, self._moved_at = self.tick + 1, now
        action: Floats = self._plan.actions[self.tick - 1 - self._plan.ask.tick]
        return action

    @property
    def trouble(self) -> Refusal:
        return self._trouble or Refusal("late", "the next chunk has not come yet")

    def halt(self, reason: Refusal) -> None:
        """Drops every action, and all that is in flight. Only a call can start the robot again."""
        self._plan = self._spare = None
        self._owes_call = self._owes_cover = False
        self._pending.clear()
        self.history.clear()
        self._trouble = reason

    @property
    def _left(self) -> int:
        return self._plan.end - self.tick if self._plan else 0

    def _follow(self, schedule: Schedule) -> None:
        if schedule is not self._schedule or self._share is None:
            if self._share is not None and schedule.call_share != self._share:
                self._restart_pace(self._share, schedule.call_share)
            self._schedule, self._share = schedule, schedule.call_share

    def _restart_pace(self, old: Fraction, new: Fraction) -> None:
        """Counts from the last call. Real-time robots that do so together are staggered, or they call in waves."""
        self._pace = pace = self._pace.since_last_call()
        self._owes_stagger = not pace.calls
        if pace.calls and new and not self._pacing.stepped:
            if new > old > 0:  # as far through the shorter gap as it was through the longer
                done = math.ceil(pace.decisions * old / new)
            else:
                done = self._timing.dice.randint(pace.decisions, max(pace.decisions, math.floor(1 / new)))
            self._pace = Pace(done, 1)

    def _is_early(self) -> bool:
        """However slow replies are, half a chunk is executed first. Otherwise they would draw ever more calls."""
        if self._plan is None or self._pacing.stepped:
            return self._left > 0
        return self.tick - self._plan.ask.tick < min(self._policy.executed_steps, len(self._plan.actions) // 2)

    def _is_due(self, calls: bool) -> bool:
        """Decisions are `executed_steps` apart, or closer if the chunk would end before the next could come."""
        if self._plan is None or self.tick - self._plan.ask.tick >= self._policy.executed_steps:
            return True
        may_call = calls or should_call(self._schedule, self._pace, risk=1)
        lead = self._timing.lead_ticks
        return self._left <= may_call * lead("remote") + (not calls) * lead("local")

    def _predict(self, now: float, *, covers: bool) -> Ask:
        self._owes_cover = False
        ask = self._pending["local"] = Ask("local", self.tick, now, covers)
        return ask

    def _call(self, now: float, can_cover: bool) -> Ask:
        pacing, committed, due_s, deadline_s = self._pacing, None, None, self._pacing.timeout_s
        if self._plan and not pacing.stepped:
            due_s = min(deadline_s, max(self._left, self._timing.usual_ticks("remote"), 1) * self._timing.period_s)
            steps = min(self._timing.usual_ticks("remote"), self._left, self._policy.horizon - 1)
            if steps > 0 and pacing.continuity and self._policy.continuity:
                committed = self._plan.actions[self.tick - self._plan.ask.tick :][:steps].copy()
            if can_cover:  # then a quick refusal is worth more than a slow reply
                ticks = max(self._left, self._timing.lead_ticks("remote"))
                deadline_s = min(deadline_s, ticks * self._timing.period_s)
        risk = self._call_risk if self._owes_call else None
        self._owes_call = self._owes_cover = False
        ask = Ask("remote", self.tick, now, False, risk, committed, deadline_s, due_s, can_cover, self._predicts)
        self._pending["remote"] = ask
        return ask

    def _adopt(self, chunk: _Chunk, covers: bool) -> None:
        self._spare = None
        if chunk.end <= self.tick:
            return
        called = chunk.ask.source == "remote"
        self._plan, self._owes_cover = chunk, False
        self.decisions.append(Decision(chunk.ask.source, chunk.risk, chunk.ask.tick, covers))
        self._pace = self._pace.after(called=called)
        if called and self._owes_stagger:
            self._restart_pace(self._schedule.call_share, self._schedule.call_share)
        elif called and self._covered:  # a whole gap follows, as calling any sooner would prolong an overload
            self._pace = self._pace.since_last_call()
        self._covered = 0 if called else self._covered + covers
        if covers and self._covered == self._pacing.max_covered:  # the next call is the last chance to keep moving
            self._retry_at = -np.inf
        if called:
            self._pending.clear()
            self._trouble = None

    def _expire(self, now: float) -> None:
        timeout_s = self._pacing.timeout_s
        for ask in list(self._pending.values()):
            if now - ask.at > timeout_s:
                self.refuse(ask, Refusal("late", f"no {ask.source} chunk came within {timeout_s:g} s"), now)
            elif self.tick - ask.tick >= self._policy.horizon:
                self.refuse(ask, Refusal("late", f"no {ask.source} chunk came within its horizon"), now)
        if self._pacing.stepped:
            return
        if now - self._moved_at > timeout_s:
            self.history.clear()
        if self._spare and self._overdue_s(self._spare, now) > timeout_s:
            self._spare = None
        if self._plan and self._left > 0 and (overdue_s := self._overdue_s(self._plan, now)) > timeout_s:
            self.halt(Refusal("late", f"the queued actions expired: act() is {overdue_s:.1f} s behind them"))

    def _overdue_s(self, chunk: _Chunk, now: float) -> float:
        """Without a control rate, an action is due as soon as the one before it has been taken."""
        if hz := self._pacing.control_hz:
            return now - chunk.ask.at - (self.tick - chunk.ask.tick) / hz
        return now - max(chunk.ask.at, self._moved_at)
