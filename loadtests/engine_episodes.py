"""Runs Meta-World episodes of the demo's tasks directly against an engine, with their calls batched."""

from collections import defaultdict, deque
from collections.abc import Generator, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from baton_client.wire import Floats
from baton_service.engine.engine import Engine
from baton_service.engine.request import Request
from baton_sim.evaluation.arm import Attempt
from baton_sim.evaluation.environments import Environment, Source

_CONCURRENT_EPISODES = 16


class EpisodeSpec(NamedTuple):
    seed: int
    """Determines the task, the initial state and the sampler's noise."""
    guidance: float
    delay: int = 0
    """Steps of the old chunk that the robot executes while it waits for the next."""
    sent: int = 0
    """How many of the old chunk's steps it sends: those of the delay as committed, and any more as planned."""


class Episode(NamedTuple):
    spec: EpisodeSpec
    task: str
    attempt: Attempt
    seams: list[float]
    """The mean absolute change of the actions at each step where a new chunk takes over."""


def _generate_requests(episode: Episode, executed_steps: int) -> Generator[Request, Floats]:
    """Yields each request of `episode` and receives its chunk, until the episode ends."""
    spec, attempt = episode.spec, episode.attempt
    environment, remaining = attempt.environment, None
    while attempt.success is None:
        observation, delay = environment.observe(), 0 if remaining is None else spec.delay
        ahead = remaining[: spec.sent] if spec.sent and remaining is not None else None
        images, noise_seed = list(observation["images"].values()), spec.seed * 256 + len(attempt.actions)
        chunk = yield Request(images, observation["state"], environment.prompt, spec.guidance, noise_seed, ahead, delay)
        attempt.calls += 1
        if remaining is not None:
            chunk[:delay] = remaining[:delay]
            previous = chunk[delay - 1] if delay else attempt.actions[-1]
            episode.seams.append(float(np.abs(chunk[delay] - previous).mean()))
        for action in chunk[:executed_steps]:
            if attempt.success is None:
                attempt.step(action)
        remaining = chunk[executed_steps:]


class EpisodeRunner:
    """Opens environments on demand and reuses them. Pair with `close`."""

    def __init__(self) -> None:
        self._source = Source.named("demo", None, {})
        self._idle_environments: dict[str, list[Environment]] = defaultdict(list)

    def run_episodes(self, engine: Engine, specs: Iterable[EpisodeSpec]) -> Iterator[Episode]:
        """Yields the episodes in the order in which they end."""
        queued = deque(specs)
        pending: dict[Generator[Request, Floats], tuple[Episode, Request]] = {}
        while queued or pending:
            while queued and len(pending) < _CONCURRENT_EPISODES:
                episode = self._start_episode(queued.popleft())
                requests = _generate_requests(episode, engine.policy.spec.executed_steps)
                pending[requests] = (episode, next(requests))
            chunks = engine.infer([request for _, request in pending.values()])
            for (requests, (episode, _)), chunk in zip(list(pending.items()), chunks, strict=True):
                try:
                    pending[requests] = (episode, requests.send(chunk))
                except StopIteration:
                    del pending[requests]
                    self._idle_environments[episode.task].append(episode.attempt.environment)
                    yield episode

    def close(self) -> None:
        for environments in self._idle_environments.values():
            while environments:
                environments.pop().close()

    def _start_episode(self, spec: EpisodeSpec) -> Episode:
        task = self._source.tasks[spec.seed % len(self._source.tasks)]
        idle = self._idle_environments[task]
        environment = idle.pop() if idle else self._source.open(task)
        return Episode(spec, task, Attempt(environment, spec.seed, 0), [])
