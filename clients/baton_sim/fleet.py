"""Runs episodes on simulated robots, each on its own thread and through the real client."""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue

from baton_client import Decision, Predictor, Robot, RobotStop, Schedule
from baton_client.wire import Floats
from baton_service.deploy.launcher import Service
from baton_sim.suites import SUITES, make_world
from baton_sim.world import MAX_STEPS, Frame, World

# The world stands still during a call, so a busy machine should slow an episode and not change it.
_TIMEOUT_S = 60
_RETRY_S = 0.2


@dataclass
class Rollout:
    task: str
    seed: int
    success: bool = False
    actions: list[Floats] = field(default_factory=list)
    decisions: dict[int, Decision] = field(default_factory=dict)  # by tick
    frames: dict[int, Frame] = field(default_factory=dict)  # by tick; empty unless recorded

    @property
    def calls(self) -> int:
        return sum(decision.source == "remote" for decision in self.decisions.values())


def run_episode(
    world: World,
    robot: Robot,
    rollout: Rollout,
    record_every: int | None = None,
    stopping: threading.Event | None = None,
) -> None:
    """A pause ends the episode, so it is run again from its start once the operator has resumed the robot."""
    stopping = stopping or threading.Event()
    while not stopping.is_set():
        try:
            _run_attempt(world, robot, rollout, record_every, stopping)
        except RobotStop as stop:
            if stop.reason.code != "paused":
                raise
        else:
            return
        rollout.actions.clear()
        rollout.frames.clear()
        while not stopping.wait(_RETRY_S) and robot.schedule.paused:
            pass


def _run_attempt(
    world: World, robot: Robot, rollout: Rollout, record_every: int | None, stopping: threading.Event
) -> None:
    world.reset(rollout.seed)
    with robot.episode(world.prompt, seed=rollout.seed) as episode:
        for tick in range(MAX_STEPS):
            recording = record_every and tick % record_every == 0
            frame = world.observe() if robot.needs_observation or recording else None
            if (action := _next_action(world, robot, frame, stopping)) is None:
                return
            rollout.actions.append(action)
            if frame and recording:
                rollout.frames[tick] = frame
            if world.step(rollout.actions[-1]):
                rollout.success = True
                break
        episode.success = rollout.success
    rollout.decisions = {decision.tick: decision for decision in episode.decisions}


def _next_action(world: World, robot: Robot, frame: Frame | None, stopping: threading.Event) -> Floats | None:
    """The arm stands still while its budget is spent. None if the run has ended."""
    while not stopping.is_set():
        try:
            return robot.act(vars(frame) if frame else None)
        except RobotStop as stop:
            if stop.reason.code != "over_budget":
                raise
            stopping.wait(_RETRY_S)
            frame = frame or world.observe()
    return None


class Fleet:
    """Registers `size` robots with the service, through the admin API."""

    def __init__(self, service: Service, size: int, predictor: Predictor | None) -> None:
        self._service, self._predictor, self.size = service, predictor, size
        with service.admin() as admin, ThreadPoolExecutor(size) as threads:
            added = threads.map(lambda index: admin.post("/robots", json={"id": f"sim-{index}"}), range(size))
            self._robots = [reply.raise_for_status().json() for reply in added]

    def run(
        self,
        schedule: Schedule | None,
        seeds: range,
        record_every: int | None = None,
        tasks: Sequence[str] = SUITES["demo"],
    ) -> Iterator[Rollout]:
        """One episode for each seed, with the tasks in rotation. Yields them as they finish.

        With no schedule, each robot keeps its own.
        """
        stopping = threading.Event()
        finished: SimpleQueue[Rollout] = SimpleQueue()

        def share(robot: int) -> Iterator[Rollout]:
            return (Rollout(tasks[index % len(tasks)], seeds[index]) for index in range(robot, len(seeds), self.size))

        with ThreadPoolExecutor(self.size) as threads:
            workers = [
                threads.submit(self._work, robot, schedule, share(index), record_every, finished.put, stopping)
                for index, robot in enumerate(self._robots)
            ]
            try:
                while not (all(worker.done() for worker in workers) and finished.empty()):
                    with contextlib.suppress(Empty):
                        yield finished.get(timeout=0.1)
                    for worker in workers:
                        if worker.done():
                            worker.result()
            finally:
                stopping.set()

    def _work(
        self,
        robot: dict[str, str],
        schedule: Schedule | None,
        rollouts: Iterator[Rollout],
        record_every: int | None,
        finish: Callable[[Rollout], None],
        stopping: threading.Event,
    ) -> None:
        if schedule:
            with self._service.admin() as admin:
                admin.put(f"/robots/{robot['id']}/schedule", json=schedule.model_dump()).raise_for_status()
        with contextlib.ExitStack() as stack:
            url = self._service.settings.url
            client = Robot(url, robot["key"], stepped=True, predictor=self._predictor, timeout_s=_TIMEOUT_S)
            stack.enter_context(client)
            worlds: dict[str, World] = {}
            for rollout in itertools.takewhile(lambda _: not stopping.is_set(), rollouts):
                if rollout.task not in worlds:
                    worlds[rollout.task] = stack.enter_context(contextlib.closing(make_world(rollout.task)))
                run_episode(worlds[rollout.task], client, rollout, record_every, stopping)
                finish(rollout)
