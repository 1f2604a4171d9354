"""The few static shapes that every batch is padded to."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple


class Shape(NamedTuple):
    rows: int
    cameras: int
    tokens: int
    guided: bool


def batch_sizes(max_batch: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, ...: padding never adds half as much again."""
    sizes = {base << power for base in (1, 3) for power in range(max_batch.bit_length())}
    return [*sorted(size for size in sizes if size < max_batch), max_batch]


class Shapes:
    def __init__(self, max_batch: int, cameras: range, max_tokens: int, *, can_guide: bool) -> None:
        self.rows, self._cameras = batch_sizes(max_batch), cameras
        steps = (*range(16, 64, 16), *range(64, max_tokens, 32))
        self._tokens = [*(size for size in steps if size < max_tokens), max_tokens]
        self._guided = (False, True) if can_guide else (False,)

    def fit(self, rows: int, cameras: int, tokens: int, *, guided: bool) -> Shape:
        return Shape(
            next(size for size in self.rows if size >= rows),
            cameras,
            next(size for size in self._tokens if size >= tokens),
            guided and True in self._guided,
        )

    def __iter__(self) -> Iterator[Shape]:
        """Largest first, so that smaller CUDA graphs fit in the memory of those before them."""
        sizes = (self.rows[::-1], self._cameras[::-1], self._tokens[::-1], self._guided[::-1])
        return itertools.starmap(Shape, itertools.product(*sizes))
