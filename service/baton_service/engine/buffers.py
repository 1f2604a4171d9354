"""Fixed memory for a batch's small inputs."""

import functools
import math

import torch
from torch import Tensor

from baton_service.engine.shapes import Shape

_ALIGNMENT = 64


class PackedInputs:
    """All of a `Batch` but its images, end to end, so that they reach the device in one copy."""

    def __init__(
        self,
        largest: Shape,
        state_dim: int,
        noise_shape: tuple[int, int],
        device: torch.device,
        *,
        pinned: bool = False,
    ) -> None:
        self._state_dim, self._noise_shape = state_dim, noise_shape
        self._memory = torch.zeros(sum(self._sizes(largest)), dtype=torch.uint8, device=device, pin_memory=pinned)
        self.of = functools.cache(self._of)

    def _fields(self, shape: Shape) -> list[tuple[tuple[int, ...], torch.dtype]]:
        floats = [(self._state_dim,), self._noise_shape, (1, 1), self._noise_shape, (self._noise_shape[0], 1)]
        rows = [((shape.tokens,), torch.long), ((1,), torch.long), *((row, torch.float32) for row in floats)]
        return [((shape.rows, *row), dtype) for row, dtype in rows]

    def _sizes(self, shape: Shape) -> list[int]:
        exact = (math.prod(size) * dtype.itemsize for size, dtype in self._fields(shape))
        return [math.ceil(size / _ALIGNMENT) * _ALIGNMENT for size in exact]

    def _of(self, shape: Shape) -> tuple[Tensor, list[Tensor]]:
        """The bytes that this shape takes, and its fields within them, in the order of `Batch`."""
        sizes = self._sizes(shape)
        used = self._memory[: sum(sizes)]
        parts = zip(used.split(sizes), self._fields(shape), strict=True)
        return used, [part.view(dtype)[: math.prod(size)].view(size).detach() for part, (size, dtype) in parts]
