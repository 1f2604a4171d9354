"""How long an engine takes for a batch of each size."""

import bisect
from collections.abc import Mapping

_RATE, _DRIFT_POWER = 0.05, 2
_MOST_SURPRISE = 2.0  # one stall must not make the queue refuse calls for seconds


class LatencyTable:
    """Starts from what was measured at warm-up, and follows the batches that run. A batch is padded to a size."""

    def __init__(self, seconds: Mapping[int, float]) -> None:
        self.sizes = sorted(seconds)
        self._base = [seconds[size] for size in self.sizes]
        self._drift = 1.0  # what all sizes share, such as a hot GPU or a busy host
        self.jitter = 0.0
        """The usual relative error of a prediction."""
        self._by_count: list[float] = []
        self._tabulate()

    def __call__(self, count: int) -> float:
        return self._by_count[count]

    def to_dict(self) -> dict[int, float]:
        return {size: self(size) for size in self.sizes}

    def observe(self, count: int, seconds: float) -> None:
        index = bisect.bisect_left(self.sizes, count)
        surprise = min(seconds / (self._base[index] * self._drift), _MOST_SURPRISE) - 1
        step = 1 + _RATE * surprise
        self._base[index] *= step
        # An exact power, or noise would move the two apart without limit, and with them every size that is not run.
        self._drift *= step**_DRIFT_POWER
        self.jitter += _RATE * (abs(surprise) - self.jitter)
        self._tabulate()

    def rescale(self, count: int, seconds: float) -> None:
        """Scale every size at once, so that a batch of `count` takes `seconds`."""
        self._drift *= seconds / self(count)
        self._tabulate()

    def largest_within(self, seconds: float) -> int:
        """The largest size that takes at most this long, or else the smallest."""
        return max((size for size in self.sizes if self(size) <= seconds), default=self.sizes[0])

    def rate(self, largest: int) -> float:
        """The most calls a second, in batches up to this size."""
        return max(size / self(size) for size in self.sizes if size <= largest)

    def _tabulate(self) -> None:
        self._by_count = [0.0]
        for size, base in zip(self.sizes, self._base, strict=True):
            self._by_count += [max(base * self._drift, self._by_count[-1])] * (size + 1 - len(self._by_count))
