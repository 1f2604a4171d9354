"""What happens in one tick of an episode, on the robot's control thread."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from queue import Empty
from typing import TYPE_CHECKING, Any

from baton_client.body import Body, Sensed
from baton_client.deciders import Deciders, Sightings
from baton_client.errors import BatonError, Refusal, RobotStop
from baton_client.frozen import FreezeWatch
from baton_client.history import HistoryBuffer
from baton_client.limits import Limiter
from baton_client.planner import Decision, Pacing, Planner
from baton_client.recording import Take
from baton_client.state_checks import describe_unit_error
from baton_client.timing import Timing
from baton_client.wire import Floats

if TYPE_CHECKING:
    from baton_client.remote import Remote

_GRACE_S = 0.05  # lets the link's own timeout come first: it knows the cause


@dataclass
class Episode:
    """One attempt at a task."""

    prompt: str
    seed: int | None
    decisions: list[Decision] = field(default_factory=list)
    success: bool | None = None
    """Yours to set, before the block ends. It goes to the service and into the recording."""
    ticks: int = 0
    """Actions given."""
    starved_ticks: int = 0
    """Stops for want of an action."""
    limited_ticks: int = 0
    """Actions that a limit changed."""
    recording: Path | None = None
    """Set when the block ends, if the episode was recorded."""

    @property
    def calls(self) -> int:
        return sum(decision.source == "remote" for decision in self.decisions)


@dataclass(frozen=True)
class Rig:
    """What a robot keeps from one episode to the next."""

    remote: Remote
    body: Body
    limiter: Limiter
    watch: FreezeWatch
    pacing: Pacing
    timing: Timing


class Control:
    """Everything that could leak into the next episode lives here."""

    def __init__(self, rig: Rig, episode: Episode, deciders: Deciders, take: Take | None) -> None:
        self._rig, self._episode, self._deciders, self._take = rig, episode, deciders, take
        self._planner = Planner(rig.body.policy, rig.pacing, rig.timing, predicts=bool(deciders.acting))
        episode.decisions = self._planner.decisions
        self._reported = 0
        self._seen = Sightings(rig.body.policy.executed_steps)
        self._ticked_at: float | None = None
        self._permanent_stop: Refusal | None = None
        self._last_sent: Floats | None = None
        policy = rig.body.policy
        self._act_history = HistoryBuffer(policy, policy.executed_steps if rig.pacing.stepped else 1)
        self._infer_history = HistoryBuffer(policy)

    @property
    def needs_observation(self) -> bool:
        if not self._rig.pacing.stepped or self._take is not None or self._planner.source is None:
            return True
        tick = self._planner.tick
        return self._act_history.needs_tick(tick) and self._act_history.latest_tick != tick

    def observe(self, observation: Mapping[str, Any]) -> None:
        if self._ticked_at is not None:
            raise BatonError("observe() is for loops that call infer(); act() and ready() record their observations")
        latest_tick = self._infer_history.latest_tick
        self._infer_history.record(0 if latest_tick is None else latest_tick + 1, self._rig.body.read(observation))

    def get_past(self) -> dict[int, Sensed]:
        """The history of the latest tick that `observe`, `act` or `ready` recorded."""
        buffer = self._infer_history if self._ticked_at is None else self._act_history
        return {} if buffer.latest_tick is None else buffer.get_past(buffer.latest_tick)

    def ready(self, observation: Mapping[str, Any] | None) -> bool:
        self._advance(observation, wait=self._rig.pacing.stepped)
        return self._planner.source is not None

    def act(self, observation: Mapping[str, Any] | None) -> Floats:
        rig, planner, episode = self._rig, self._planner, self._episode
        sensed = self._advance(observation, wait=rig.pacing.stepped or self._ticked_at is None)
        if (wanted := planner.take(time.monotonic())) is None:
            episode.starved_ticks += planner.trouble.is_passing
            rig.remote.reporter.starved_ticks += planner.trouble.is_passing
            raise RobotStop(rig.remote.link.trouble or planner.trouble)
        previous = planner.history[-1] if planner.history else self._get_rest_position(sensed)
        try:
            action = rig.limiter.apply(wanted, previous)
        except Refusal as refusal:
            raise self._stop(refusal) from None
        planner.history.append(action)
        self._last_sent = action
        episode.ticks += 1
        rig.remote.reporter.ticks += 1
        episode.limited_ticks += action.tobytes() != wanted.tobytes()
        if self._take and sensed:
            self._take.add(self._seen.copy_of(sensed), action, planner.decisions[-1])
        return rig.body.to_robot(action)

    def sent(self, action: Floats) -> None:
        self._last_sent = action
        if self._planner.history:
            self._planner.history[-1] = action
            if self._take:
                self._take.amend(action)

    def _advance(self, observation: Mapping[str, Any] | None, *, wait: bool) -> Sensed | None:
        """Takes in what has come, and asks for what is due."""
        rig, now = self._rig, time.monotonic()
        if self._ticked_at is not None:
            rig.timing.ticked(now - self._ticked_at)
        try:
            if self._permanent_stop:
                raise self._permanent_stop.with_traceback(None)
            self._obey_operator()
            sensed = rig.body.read(observation) if observation is not None or self.needs_observation else None
            if sensed:
                rig.watch.check(sensed.images, now)
                if not rig.pacing.stepped:
                    self._check_state(sensed)
                while not self._deciders.answers.empty():
                    self._collect(0)
                self._ask(sensed)
                while wait and self._planner.source is None and self._planner.is_waiting:
                    self._collect(rig.pacing.timeout_s + _GRACE_S)
                    self._obey_operator()
                    self._ask(sensed)
        except Refusal as refusal:
            raise self._stop(refusal) from None
        finally:
            self._ticked_at = time.monotonic() if wait else now
        for decision in self._planner.decisions[self._reported :]:
            self._reported += 1
            if decision.source == "local" and decision.risk is not None:
                rig.remote.reporter.decided_locally(decision.risk)
        return sensed

    def _stop(self, refusal: Refusal) -> RobotStop:
        """Discard the queued actions and pending calls, and return the exception to raise."""
        if not refusal.is_passing:
            self._permanent_stop = refusal
        self._planner.halt(refusal)
        self._seen.clear()
        return RobotStop(refusal)

    def _get_rest_position(self, sensed: Sensed | None) -> Floats | None:
        position = self._rig.body.position(sensed)
        return self._last_sent if position is None and self._rig.limiter.needs_start_position else position

    def _check_state(self, sensed: Sensed) -> None:
        if error := describe_unit_error(sensed.state, self._rig.body.policy):
            raise Refusal("invalid", error)
        if self._rig.limiter.needs_start_position and self._get_rest_position(sensed) is None:
            raise Refusal(
                "invalid",
                "the first action cannot be limited, as the policy does not say where the arm is. Serve it with "
                "--action-type, and for absolute actions with --joint-names and --state-names. If the state does not "
                "measure the actions, call robot.sent(position) at the start of each episode",
            )

    def _obey_operator(self) -> None:
        link = self._rig.remote.link
        if (trouble := link.trouble) and not trouble.is_passing:
            raise trouble.with_traceback(None)
        if link.connection.schedule.paused:
            raise Refusal.paused()

    def _collect(self, timeout_s: float) -> None:
        with contextlib.suppress(Empty):
            ask, answer = self._deciders.answers.get(timeout=timeout_s)
            if isinstance(answer, Refusal):
                self._planner.refuse(ask, answer, time.monotonic())
            else:
                self._planner.receive(ask, *answer, time.monotonic())

    def _ask(self, sensed: Sensed) -> None:
        planner, link = self._planner, self._rig.remote.link
        ask = planner.ask(time.monotonic(), link.connection.schedule, online=not link.trouble)
        if not planner.history:  # the arm starts from rest, and the scene may have changed since it stopped
            self._act_history.clear()
        self._act_history.record(planner.tick, sensed, self._seen.copy_of)
        if ask:
            if ask.committed is not None:
                ask.committed[:] = self._rig.limiter.within_range(ask.committed)
            scene = self._seen.scene(planner.tick, sensed, planner.history, self._act_history.get_past(planner.tick))
            self._deciders.start(ask, scene, len(planner.decisions))
