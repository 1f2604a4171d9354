"""The robot's side of Baton: one action per control tick, from the VLA or from the local predictor."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from baton_client.body import Body, ColourOrder, Sensed
from baton_client.control import Control, Episode, Rig
from baton_client.deciders import Deciders
from baton_client.errors import BatonError, Refusal, RobotStop, describe
from baton_client.frames import JPEG_QUALITY
from baton_client.frozen import FreezeWatch
from baton_client.limits import Limiter, Limits
from baton_client.messages import Outcome, PolicySpec, Report
from baton_client.observation import read_prompt, read_vector
from baton_client.planner import Pacing
from baton_client.predictor import Predictor, Provider
from baton_client.recording import Header, Recorder
from baton_client.schedule import Schedule
from baton_client.timing import Timing
from baton_client.wire import Floats

_USUAL_HZ = 30.0  # for step limits and a first guess at the period, where nobody has declared a rate
_FROZEN_S = 0.5


class Robot:
    """Connects at once, or raises Refusal. Use it from one thread. docs/robot-client.md describes the arguments."""

    def __init__(
        self,
        url: str,
        key: str | None = None,
        *,
        ca_file: str | os.PathLike[str] | None = None,
        cameras: Mapping[str, Sequence[int]] | None = None,
        colour_order: ColourOrder = "rgb",
        joint_names: Sequence[str] | None = None,
        state_names: Sequence[str] | None = None,
        control_hz: float | None = None,
        stepped: bool = False,
        limits: Limits | None = None,
        timeout_s: float = 1.0,
        max_covered: int = 3,
        frozen_s: float | None = None,
        continuity: bool = True,
        jpeg_quality: int | None = JPEG_QUALITY,
        predictor: Predictor | str | os.PathLike[str] | None = None,
        provider: Provider | None = None,
        recorder: Recorder | None = None,
    ) -> None:
        # asyncio, websockets and httpx would nearly double the time of `import baton_client`.
        from baton_client.address import Address
        from baton_client.remote import Remote
        from baton_client.updates import Updates

        _require("control_hz", control_hz or _USUAL_HZ, 0.01, 10_000)
        _require("timeout_s", timeout_s, 0.001, 600)
        _require("max_covered", max_covered, 0, 10_000)
        _require("frozen_s", _FROZEN_S if frozen_s is None else frozen_s, 0.001, math.inf)
        _require("jpeg_quality", JPEG_QUALITY if jpeg_quality is None else jpeg_quality, 1, 100)
        own = predictor if predictor is None or isinstance(predictor, Predictor) else Predictor(predictor, provider)
        self._home, self._recorder = Address(url, key, ca_file, None if stepped else control_hz or "policy"), recorder
        self._control: Control | None = None
        self._closed = False

        def equip(remote: Remote, is_first: bool) -> tuple[Rig, Updates]:
            policy, fitting = remote.link.policy, own
            if own and remote.link.address is self._home and is_first:
                own.manifest.require(policy)
            elif own and own.manifest.policy_fingerprint != policy.fingerprint:
                fitting = None
            body, hz = Body(policy, cameras, joint_names, state_names, colour_order), control_hz or policy.control_hz
            limiter = Limiter(limits or Limits(), body, hz or _USUAL_HZ)
            watch = FreezeWatch(frozen_s or (math.inf if stepped else _FROZEN_S))
            pacing, timing = Pacing(stepped, timeout_s, max_covered, hz, continuity), Timing(1 / (hz or _USUAL_HZ))
            return Rig(remote, body, limiter, watch, pacing, timing), Updates.started(remote, fitting, provider)

        def connect(address: Address, is_first: bool = False) -> tuple[Rig, Updates]:
            with contextlib.ExitStack() as opened:
                remote = Remote(address, jpeg_quality and int(jpeg_quality), timeout_s)
                opened.callback(remote.close)
                pin = remote.link.connection.schedule.policy
                if address is self._home and pin and pin != remote.link.policy.name:
                    return connect(self._home.of_policy(pin))
                equipped, remote.link.is_in_use = equip(remote, is_first), False
                opened.pop_all()
                return equipped

        self._connect = connect
        self._rig, self._updates = connect(self._home, is_first=True)

    @property
    def policy(self) -> PolicySpec:
        return self._rig.remote.link.policy

    @property
    def schedule(self) -> Schedule:
        return self._rig.remote.link.connection.schedule

    @property
    def predictor(self) -> Predictor | None:
        """The one that acts. It changes only when an episode begins."""
        return self._updates.acting

    @property
    def limits(self) -> Limits:
        """Those in force, in the robot's order."""
        return self._rig.limiter.in_force

    @property
    def needs_observation(self) -> bool:
        """False where a stepped robot's next `act` takes None, so that a simulator need not render."""
        return self._control is None or self._control.needs_observation

    @contextlib.contextmanager
    def episode(self, prompt: str, *, seed: int | None = None) -> Iterator[Episode]:
        """With a seed, the VLA's noise at each decision is repeatable. Entering and leaving may block."""
        if self._control:
            raise BatonError("an episode is already running")
        if self._closed:
            raise RobotStop(Refusal("conflict", "this Robot has been closed"))
        read_prompt(prompt)
        _require("seed", seed or 0, 0, math.inf)
        self._rig.remote.link.is_in_use = True  # first, or it could let go of its socket just after this has looked
        self._follow_service()
        rig, updates, episode, take = self._rig, self._updates, Episode(prompt, seed), None
        updates.swap()
        if updates.acting:
            rig.timing.answered("local", updates.acting.latency_s)
        if self._recorder:
            robot_id, hz = rig.remote.link.connection.robot_id, rig.pacing.control_hz
            header = Header(prompt=prompt, policy=self.policy, robot=robot_id, control_hz=hz)
            take = self._recorder.begin(header, patient=rig.pacing.stepped)
        self._control = Control(rig, episode, Deciders(rig.remote, prompt, seed, updates.acting, updates.shadow), take)
        updates.is_moving, rig.remote.link.is_in_use = not rig.pacing.stepped, True
        try:
            yield episode
        finally:
            self._control, updates.is_moving, rig.remote.link.is_in_use = None, False, False
            success = None if episode.success is None else bool(episode.success)
            episode.recording = take.end(success) if take else None
            if not self._closed:
                rig.remote.reporter.send(Report(outcome=Outcome(success=success)))

    def act(self, observation: Mapping[str, Any] | None) -> Floats:
        """Returns this tick's action, (action_dim,), in the robot's units and order, or raises RobotStop.

        `observation` is `{"images": {camera: HWC uint8}, "state": [...]}`. Unless the robot is stepped, this never
        waits, but for an episode's first chunk while the arm is still at rest. Polling `ready` avoids even that.
        """
        return self._running("act").act(observation)

    def ready(self, observation: Mapping[str, Any] | None) -> bool:
        """Does all that `act` does but take the action, and returns whether there is one."""
        return self._running("ready").ready(observation)

    def sent(self, action: ArrayLike) -> None:
        """Says what the motors were really sent at this tick, where a driver has changed what `act` gave.

        Before an episode's first `act`, it gives the arm's position, if the state does not measure that.
        """
        action = read_vector("action", np.asarray(action), self.policy.action_dim)
        self._running("sent").sent(self._rig.body.to_policy(action))

    def observe(self, observation: Mapping[str, Any]) -> None:
        """Record this tick's observation for the history of `infer`. Call it once at every tick, before `infer`."""
        self._running("observe").observe(observation)

    def infer(
        self,
        observation: Mapping[str, Any],
        prompt: str,
        *,
        seed: int | None = None,
        guidance: float | None = None,
        committed: Floats | None = None,
        history: Mapping[int, Mapping[str, Any]] | None = None,
    ) -> Floats:
        """One blocking call: the whole chunk, (horizon, action_dim), with no limits applied. Raises Refusal.

        The chunk starts with the `committed` actions, (steps, action_dim), and carries on from them.
        `history` maps each of `policy.past_offsets` to its observation. The default is what `observe` recorded.
        """
        if self._closed:
            raise Refusal("conflict", "this Robot has been closed")
        if self._control is None:
            self._follow_service()
        remote, body = self._rig.remote, self._rig.body
        options: dict[str, Any] = {"seed": seed, "guidance": guidance, "deadline_ms": remote.timeout_s * 1000}
        if committed is not None:
            rows = [read_vector("committed", action, self.policy.action_dim) for action in committed]
            options["committed"] = body.to_policy(np.stack(rows)) if rows else None
        message = remote.message(body.read(observation), self._read_past(history), read_prompt(prompt))
        return body.to_robot(remote.background.wait(remote.call(message, options, remote.timeout_s)))

    def close(self) -> None:
        self._closed = True
        self._rig.remote.close()

    def __enter__(self) -> Robot:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow_service(self) -> None:
        """Moves to the policy that it is pinned to, back to its own once that is lifted, or on to new weights."""
        old, pin = self._rig.remote, self.schedule.policy
        must_move = pin != self.policy.name and (pin or old.link.address is not self._home)
        if must_move or old.link.has_successor:
            try:
                self._rig, self._updates = self._connect(self._home.of_policy(pin) if pin else self._home)
            except Refusal as refusal:
                if must_move or old.link.trouble:
                    raise RobotStop(refusal) from refusal
            else:
                old.close()

    def _read_past(self, history: Mapping[int, Mapping[str, Any]] | None) -> dict[int, Sensed]:
        offsets = self.policy.past_offsets
        past: dict[int, Sensed] = {}
        if isinstance(history, Mapping):
            for offset in history.keys() & offsets:
                try:
                    past[offset] = self._rig.body.read(history[offset])
                except Refusal as refusal:
                    raise Refusal(refusal.code, f"history.{offset}.{refusal.detail}") from None
        elif history is None and self._control:
            past = self._control.get_past()
        if len(past) < len(offsets):
            expected = f"a map of observations by the tick offsets {offsets}, or observe() at every tick of an episode"
            received = list(history) if isinstance(history, Mapping) else history
            raise Refusal.invalid("history", expected, describe(received))
        return past

    def _running(self, method: str) -> Control:
        if self._control is None:
            raise BatonError(f"{method}() needs an episode: use `with robot.episode(prompt):`")
        return self._control


def _require(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, (int, float, np.integer, np.floating)) or not low <= value <= high:
        raise Refusal.invalid(name, f"a number from {low:g} to {high:g}", describe(value))
