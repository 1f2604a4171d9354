"""Counters and histograms for a policy. Replicas add to one total in Redis, which outlives each of them."""

import bisect
import json
from collections import defaultdict
from typing import Any, NamedTuple

from baton_fleet import store


class Histogram(NamedTuple):
    help: str
    bounds: tuple[float, ...]


_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)
HISTOGRAMS = {
    "preprocess_seconds": Histogram("Validating and decoding an observation.", _SECONDS),
    "queue_seconds": Histogram("From then until its batch starts, with any wait for budget.", _SECONDS),
    "compute_seconds": Histogram("One batch in the engine.", _SECONDS),
    "call_seconds": Histogram("From a call's arrival to its reply.", _SECONDS),
    "batch_size": Histogram("Calls in a batch.", (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)),
    "risk": Histogram("Of each decision that a predictor scored.", (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.99)),
}
COUNTERS = {
    "calls": "Calls that were answered.",
    "delayed_calls": "Of those, the ones that first waited for budget or room.",
    "deadline_misses": "Calls answered after their robot needed them, or refused as late.",
    "local_decisions": "Decisions that robots' predictors made.",
    "ticks": "Control ticks with an action.",
    "starved_ticks": "Control ticks without one.",
}
REFUSALS = "refusals"


class Meter:
    """Belongs to one event loop. A total's field is its name, and after a colon any code, bound or `sum`."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._unsent: dict[str, float] = defaultdict(float)

    def add(self, field: str, amount: float = 1) -> None:
        self._unsent[field] += amount

    def observe(self, name: str, value: float) -> None:
        bounds = HISTOGRAMS[name].bounds
        index = bisect.bisect_left(bounds, value)
        self._unsent[f"{name}:{bounds[index] if index < len(bounds) else '+Inf'}"] += 1
        self._unsent[f"{name}:sum"] += value

    async def flush(self, policy: str) -> None:
        """Call it when Redis has just answered: a write that fails is not tried again, as it may have counted."""
        unsent, self._unsent = self._unsent, defaultdict(float)
        if amounts := {field: f"{amount:.6f}" for field, amount in unsent.items() if amount}:
            await self._redis.eval(store.ADD_TO_METER, 0, policy, json.dumps(amounts))

    async def totals(self, policy: str) -> dict[str, float]:
        return {field: float(total) for field, total in (await self._redis.hgetall(store.METER + policy)).items()}
