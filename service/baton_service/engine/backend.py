"""What a replica needs of whatever computes its actions. Imports nothing heavy."""

import functools
import timeit
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from baton_client.errors import Refusal
from baton_client.messages import PolicySpec
from baton_client.wire import Floats
from baton_service.engine.request import Request
from baton_service.engine.shapes import batch_sizes

_TOO_SLOW_S = 0.5

type Outcomes = Floats | Sequence[Floats | Refusal]


@dataclass(frozen=True)
class Served:
    spec: PolicySpec
    max_tokens: int | None
    count_tokens: Callable[[str], int]
    """For the one thread that validates calls."""


def probe_for(spec: PolicySpec) -> Request:
    """A usual call, which must work."""
    images = [
        None if c in spec.optional_cameras else np.zeros((*size, 3), np.uint8) for c, size in spec.cameras.items()
    ]
    state = np.zeros(spec.state_shape, np.float32)
    if spec.state_low and spec.state_high:  # zeros or equal values would be no valid rotation in a pose
        fractions = np.linspace(0.25, 0.75, spec.state_dim)
        state[:] = spec.state_low + fractions * np.subtract(spec.state_high, spec.state_low)
    return Request(images * len(spec.frame_offsets), state, "move", spec.guidance)


class Backend(ABC):
    """Up to `lanes` threads may call `infer` at once."""

    policy: Served
    max_batch: int
    lanes = 1

    @abstractmethod
    def warm_up(self) -> None:
        """Raises SetupError if it cannot serve."""

    @abstractmethod
    def infer(self, requests: Sequence[Request]) -> Outcomes:
        """For each, (horizon, action_dim) in the robot's units. Raises Refusal if a server that it needs is away."""

    @functools.cached_property
    def probe(self) -> Request:
        return probe_for(self.policy.spec)

    def time_batches(self) -> dict[int, float]:
        """Seconds for each batch size. Those beyond one that is too slow to be of use are extrapolated."""
        seconds: dict[int, float] = {}
        for size in batch_sizes(self.max_batch):
            if seconds and (slowest := max(seconds.items()))[1] > _TOO_SLOW_S:
                seconds[size] = slowest[1] * size / slowest[0]
            else:
                seconds[size] = min(
                    timeit.repeat(functools.partial(self.infer, [self.probe] * size), number=1, repeat=2)
                )
        return seconds
