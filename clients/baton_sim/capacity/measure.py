"""The two ways to find a capacity: on a running service, and in simulation."""

import contextlib
import itertools
import math
import secrets
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from baton_client import PolicySpec, Refusal
from baton_fleet.latency import LatencyTable
from baton_fleet.replicas import Load
from baton_sim.capacity.live import LiveFleet
from baton_sim.capacity.replay import Kind, Trial, roster
from baton_sim.capacity.scenes import Scenes
from baton_sim.capacity.search import search
from baton_sim.capacity.simulation import Engine, Simulation
from baton_sim.capacity.spread import spread_trial

Admin = Callable[..., Any]
"""Takes a method, a path under /admin/v1 and httpx's options, and returns the reply's JSON."""

_MOST_SIMULATED_GPUS = 3


def engine_of(load: Load) -> Engine:
    return Engine({size: ms / 1000 for size, ms in load.batch_ms.items()}, load.jitter)


def inelastic(kinds: Sequence[Kind]) -> list[Kind]:
    """A capacity is of the calls that the operator scheduled, so none may be moved to the robots."""
    return [replace_schedule(kind, max_local_fraction=kind.schedule.local_fraction) for kind in kinds]


def within_horizon(kinds: Sequence[Kind], policy: PolicySpec) -> list[Kind]:
    """Robots that name no horizon get the whole of the policy's."""
    for kind in kinds:
        if (needed := kind.horizon or kind.steps) > policy.horizon:
            raise Refusal.invalid("steps and horizon", f"at most the policy's horizon, {policy.horizon}", str(needed))
    return [kind.model_copy(update={"horizon": kind.horizon or policy.horizon}) for kind in kinds]


def replace_schedule(kind: Kind, **fields: Any) -> Kind:
    return kind.model_copy(update={"schedule": kind.schedule.model_copy(update=fields)})


def guess(engine: Engine, kinds: Sequence[Kind]) -> int:
    """For one GPU."""
    table, slack_s = (
        LatencyTable(engine.seconds),
        min((kind.chunk - kind.steps or kind.steps / 2) / kind.control_hz for kind in kinds),
    )
    each = sum(kind.calls_per_s * kind.weight for kind in kinds) / sum(kind.weight for kind in kinds)
    return math.ceil(0.75 * table.rate(table.largest_within(slack_s / 2)) / each)


def simulated(engine: Engine, kinds: Sequence[Kind], gpus: int, seconds: float, most: int) -> Generator[Trial]:
    """Sockets are spread evenly and replicas share nothing, so the worst of a few stands for all."""

    def run(each: int) -> Trial:
        trials = (
            Simulation(engine, kinds, each, seconds, seed=seed).run() for seed in range(min(gpus, _MOST_SIMULATED_GPUS))
        )
        return min(trials, key=lambda trial: (trial.holds, trial.in_time))

    for trial in search(run, guess(engine, kinds), max(1, most // gpus)):
        totals = {field: getattr(trial, field) * gpus for field in ("robots", "refused_robots", "calls_per_s")}
        yield trial.model_copy(update=totals)


@contextlib.contextmanager
def enrolled(
    admin: Admin, policy: str, kinds: Sequence[Kind], purpose: str = "capacity"
) -> Iterator[Callable[[int], dict[str, str]]]:
    """Gives as many robots as are asked for, each id with its key, and removes the robots after."""
    prefix, keys = f"{purpose}-{secrets.token_hex(3)}", dict[str, str]()

    def keys_for(count: int) -> dict[str, str]:
        new = {
            f"{prefix}-{number}": {"schedule": {**kind.schedule.model_dump(), "policy": policy}}
            for number, kind in enumerate(roster(kinds, count))
            if number >= len(keys)
        }
        keys.update(dict.fromkeys(new, ""))  # so that they are removed even if this is interrupted
        keys.update(admin("POST", "/site", json={"robots": new})["keys"] if new else {})
        return dict(itertools.islice(keys.items(), count))

    try:
        yield keys_for
    finally:
        admin("POST", "/site", json={"remove": list(keys)})


def measured(
    admin: Admin,
    url: str,
    policy: PolicySpec,
    kinds: Sequence[Kind],
    scenes: Scenes,
    seconds: float,
    first: int,
    most: int,
    **options: Any,
) -> Generator[Trial]:
    with enrolled(admin, policy.name, kinds) as keys_for:

        def run(count: int) -> Trial:
            fleet = LiveFleet(url, keys_for(count).values(), kinds, scenes, **options)
            return spread_trial(fleet, policy.executed_steps, seconds)

        yield from search(run, first, most)
