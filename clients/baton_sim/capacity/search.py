"""Finds the largest fleet that holds."""

from collections.abc import Callable, Iterable, Iterator

from baton_sim.capacity.replay import Trial

_GROWTH = 1.25


def search(run: Callable[[int], Trial], guess: int, most: int, precision: float = 0.04) -> Iterator[Trial]:
    """Yields each trial. It steps out from `guess` until the answer is bracketed, and then halves the bracket."""
    held, failed, count, growth = 0, None, min(max(1, guess), most), _GROWTH
    while held < most and (failed is None or failed - held > max(1, precision * held)):
        yield (trial := run(count))
        held, failed = (count, failed) if trial.holds else (held, count)
        if failed is None:
            count = min(most, max(count + 1, round(count * growth)))
        else:
            count = (held + failed) // 2 if held else max(1, min(count - 1, round(count / growth)))
        growth = min(2, growth * 1.15)


def most_held(trials: Iterable[Trial]) -> int:
    return max((trial.robots for trial in trials if trial.holds), default=0)
