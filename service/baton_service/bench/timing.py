"""Times cases against each other."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

_LEAST_ROUNDS = 3
_TURN_S = 0.05


def median_ms[Name](cases: Mapping[Name, Callable[[], object]], seconds: float) -> dict[Name, float]:
    """The cases take turns, so that a busy moment slows them all. A quick one is timed after a run of its own.

    Their order changes, because a GPU runs slower for a while after a heavy case.
    """
    timings: dict[Name, list[float]] = {name: [] for name in cases}
    stop_at, rounds = time.monotonic() + seconds, 0
    while time.monotonic() < stop_at or rounds < _LEAST_ROUNDS:
        for name, case in random.Random(rounds).sample(list(cases.items()), len(cases)):
            samples = [_seconds(case)]
            while sum(samples) < _TURN_S:
                samples.append(_seconds(case))
            timings[name] += samples[1:] or samples
        rounds += 1
    return {name: 1000 * statistics.median(samples) for name, samples in timings.items()}


def _seconds(case: Callable[[], object]) -> float:
    started = time.perf_counter()
    case()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started
