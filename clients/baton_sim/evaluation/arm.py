"""The client's real-time planner on a simulated clock, with a simulated arm in the loop."""

import math
import random
from collections.abc import Callable

import numpy as np

from baton_client import PolicySpec, Refusal, Robot
from baton_client.body import Body, Sensed
from baton_client.deciders import Scene, Sightings, noise_seed, predict
from baton_client.history import HistoryBuffer
from baton_client.limits import Limiter
from baton_client.planner import Ask
from baton_client.wire import Floats
from baton_sim.capacity.replay import Kind, Replay
from baton_sim.evaluation.environments import Environment

_SCORED_TICKS = 64  # as in the ACG paper


class Attempt:
    """One episode in an environment."""

    def __init__(self, environment: Environment, seed: int, number: int) -> None:
        environment.reset(seed, number)
        self.environment, self.seed = environment, seed
        self.actions: list[Floats] = []
        self._positions = [environment.position()]
        self.success: bool | None = None
        """None until it is over."""
        self.calls = self.predictions = 0

    def step(self, action: Floats) -> None:
        self.actions.append(action)
        self.success = self.environment.step(action)
        if len(self.actions) <= _SCORED_TICKS:
            self._positions.append(self.environment.position())
        if len(self.actions) >= self.environment.max_steps:
            self.success = bool(self.success)

    @property
    def atv(self) -> float:
        """The mean absolute change of the actions from one tick to the next."""
        changes = np.abs(np.diff(self.actions[:_SCORED_TICKS], axis=0))
        return float(changes.mean()) if changes.size else 0

    @property
    def jerk(self) -> float:
        """The RMS norm of the third difference of the measured positions."""
        squares = (np.diff(np.array(self._positions, np.float64), 3, axis=0) ** 2).sum(1)
        return math.sqrt(squares.mean()) if squares.size else 0


def grippers(policy: PolicySpec) -> list[bool]:
    return ["gripper" in name.lower() for name in policy.joint_names or [""] * policy.action_dim]


class Arm(Replay):
    """Chunks come from `robot` and its predictor. When they are taken to arrive is the caller's to say."""

    def __init__(
        self, kind: Kind, robot: Robot, begin: Callable[[], Attempt], rng: random.Random, window: tuple[float, float]
    ) -> None:
        self._robot, self._next_attempt, self._body = robot, begin, Body(robot.policy)
        self._limiter = Limiter(robot.limits, self._body, kind.control_hz)
        self._asked: dict[Ask, tuple[Scene, int]] = {}
        super().__init__(kind, robot.policy, [0], rng, window)

    def call(self, ask: Ask) -> Floats:
        scene, seed = self._asked[ask]
        committed = None if ask.committed is None else self._limiter.within_range(ask.committed)
        past = {offset: vars(earlier) for offset, earlier in scene.past.items()}
        prompt = self.attempt.environment.prompt
        return self._robot.infer(vars(scene.sensed), prompt, seed=seed, committed=committed, history=past)

    def answer(self, ask: Ask, outcome: Floats | Refusal, now: float) -> None:
        """Of a chunk, only the time counts."""
        if not isinstance(outcome, Refusal) and ask in self._asked:
            outcome, self.attempt.calls = self.call(ask), self.attempt.calls + 1
        super().answer(ask, outcome, now)

    def _begin(self, now: float) -> None:
        super()._begin(now)
        self.attempt, self._seen = self._next_attempt(), Sightings(self.kind.steps)
        self._history = HistoryBuffer(self._policy)
        self._asked.clear()

    def _is_over(self, now: float) -> bool:
        return self.attempt.success is not None

    def _sense(self, ask: Ask) -> tuple[Floats, float] | None:
        sensed, planner = self._observe(self._planner.tick), self._planner
        scene = self._seen.scene(planner.tick, sensed, planner.history, self._history.get_past(planner.tick))
        if ask.source == "remote":
            self._asked[ask] = (scene, noise_seed(self.attempt.seed, len(planner.decisions)))
            return None
        return self._predict(scene)

    def _observe(self, tick: int) -> Sensed:
        sensed = self._body.read(self.attempt.environment.observe())
        if not self._planner.history:  # as in `Control`: the history restarts when the arm starts from rest
            self._history.clear()
        self._history.record(tick, sensed, self._seen.copy_of)
        return sensed

    def _predict(self, scene: Scene) -> tuple[Floats, float]:
        assert self._robot.predictor
        prediction = predict(self._robot.predictor, scene, self.attempt.environment.prompt)
        self.attempt.predictions += 1
        return prediction.actions, prediction.risk

    def _move(self, action: Floats | None) -> Floats | None:
        """The world starts with the first action. From then on it does not wait: a starved arm holds still."""
        last = self.attempt.actions[-1] if self.attempt.actions else None
        if action is not None:
            if self._history.needs_tick(tick := self._planner.tick - 1):  # `take` has already counted this tick
                self._observe(tick)
            self.attempt.step(action := self._limiter.apply(action, last))
        elif last is not None:
            is_position = self._policy.action_type == "absolute"
            self.attempt.step(last if is_position else np.where(grippers(self._policy), last, 0).astype(np.float32))
        return action
