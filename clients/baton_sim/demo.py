"""`baton demo`: the same episodes with the VLA alone and with ULAP, on a service of its own."""

import contextlib
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rich.progress import Progress

from baton_client import Predictor, Schedule
from baton_service.bridges.settings import Bridges
from baton_service.demo import PREDICTOR
from baton_service.deploy.environment import free_port
from baton_service.deploy.launcher import Service, launch
from baton_service.errors import SetupError
from baton_service.settings import PolicySettings, ServiceSettings
from baton_sim.film import save_film
from baton_sim.fleet import Fleet, Rollout
from baton_sim.world import TASKS, World

# The recipe trains on seeds below the first block, and each `--seed` has a block of its own.
SEED_BLOCK = 1_000_000


@contextlib.contextmanager
def scratch_service(policy: PolicySettings, **more: Any) -> Iterator[Service]:
    """On a free port, with a private Redis whatever the environment says. Its log stays if it does not start."""
    name = tempfile.mkdtemp(prefix="baton-demo-")
    own = {"host": "127.0.0.1", "port": free_port(), "replicas": 1, "data_dir": name, "redis": None}
    fields: dict[str, Any] = {"policy": policy, "bridges": Bridges(), **own, **more}
    settings = ServiceSettings(**fields)
    with contextlib.ExitStack() as stack:
        stack.push(lambda kind, *_: None if kind is SetupError else shutil.rmtree(name))
        yield stack.enter_context(launch(settings))


@contextlib.contextmanager
def shown_service(policy: PolicySettings, progress: Progress, **more: Any) -> Iterator[Service]:
    """A scratch service, with a bar for its start."""
    starting = progress.add_task("Service", total=1, note="the first start compiles for a minute or so")
    with scratch_service(policy, **more) as service:
        progress.update(starting, completed=1, note=service.settings.url)
        yield service


@dataclass(frozen=True)
class Demo:
    service: Service
    fleet: Fleet
    gif: Path

    @classmethod
    @contextlib.contextmanager
    def started(cls, policy: PolicySettings, robots: int, gif: Path, progress: Progress) -> Iterator[Self]:
        if not gif.parent.is_dir():
            raise SetupError(f"--gif: there is no folder {gif.parent}")
        World(next(iter(TASKS))).close()  # so that a missing EGL shows before the long start
        with shown_service(policy, progress, admin_token=secrets.token_urlsafe(16)) as service:
            yield cls(service, Fleet(service, robots, Predictor(PREDICTOR)), gif)

    @property
    def page_url(self) -> str:
        """With a token that is this run's alone."""
        return f"{self.service.settings.url}/ui#token={self.service.settings.admin_token}"

    def compare(self, schedule: Schedule, episodes: int, seed: int, progress: Progress) -> dict[str, Any]:
        seeds = seed_block(seed)[:episodes]
        alone = _watch(self.fleet.run(Schedule(mode="remote"), seeds), "VLA only", episodes, progress)
        mixed = _watch(self.fleet.run(schedule, seeds), "VLA+ULAP", episodes, progress)
        filming = progress.add_task("Film", total=1, note="")
        save_film(mixed[: min(self.fleet.size, 16)], self.gif)
        progress.update(filming, completed=1)

        vla_only, vla_ulap = ({**_score(run), "tasks": _score_tasks(run)} for run in (alone, mixed))
        return {
            "episodes": len(mixed),
            "success_rate": vla_ulap["success_rate"],
            "call_reduction": 1 - vla_ulap["calls"] / vla_only["calls"],
            "robots": self.fleet.size,
            "schedule": schedule.model_dump(include={"mode", "local_fraction"}),
            "guidance": self.service.policy().guidance,
            "vla_only": vla_only,
            "vla_ulap": vla_ulap,
            "gif": str(self.gif.resolve()),
        }

    def keep_working(self, seed: int) -> None:
        """For some days, under whatever schedules the robots are given."""
        for _ in self.fleet.run(None, seed_block(seed)):
            pass


def seed_block(seed: int) -> range:
    return range((seed + 1) * SEED_BLOCK, (seed + 2) * SEED_BLOCK)


def _watch(run: Iterator[Rollout], title: str, total: int, progress: Progress) -> list[Rollout]:
    bar, rollouts = progress.add_task(title, total=total, note=""), []
    for rollout in run:
        rollouts.append(rollout)
        note = "{episodes} episodes, {success_rate:.0%} success, {calls} calls".format(**_score(rollouts))
        progress.update(bar, advance=1, note=note)
    return sorted(rollouts, key=lambda rollout: rollout.seed)


def _score(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    """Failed episodes count towards calls too, as in the paper."""
    return {
        "episodes": len(rollouts),
        "success_rate": sum(rollout.success for rollout in rollouts) / len(rollouts),
        "calls": sum(rollout.calls for rollout in rollouts),
        "decisions": sum(len(rollout.decisions) for rollout in rollouts),
    }


def _score_tasks(rollouts: Sequence[Rollout]) -> dict[str, dict[str, Any]]:
    tasks = dict.fromkeys(rollout.task for rollout in rollouts)
    return {task: _score([rollout for rollout in rollouts if rollout.task == task]) for task in tasks}
