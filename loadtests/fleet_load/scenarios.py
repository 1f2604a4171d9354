"""What each scenario does, and what it takes to pass. This runs on the master, or in the only process."""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from baton_client import Schedule
from baton_sim.capacity.replay import MOST_STARVED, SLOWEST_GENERATOR_MS, Kind, Score, Trial

BACK_WITHIN_S = 10.0
MOST_GROWTH = 0.05
_RAMP, _MOST_STEPS = 1.25, 20
_SOAK_STAGES = 20

MIXED = [
    Kind(weight=4, schedule=Schedule(local_fraction=0.75)),
    Kind(weight=2, control_hz=50, schedule=Schedule(mode="risk", local_fraction=0.8, priority=10)),
    Kind(control_hz=10, steps=4, predictor=False),
    Kind(control_hz=15, together=True, schedule=Schedule(local_fraction=0.5, calls_per_minute=120)),
]


@dataclass
class Stage:
    trial: Trial
    errors: Counter[str]
    away_s: float
    """The longest that a robot has been without a socket."""
    memory_bytes: int
    """Of all the policy's replicas."""
    capacity: float = 0
    """Calls a second, as they reckoned at its end. It falls if their machine slows."""
    scores: list[Score] = field(repr=False, default_factory=list)

    @classmethod
    def of(cls, robots: int, seconds: float, workers: list[dict[str, Any]], loads: list[dict[str, Any]]) -> "Stage":
        scores = [Score(**score) for worker in workers for score in worker["scores"]]
        trial = Trial.of_scores(robots, scores, seconds, max(worker["lag_ms"] for worker in workers))
        errors = sum((Counter(worker["errors"]) for worker in workers), Counter[str]())
        memory_bytes, capacity = (sum(load[name] for load in loads) for name in ("memory_bytes", "capacity"))
        return cls(trial, errors, max(worker["away_s"] for worker in workers), memory_bytes, capacity, scores)


type Run = Callable[[int, float, bool], Stage]
"""Takes the robots, the seconds, and whether to drop every socket at the start."""


def stages(scenario: str, run: Run, robots: int, seconds: float) -> Iterator[Stage]:
    if scenario == "soak":
        yield from (run(robots, seconds / _SOAK_STAGES, False) for _ in range(_SOAK_STAGES))
    elif scenario == "ramp":
        for _ in range(_MOST_STEPS):
            yield (stage := run(robots, seconds, False))
            if stage.trial.refused_robots or stage.trial.starved > MOST_STARVED or _is_slow(stage):
                return
            robots = math.ceil(robots * _RAMP)
    else:
        yield run(robots, seconds, scenario == "reconnect")


def held(done: list[Stage]) -> int:
    """The most robots before the first stage that did not hold."""
    return max((stage.trial.robots for stage in itertools.takewhile(lambda stage: stage.trial.holds, done)), default=0)


def judge(scenario: str, done: list[Stage], seconds: float) -> tuple[int, list[str]]:
    """The exit code, and why. 2 says that the generator fell behind, so that the service may have done better."""
    judged = done[:1] if scenario == "ramp" else done  # a ramp must hold the robots that it starts with
    trial = _whole(judged, seconds)
    faults = [f"{count} × {error}" for error, count in sum((s.errors for s in judged), Counter[str]()).most_common(5)]
    if trial.refused_robots:
        faults.append(f"{trial.refused_robots} of {trial.robots} robots had no connection")
    if trial.worst_starved > MOST_STARVED:
        faults.append(f"a robot starved in {trial.worst_starved:.1%} of its ticks")
    if scenario == "reconnect":
        if done[0].away_s > BACK_WITHIN_S:
            faults.append(f"a robot was away for {done[0].away_s:.1f} s")
    elif not (faults or trial.holds):
        faults.append(f"only {trial.in_time:.1%} of calls were in time")
    if not trial.calls_per_s:
        faults.append("no call was made")
    if scenario == "soak" and (growth := memory_growth(done)) > MOST_GROWTH:
        faults.append(f"the replicas' memory grew by {growth:.1%}")
    decisive = [stage for stage in done if not stage.trial.holds][:1] if scenario == "ramp" else []
    if (decisive and _is_slow(decisive[0])) or trial.generator_lag_ms > SLOWEST_GENERATOR_MS:
        return 2, [*faults, "the generator fell behind its robots; give it more workers"]
    return int(bool(faults)), faults


def memory_growth(done: list[Stage]) -> float:
    """From the second quarter of the run to the last. In the first, buffers are still filling."""
    quarter = max(1, len(done) // 4)
    early, late = (
        statistics.mean(s.memory_bytes for s in part) for part in (done[quarter : 2 * quarter], done[-quarter:])
    )
    return late / early - 1 if early else math.inf


def _whole(done: list[Stage], seconds: float) -> Trial:
    """Stages of the same robots, as one."""
    if len(done) == 1 or any(stage.trial.refused_robots for stage in done):
        return max((stage.trial for stage in done), key=lambda trial: trial.refused_robots)
    own = zip(*(stage.scores for stage in done), strict=True)
    scores = [Score(*map(sum, zip(*(vars(score).values() for score in robot), strict=True))) for robot in own]
    lag_ms = statistics.median(stage.trial.generator_lag_ms for stage in done)
    return Trial.of_scores(done[0].trial.robots, scores, seconds, lag_ms)


def _is_slow(stage: Stage) -> bool:
    return stage.trial.generator_lag_ms > SLOWEST_GENERATOR_MS
