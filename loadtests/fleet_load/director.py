"""Takes a scenario through its stages: enrols robots, tells workers when to score, and gathers what they found."""

import contextlib
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import gevent
import gevent.queue
from locust.env import Environment

from baton_cli.admin import LOCAL_URL, Admin
from baton_client import Schedule
from baton_client.wire import pack
from baton_service.config import read_document
from baton_sim.capacity import measure
from baton_sim.capacity.replay import Fleet, Kind, roster
from baton_sim.capacity.scenes import Scenes
from fleet_load import scenarios
from fleet_load.robots import WARM_UP_S

_PROGRESS = "{robots:>6} robots: {in_time:.1%} of {calls_per_s:.0f} calls/s in time, worst starved {worst_starved:.1%}"
_REPLY_S = 30
_LAST_REPLIES_S = 1.2


def _path(text: str | None) -> Path | None:
    """Options stay text, as locust sends them to its workers."""
    return Path(text) if text else None


class Director:
    def __init__(self, environment: Environment) -> None:
        self._runner: Any = environment.runner
        self._options = cast(Any, environment.parsed_options)
        self._url = environment.host or LOCAL_URL
        self._admin = Admin(self._url, _path(self._options.data_dir))
        self._policy = self._admin.policy(self._options.policy)
        self._kinds = measure.within_horizon(self._chosen_kinds(), self._policy)
        self._workers = list(getattr(self._runner, "clients", None) or [None])
        self.results: Any = gevent.queue.Queue()
        self.robots = 0
        """How many users locust should run."""

    def run(self) -> int:
        """Returns the exit code."""
        options, done = self._options, []
        with contextlib.ExitStack() as stack:
            keys_for = stack.enter_context(measure.enrolled(self._admin.request, self._policy.name, self._kinds))
            scenes = Scenes.load(self._policy, _path(options.recordings))
            plan = {"url": self._url, "policy": self._policy.model_dump(), "scenes": pack(vars(scenes))}
            self._runner.send_message("plan", plan)
            run = functools.partial(self._stage, keys_for)
            for stage in scenarios.stages(options.scenario, run, options.robots, options.seconds):
                print(_PROGRESS.format(**stage.trial.model_dump()), flush=True)
                done.append(stage)
            self._runner.send_message("rest")
            gevent.sleep(_LAST_REPLIES_S)
        from fleet_load.report import save_report  # matplotlib would hold up the robots

        code, faults = scenarios.judge(options.scenario, done, options.seconds)
        about = {name: getattr(options, name) for name in ("scenario", "transport", "seconds")}
        about |= {"policy": self._policy.name, "frames": scenes.source, "workers": len(self._workers)}
        save_report(Path(options.report), about, done, code, faults)
        print("; ".join(faults) or "Passed", f"See {options.report}", sep=". ", flush=True)
        return code

    def _chosen_kinds(self) -> list[Kind]:
        options = self._options
        kinds = [Kind(schedule=Schedule(local_fraction=options.local_fraction))]
        if options.fleet:
            kinds = Fleet.model_validate(read_document(Path(options.fleet))).kinds
        elif options.scenario == "mixed":
            kinds = scenarios.MIXED
        return measure.inelastic(kinds) if options.scenario == "ramp" else kinds

    def _stage(
        self, keys_for: Callable[[int], dict[str, str]], robots: int, seconds: float, drop: bool
    ) -> scenarios.Stage:
        if robots > self.robots:
            self._grow(keys_for, robots)
        self._runner.send_message("begin", {"seconds": seconds, "drop": drop})
        gevent.sleep(seconds + _LAST_REPLIES_S)
        self._runner.send_message("end")
        found = [self.results.get(timeout=_REPLY_S) for _ in self._workers]
        loads = [
            load for load in self._admin.request("GET", "/fleet")["replicas"] if load["policy"] == self._policy.name
        ]
        return scenarios.Stage.of(robots, seconds, found, loads)

    def _grow(self, keys_for: Callable[[int], dict[str, str]], robots: int) -> None:
        """Locust deals users out evenly, so each worker gets enough keys for the larger share."""
        count = math.ceil(robots / len(self._workers)) * len(self._workers)
        ways = {"socket": ["socket"], "rest": ["REST"], "both": ["socket", "socket", "REST"]}[self._options.transport]
        pairs = enumerate(zip(keys_for(count).values(), roster(self._kinds, count), strict=True))
        tickets = [(key, kind.model_dump(), ways[number % len(ways)]) for number, (key, kind) in pairs]
        for index, worker in enumerate(self._workers):
            self._runner.send_message("tickets", tickets[index :: len(self._workers)], client_id=worker)
        self.robots = robots
        with gevent.Timeout(_REPLY_S + robots / 10):
            while self._runner.user_count < robots:
                gevent.sleep(0.2)
        gevent.sleep(WARM_UP_S + 1)
