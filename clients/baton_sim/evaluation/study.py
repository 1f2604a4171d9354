"""Shares out the episodes that a folder still lacks among worker processes."""

import contextlib
import multiprocessing
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from rich.progress import Progress

from baton_client import PolicySpec, Refusal
from baton_client.bundle import file_hash
from baton_service.errors import SetupError
from baton_sim.capacity.measure import Admin, enrolled
from baton_sim.capacity.replay import Kind
from baton_sim.evaluation.conditions import Condition, Plan, Result
from baton_sim.evaluation.folder import Folder
from baton_sim.evaluation.worker import Setup, serve


class _Hand:
    """The parent's end of a worker."""

    def __init__(self, setup: Setup, robot: str, key: str) -> None:
        context, self.robot = multiprocessing.get_context("spawn"), robot
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(setup, key, theirs))
        self.process.start()
        theirs.close()

    def ask(self, method: str, *arguments: Any) -> Any:
        try:
            self._pipe.send((method, arguments))
            value, problem = self._pipe.recv()
        except (EOFError, OSError):
            raise SetupError("a simulator's process ended; run the same command again to go on") from None
        if problem:
            raise SetupError(problem)
        return value


class _Backlog:
    """Opening an environment is slow, so a worker stays with a task until nothing is left of it."""

    def __init__(self, jobs: Sequence[tuple[Condition, int]], tasks: int) -> None:
        self._queues, self._staff = [deque[tuple[Condition, int]]() for _ in range(tasks)], [0] * tasks
        self._choosing = threading.Lock()
        for job in jobs:
            self._queues[job[1] % tasks].append(job)

    def share(self) -> Iterator[tuple[Condition, int]]:
        while any(self._queues):
            with self._choosing:
                task = max(
                    range(len(self._staff)), key=lambda task: len(self._queues[task]) / (self._staff[task] + 0.1)
                )
                self._staff[task] += 1
            with contextlib.suppress(IndexError):
                while True:
                    yield self._queues[task].popleft()


class Study:
    def __init__(self, admin: Admin, policy: PolicySpec, setup: Setup, folder: Folder) -> None:
        self._admin, self._policy, self._setup, self._folder = admin, policy, setup, folder

    def run(self, plan: Plan, episodes: int, workers: int, about: dict[str, Any], progress: Progress) -> dict[str, Any]:
        """`about` is whatever else the results depend on. Returns what was evaluated, and the time of a call."""
        with contextlib.ExitStack() as stack:
            kind = Kind(schedule=Condition(guidance=self._policy.guidance).schedule)
            robots = stack.enter_context(enrolled(self._admin, self._policy.name, [kind], "eval"))(workers)
            first, *others = robots
            predictor = self._acting_predictor(robots[first])
            conditions = plan.conditions(self._policy, has_predictor=bool(predictor))
            subject = {
                **self._policy.model_dump(include={"fingerprint", "executed_steps", "horizon"}),
                **self._setup.source.model_dump(),
                **about,
                "predictor": predictor,
                "first_seed": self._setup.first_seed,
            }
            self._folder.claim(subject)
            threads, hands = stack.enter_context(ThreadPoolExecutor(workers)), list[_Hand]()

            def hire(robot: str) -> _Hand:
                hands.append(hand := _Hand(self._setup, robot, robots[robot]))
                stack.callback(hand.process.join)
                stack.callback(hand.process.kill)
                return hand

            times = hire(first).ask("time_calls")
            held = self._folder.results
            jobs = [(c, index) for c in conditions for index in range(episodes) if index not in held.get(c, {})]
            for robot in others[: max(0, len(jobs) - 1)]:
                hire(robot)
            bar, lock = progress.add_task("Episodes", total=len(jobs), note=""), threading.Lock()

            def finish(result: Result) -> None:
                with lock:
                    self._folder.add(result)
                    progress.update(bar, advance=1, note=f"{sum(map(len, held.values()))} saved")

            backlog = _Backlog(jobs, len(self._setup.source.tasks))
            working = [threads.submit(self._work, hand, backlog, finish) for hand in hands]
            for ended in wait(working, return_when=FIRST_EXCEPTION).done:
                ended.result()
        return {"policy": self._policy.name, **subject, **times}

    def _acting_predictor(self, key: str) -> str | None:
        with self._setup.connect(key) as robot:
            acting = robot.predictor.hash if robot.predictor else None
        if self._setup.predictor and acting != file_hash(self._setup.predictor):
            raise Refusal(
                "conflict", "predictor: the service publishes another to every robot, which would act instead"
            )
        return acting

    def _work(self, hand: _Hand, backlog: _Backlog, finish: Callable[[Result], None]) -> None:
        schedule = None
        for condition, index in backlog.share():
            if schedule != (schedule := condition.schedule):
                pinned = schedule.model_dump() | {"policy": self._policy.name}
                self._admin("PUT", f"/robots/{hand.robot}/schedule", json=pinned)
            finish(hand.ask("run", condition, index))
