"""Answers a planner's asks, off the control thread: by a call, or by the predictor."""

from __future__ import annotations

import contextlib
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from baton_client.body import Sensed
from baton_client.errors import Refusal
from baton_client.planner import Ask
from baton_client.predictor import Prediction, Predictor
from baton_client.wire import Floats

if TYPE_CHECKING:
    from baton_client.remote import Remote

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scene:
    """All that a decision reads. Nothing else writes to it."""

    sensed: Sensed
    earlier: Sensed | None
    history: tuple[Floats, ...]
    past: Mapping[int, Sensed]
    """The observations at the policy's negative offsets."""


class Sightings:
    """The observations of the latest decisions, for a predictor that also looks a chunk back."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._seen: deque[tuple[int, Sensed]] = deque(maxlen=3)
        self._latest_copy: Sensed | None = None

    def scene(self, tick: int, sensed: Sensed, history: Iterable[Floats], past: Mapping[int, Sensed]) -> Scene:
        earlier = min(self._seen, key=lambda seen: abs(seen[0] - tick + self._steps), default=(0, None))[1]
        self._seen.append((tick, self.copy_of(sensed)))
        return Scene(self._seen[-1][1], earlier, tuple(history), past)

    def copy_of(self, sensed: Sensed) -> Sensed:
        """One copy of a tick's frames serves its decision, the history buffer and the recording."""
        if self._latest_copy is None or self._latest_copy.state is not sensed.state:
            self._latest_copy = sensed.copy()
        return self._latest_copy

    def clear(self) -> None:
        self._seen.clear()


def predict(predictor: Predictor, scene: Scene, prompt: str) -> Prediction:
    earlier = scene.earlier.images if scene.earlier else None
    return predictor.predict(vars(scene.sensed), np.stack(scene.history), prompt, earlier)


def noise_seed(episode_seed: int, decision: int) -> int:
    return int(np.random.SeedSequence([episode_seed, decision]).generate_state(1)[0])


class Deciders:
    """One episode's. The next has a mailbox of its own, so nothing that is still in flight can reach it."""

    def __init__(
        self, remote: Remote, prompt: str, seed: int | None, acting: Predictor | None, shadow: Predictor | None
    ) -> None:
        self._remote, self._prompt, self._seed = remote, prompt, seed
        self.acting, self._shadow = (p if p and p.knows(prompt) else None for p in (acting, shadow))
        self._shadow_is_busy = False
        self.answers: SimpleQueue[tuple[Ask, tuple[Floats, float | None] | Refusal]] = SimpleQueue()

    def start(self, ask: Ask, scene: Scene, decision: int) -> None:
        background = self._remote.background
        if ask.source == "local":
            background.predicting.submit(self._guarded, ask, lambda: self._predict(ask, scene))
        else:
            background.encoding.submit(self._guarded, ask, lambda: self._send(ask, scene, decision))

    def _guarded(self, ask: Ask, work: Callable[[], None]) -> None:
        try:
            work()
        except Refusal as refusal:
            self.answers.put((ask, refusal))
        except Exception as error:
            logger.exception("A %s decision failed.", ask.source)
            self.answers.put((ask, Refusal("failed", f"a {ask.source} decision failed: {error}")))

    def _predict(self, ask: Ask, scene: Scene) -> None:
        assert self.acting
        prediction = predict(self.acting, scene, self._prompt)
        self.answers.put((ask, (prediction.actions, prediction.risk)))

    def _send(self, ask: Ask, scene: Scene, decision: int) -> None:
        remote, message = self._remote, self._remote.message(scene.sensed, scene.past, self._prompt)
        options: dict[str, Any] = {"committed": ask.committed}
        if self._seed is not None:
            options["seed"] = noise_seed(self._seed, decision)
        remote.background.soon(lambda: remote.link.spawn(self._call(ask, scene, message, options)))

    async def _call(self, ask: Ask, scene: Scene, message: dict[str, Any], options: dict[str, Any]) -> None:
        remote = self._remote
        options |= ask.urgency(time.monotonic() - ask.at + remote.link.network_s).model_dump(exclude_defaults=True)
        try:
            actions = await remote.call(message, options, ask.at + remote.timeout_s - time.monotonic())
        except Refusal as refusal:
            self.answers.put((ask, refusal))
            return
        shadow = self._shadow
        if shadow and not self._shadow_is_busy and len(scene.history) == shadow.manifest.steps:
            self._shadow_is_busy = True
            with contextlib.suppress(RuntimeError):  # the robot is closing
                remote.background.shadowing.submit(self._compare, shadow, scene, actions)
        self.answers.put((ask, (actions, None)))

    def _compare(self, shadow: Predictor, scene: Scene, actions: Floats) -> None:
        policy, steps = self._remote.link.policy, shadow.manifest.steps
        try:
            difference = predict(shadow, scene, self._prompt).actions[:steps] - actions[:steps]
            if policy.action_low and policy.action_high:
                span = np.subtract(policy.action_high, policy.action_low)
                difference = difference[:, span > 0] / span[span > 0]
            self._remote.reporter.disagreed(shadow.hash, float(np.sqrt(np.mean(difference**2))))
        except Exception:
            logger.exception("The shadow predictor failed, and sits out this episode.")
        else:
            self._shadow_is_busy = False
