"""A process with one robot. Simulators hold the GIL, and few are safe to share between threads."""

import contextlib
import multiprocessing.connection
import os
import signal
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from baton_client import BatonError, Recorder, Refusal, Robot
from baton_client.body import Body
from baton_service.errors import SetupError
from baton_sim.evaluation.arm import Attempt
from baton_sim.evaluation.conditions import Condition, Result
from baton_sim.evaluation.drivers import patiently, play
from baton_sim.evaluation.environments import Environment, Source

TIMEOUT_S = 120
_TIMED_CALLS, _TIMED_S = 30, 5


@dataclass(frozen=True)
class Setup:
    url: str
    source: Source
    first_seed: int
    predictor: Path | None = None
    recordings: Path | None = None

    def connect(self, key: str) -> Robot:
        """No prediction may stand in for a call, or a busy service would change the outcome."""
        recorder = Recorder(self.recordings) if self.recordings else None
        return Robot(
            self.url, key, stepped=True, timeout_s=TIMEOUT_S, max_covered=0, predictor=self.predictor, recorder=recorder
        )


class Worker:
    def __init__(self, setup: Setup, key: str) -> None:
        self._setup, self._robot = setup, setup.connect(key)
        self._fingerprint, self._predictor = self._robot.policy.fingerprint, self._robot.predictor
        self._environments: dict[str, Environment] = {}

    def run(self, condition: Condition, index: int) -> Result:
        """The robot has been given the condition's schedule, though it may not have heard yet."""
        number, turn = divmod(index, len(self._setup.source.tasks))
        task, robot = self._setup.source.tasks[turn], self._robot

        def attempt() -> Attempt:
            if robot.schedule.model_copy(update={"policy": None}) != condition.schedule:
                raise Refusal("unavailable", "the robot has not been told of its schedule")
            play(robot, condition, played := Attempt(self._open(task), self._setup.first_seed + index, number))
            return played

        played = patiently(attempt)
        if robot.policy.fingerprint != self._fingerprint or robot.predictor is not self._predictor:
            raise Refusal("conflict", "the service changed its policy or predictor during the study")
        figures = {name: getattr(played, name) for name in ("success", "calls", "predictions", "atv", "jerk")}
        return Result(condition=condition, index=index, task=task, ticks=len(played.actions), **figures)

    def time_calls(self) -> dict[str, float | None]:
        """The median seconds of a call, there and back, and of a prediction, each on its own."""
        robot, environment = self._robot, self._open(self._setup.source.tasks[0])
        environment.reset(self._setup.first_seed, 0)
        sensed, predictor, prompt = Body(robot.policy).read(environment.observe()), robot.predictor, environment.prompt
        past = dict.fromkeys(robot.policy.past_offsets, vars(sensed))
        call_s = _median_s(lambda: patiently(lambda: robot.infer(vars(sensed), prompt, history=past)))
        if not predictor:
            return {"call_s": call_s, "prediction_s": None}
        history, task = (
            np.zeros((predictor.manifest.steps, robot.policy.action_dim), np.float32),
            predictor.manifest.tasks[0],
        )
        prediction_s = _median_s(lambda: predictor.predict(vars(sensed), history, task, sensed.images))
        return {"call_s": call_s, "prediction_s": prediction_s}

    def close(self) -> None:
        while self._environments:
            self._environments.popitem()[1].close()

    def _open(self, task: str) -> Environment:
        if task not in self._environments:
            if not self._setup.source.is_light:
                self.close()
            self._environments[task] = self._setup.source.open(task)
        return self._environments[task]


def _median_s(work: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or (len(times) < _TIMED_CALLS and sum(times) < _TIMED_S):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def serve(setup: Setup, key: str, pipe: multiprocessing.connection.Connection) -> None:
    """Answers each (method, arguments) with its result or its error, until the parent ends it or is gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)  # simulators print, and the parent's stdout is for the report
    worker = None
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pipe.recv()
            try:
                worker = worker or Worker(setup, key)
                pipe.send((getattr(worker, method)(*arguments), None))
            except (BatonError, SetupError) as error:
                pipe.send((None, str(error)))
    os._exit(0)
