"""Plays one episode under one condition."""

import random
import time
from collections.abc import Callable

import numpy as np

from baton_client import Refusal, Robot, RobotStop
from baton_client.body import Body
from baton_client.deciders import noise_seed
from baton_client.history import HistoryBuffer
from baton_client.limits import Limiter
from baton_client.wire import Floats
from baton_sim.capacity.replay import Kind
from baton_sim.evaluation.arm import Arm, Attempt, grippers
from baton_sim.evaluation.conditions import WITH_PREDICTOR, Condition

_FITTED_STEPS = 6  # as in SP-VLA
_TICK_HZ = 100  # of the simulated clock. Delays count in ticks, so it matters only to the planner's time limits


def play(robot: Robot, condition: Condition, attempt: Attempt) -> None:
    """`robot` is stepped, and has the condition's schedule."""
    prompt = attempt.environment.prompt
    if condition.method in WITH_PREDICTOR and not (robot.predictor and robot.predictor.knows(prompt)):
        known = robot.predictor.manifest.tasks if robot.predictor else []
        raise Refusal.invalid("prompt", f"one that the predictor was trained for, such as {known[:3]}", repr(prompt))
    if condition.delay:
        _delayed(robot, condition, attempt)
    elif condition.method in ("vla", *WITH_PREDICTOR):
        _stepped(robot, attempt)
    else:
        _baseline(robot, condition, attempt)


def _stepped(robot: Robot, attempt: Attempt) -> None:
    environment = attempt.environment
    with robot.episode(environment.prompt, seed=attempt.seed) as episode:
        while attempt.success is None:
            attempt.step(robot.act(environment.observe() if robot.needs_observation else None))
        episode.success = attempt.success
    attempt.calls = episode.calls
    attempt.predictions = sum(decision.risk is not None for decision in episode.decisions)


def _delayed(robot: Robot, condition: Condition, attempt: Attempt) -> None:
    """A prediction is ready by the next tick, as on a real robot."""
    policy = robot.policy
    kind = Kind(
        control_hz=_TICK_HZ,
        steps=policy.executed_steps,
        horizon=policy.horizon,
        schedule=condition.schedule,
        predictor=condition.method in WITH_PREDICTOR,
        local_ms=500 / _TICK_HZ,
        continuity=condition.continuity,
    )
    arm = Arm(kind, robot, lambda: attempt, random.Random(attempt.seed), (0, 0))
    while attempt.success is None:
        if ask := arm.tick(arm.next_tick):
            arm.answer(ask, np.empty(0, np.float32), ask.at + (condition.delay - 0.1) / _TICK_HZ)


def _baseline(robot: Robot, condition: Condition, attempt: Attempt) -> None:
    policy, environment, body = robot.policy, attempt.environment, Body(robot.policy)
    limiter, steps = Limiter(robot.limits, body, _TICK_HZ), int(condition.steps_per_call(policy))
    buffer = HistoryBuffer(policy, decision_interval=steps)
    while attempt.success is None:
        decision_tick, sensed = len(attempt.actions), body.read(environment.observe())
        buffer.record(decision_tick, sensed)
        past = {offset: vars(earlier) for offset, earlier in buffer.get_past(decision_tick).items()}
        seed = noise_seed(attempt.seed, attempt.calls)
        chunk = robot.infer(vars(sensed), environment.prompt, seed=seed, history=past)
        attempt.calls += 1
        if condition.method == "extrapolate":
            chunk = extrapolate(limiter.within_range(chunk[: policy.executed_steps]), steps, grippers(policy))
        for action in chunk[:steps]:
            if attempt.success is None:
                if (tick := len(attempt.actions)) > decision_tick and buffer.needs_tick(tick):
                    buffer.record(tick, body.read(environment.observe()))
                attempt.step(limiter.apply(action, attempt.actions[-1] if attempt.actions else None))


def extrapolate(actions: Floats, steps: int, held: list[bool]) -> Floats:
    """Goes on to `steps` actions in all, along a line through the last few. The `held` joints keep their last value."""
    recent = actions[-_FITTED_STEPS:]
    line = np.polynomial.polynomial.polyfit(np.arange(-len(recent), 0), recent, min(1, len(recent) - 1))
    ahead = np.polynomial.polynomial.polyval(np.arange(steps - len(actions)), line).T
    return np.concatenate([actions, np.where(held, actions[-1], ahead)], dtype=np.float32)


def patiently[Value](run: Callable[[], Value], tries: int = 300) -> Value:
    """Tries again while the service is busy or away, so that its load slows a study and does not change it."""
    for _ in range(tries - 1):
        try:
            return run()
        except (Refusal, RobotStop) as error:
            if not (error.reason if isinstance(error, RobotStop) else error).is_passing:
                raise
            time.sleep(1)
    return run()
