"""A robot with the client's real planner and no arm, and how a fleet of them is scored. Time is passed in."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import Field, computed_field, model_validator

from baton_client import PolicySpec, Refusal, Schedule
from baton_client.messages import MAX_REPORTED, Message
from baton_client.planner import Ask, Pacing, Planner
from baton_client.timing import Timing
from baton_client.wire import Floats

MOST_STARVED, LEAST_IN_TIME = 0.01, 0.99
SLOWEST_GENERATOR_MS = 30
UNIFORM_RISKS = [rank / 100 for rank in random.Random(0).sample(range(100), 100)]
"""What familiar scenes give, since risk is a percentile."""


class Kind(Message):
    """Some of a fleet's robots."""

    weight: int = Field(default=1, ge=1, le=1000)
    """How many of them there are for each of a kind of weight 1."""
    control_hz: float = Field(default=30, ge=0.1, le=1000)
    steps: int = Field(default=8, ge=1, le=500)
    """Between decisions."""
    horizon: int | None = Field(default=None, ge=1, le=1000)
    """The steps of a chunk that it may execute. None is twice `steps`."""
    schedule: Schedule = Schedule()
    predictor: bool = True
    continuity: bool = True
    local_ms: float = Field(default=20, ge=0)
    episode_s: float = Field(default=30, ge=1)
    together: bool = False
    """Whether all start their episodes at one moment, as on a line."""

    @model_validator(mode="after")
    def _long_enough(self) -> "Kind":
        if self.chunk < self.steps:
            raise ValueError(f"horizon: expected at least steps, {self.steps}, got {self.horizon}")
        return self

    @property
    def chunk(self) -> int:
        return self.horizon or 2 * self.steps

    @property
    def decisions_per_s(self) -> float:
        return self.control_hz / self.steps

    @property
    def calls_per_s(self) -> float:
        return self.decisions_per_s * (float(self.schedule.call_share) if self.predictor else 1) + 0.5 / self.episode_s


class Fleet(Message):
    kinds: list[Kind] = Field(min_length=1, max_length=100)


def roster(kinds: Sequence[Kind], count: int) -> list[Kind]:
    """The first robots of an endless fleet that keeps the kinds' proportions."""
    turns = sorted((turn / kind.weight, index) for index, kind in enumerate(kinds) for turn in range(kind.weight))
    return [kinds[index] for _, index in itertools.islice(itertools.cycle(turns), count)]


@dataclass
class Score:
    ticks: int = 0
    starved: int = 0
    calls: int = 0
    in_time: int = 0


class Replay:
    """Times count from the trial's start, and it is scored within `window`. A brief wait at rest is not starving."""

    def __init__(
        self,
        kind: Kind,
        policy: PolicySpec,
        risks: Sequence[float],
        rng: random.Random,
        window: tuple[float, float],
        joins: float = 0,
    ) -> None:
        self.kind, self.schedule = kind, kind.schedule
        self.score_within(window)
        self._policy = policy.model_copy(update={"executed_steps": kind.steps, "horizon": kind.chunk})
        self.pacing = Pacing(control_hz=kind.control_hz, continuity=kind.continuity)
        self._timing = Timing(1 / kind.control_hz, rng)
        self._timing.answered("local", kind.local_ms / 1000)
        skipped = rng.randrange(len(risks))
        self._risks: Iterator[float] = itertools.cycle([*risks[skipped:], *risks[:skipped]])
        self._local_chunk = np.zeros((kind.steps + min(kind.steps, 8), policy.action_dim), np.float32)
        self._mail: list[tuple[float, Ask, Floats | Refusal, float | None]] = []
        self.local_risks: list[float] = []
        self._untold = [0, 0]  # ticks with an action, and without
        self.next_tick = joins + rng.uniform(0, min((window[0] - joins) * 0.8, max(1.0, 1 / kind.calls_per_s)))
        self._begin(self.next_tick)
        self._ends_at = sum(window) / 2 if kind.together else self.next_tick + rng.uniform(0, kind.episode_s)

    def score_within(self, window: tuple[float, float]) -> None:
        """Starts its score afresh."""
        self.score, self._window = Score(), window

    def answer(self, ask: Ask, outcome: Floats | Refusal, now: float) -> None:
        is_chunk = not isinstance(outcome, Refusal)
        if is_chunk and self._is_scored(ask.at) and now - ask.at <= (ask.due_s or self.pacing.timeout_s):
            self.score.in_time += 1
        self._mail.append((now, ask, outcome if isinstance(outcome, Refusal) else outcome[: self.kind.chunk], None))

    def tick(self, now: float, *, online: bool = True) -> Ask | None:
        """Returns the call to make, if any."""
        self.next_tick += 1 / self.kind.control_hz
        if self._is_over(now):
            self._begin(now)
            self._ends_at += self.kind.episode_s
        planner, scored = self._planner, self._is_scored(now)
        if self._mail:
            self._open_mail(now)
        if (ask := planner.ask(now, self.schedule, online=online)) and (prediction := self._sense(ask)):
            self._mail.append((now + self.kind.local_ms / 1000, ask, *prediction))
        if (action := self._move(planner.take(now))) is not None:
            planner.history.append(action)
        starved = action is None and (planner.tick > 0 or now - self._began_at > self.pacing.timeout_s)
        self._untold[starved] += 1
        if scored:
            self.score.ticks += 1
            self.score.starved += starved
            self.score.calls += bool(ask and ask.source == "remote")
        return ask if ask and ask.source == "remote" else None

    def options(self, ask: Ask, overhead_s: float | None) -> dict[str, Any]:
        """A call's `baton` map, as the client would send it. With no `overhead_s`, it says nothing of its urgency."""
        risks, self.local_risks, (ticks, starved), self._untold = self.local_risks, [], self._untold, [0, 0]
        told = {
            "committed": ask.committed,
            "local_risks": risks[-MAX_REPORTED:],
            "ticks": ticks,
            "starved_ticks": starved,
        }
        return told if overhead_s is None else told | ask.urgency(overhead_s).model_dump(exclude_defaults=True)

    def _begin(self, now: float) -> None:
        self._planner, self._began_at = Planner(self._policy, self.pacing, self._timing, self.kind.predictor), now

    def _is_over(self, now: float) -> bool:
        return now >= self._ends_at

    def _sense(self, ask: Ask) -> tuple[Floats, float] | None:
        """The chunk and risk of a local decision."""
        return (self._local_chunk, next(self._risks)) if ask.source == "local" else None

    def _move(self, action: Floats | None) -> Floats | None:
        """Returns what was executed."""
        return action

    def _is_scored(self, now: float) -> bool:
        return self._window[0] <= now < self._window[1]

    def _open_mail(self, now: float) -> None:
        come, self._mail = [m for m in self._mail if m[0] <= now], [m for m in self._mail if m[0] > now]
        for _, ask, outcome, risk in come:
            if isinstance(outcome, Refusal):
                self._planner.refuse(ask, outcome, now)
            else:
                self._planner.receive(ask, outcome, risk, now)
                self.local_risks += [] if risk is None else [risk]


class Trial(Message):
    robots: int
    refused_robots: int = 0
    starved: float
    worst_starved: float
    in_time: float
    calls_per_s: float
    generator_lag_ms: float = 0
    """How late the replayed robots' ticks were, at the 99th percentile."""

    @classmethod
    def of(cls, robots: int, fleet: Sequence[Replay], seconds: float, generator_lag_ms: float = 0) -> "Trial":
        return cls.of_scores(robots, [robot.score for robot in fleet], seconds, generator_lag_ms)

    @classmethod
    def of_scores(cls, robots: int, scores: Sequence[Score], seconds: float, generator_lag_ms: float = 0) -> "Trial":
        calls = sum(score.calls for score in scores)
        return cls(
            robots=robots,
            refused_robots=robots - len(scores),
            starved=sum(score.starved for score in scores) / max(1, sum(score.ticks for score in scores)),
            worst_starved=max((score.starved / max(1, score.ticks) for score in scores), default=0),
            in_time=sum(score.in_time for score in scores) / calls if calls else 1,
            calls_per_s=calls / seconds,
            generator_lag_ms=generator_lag_ms,
        )

    @computed_field  # type: ignore[prop-decorator]
    @property
    def holds(self) -> bool:
        return not self.refused_robots and self.worst_starved <= MOST_STARVED and self.in_time >= LEAST_IN_TIME
