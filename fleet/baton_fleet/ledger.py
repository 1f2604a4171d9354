"""Robots' statistics, gathered in memory so that no call waits for them, and written to Redis together."""

import asyncio
import contextlib
import itertools
import json
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import Any

from redis.exceptions import RedisError

from baton_client.errors import Refusal
from baton_client.messages import Report, Tally
from baton_fleet import store
from baton_fleet.records import REFUSED
from baton_fleet.robots import Identity

_FLUSH_S = 0.25
_ROBOTS_PER_WRITE = 250
_MOST_SHADOWS = 64
_PROMPT_CHARACTERS = 200


@dataclass
class _Entry:
    added: Counter[str] = field(default_factory=Counter)
    latest: dict[str, str] = field(default_factory=dict)
    risks: deque[str] = field(default_factory=lambda: deque(maxlen=store.RECENT_RISKS))
    decisions: deque[str] = field(default_factory=lambda: deque(maxlen=store.RECENT_RISKS))


class Ledger:
    """Belongs to one event loop. What is gathered while Redis is away is written when it is back."""

    def __init__(self, redis: Any) -> None:
        self._redis = redis
        self._entries: dict[tuple[str, str], _Entry] = {}
        self._shadowed: dict[str, tuple[int, float]] = {}

    def tally(self, robot: Identity, tally: Tally, risk: float | None, mean_risk: float, starving: float = 0) -> None:
        entry, risks = self._entry(robot), [*tally.local_risks, *([] if risk is None else [risk])]
        entry.added.update(local_decisions=len(tally.local_risks), ticks=tally.ticks, starved_ticks=tally.starved_ticks)
        entry.decisions.extend(f"l{seen:.3f}" for seen in tally.local_risks)
        entry.latest["recently_starved"] = f"{starving:.4f}"
        if risks:
            entry.risks.extend(map(str, risks))
            entry.latest["risk"] = f"{mean_risk:.3f}"

    def answered(
        self,
        robot: Identity,
        mean_latency_ms: float,
        risk: float | None = None,
        prompt: str = "",
        warning: str = "",
        *,
        delayed: bool = False,
    ) -> None:
        entry = self._entry(robot)
        entry.added.update(calls=1, delayed_calls=int(delayed))
        entry.latest.update(
            latency_ms=f"{mean_latency_ms:.1f}", prompt=prompt[:_PROMPT_CHARACTERS], state_warning=warning
        )
        entry.decisions.append("r" if risk is None else f"r{risk:.3f}")

    def refused(self, robot: Identity, refusal: Refusal) -> None:
        entry = self._entry(robot)
        entry.added[REFUSED + refusal.code] += 1
        entry.decisions.append("x")

    def report(self, robot: Identity | None, report: Report) -> None:
        if robot and (outcome := report.outcome):
            counts = {"successes": int(outcome.success is True), "failures": int(outcome.success is False)}
            self._entry(robot).added.update(counts, episodes=1)
        if robot and report.predictors:
            self._entry(robot).latest["predictors"] = report.predictors.model_dump_json()
        if (shadowing := report.shadowing) and len(self._shadowed) < _MOST_SHADOWS:
            calls, total = self._shadowed.get(shadowing.hash, (0, 0))
            self._shadowed[shadowing.hash] = (
                calls + len(shadowing.disagreements),
                total + sum(shadowing.disagreements),
            )

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_S)
            with contextlib.suppress(RedisError):
                await self.flush()

    async def flush(self) -> None:
        if self._entries or self._shadowed:
            await self._redis.ping()  # a write that fails is not tried again, as it may have counted
        for some in itertools.batched(list(self._entries), _ROBOTS_PER_WRITE):
            entries = [(robot, self._entries.pop(robot)) for robot in some]
            rows = [
                [*robot, {c: str(n) for c, n in e.added.items() if n}, e.latest, [*e.risks], [*e.decisions]]
                for robot, e in entries
            ]
            await self._redis.eval(store.RECORD, 0, json.dumps(rows))
        for digest in list(self._shadowed):
            await self._redis.eval(store.ADD_SHADOWING, 0, digest, *self._shadowed.pop(digest))

    def _entry(self, robot: Identity) -> _Entry:
        key = (robot.id, robot.key_hash)
        return self._entries.get(key) or self._entries.setdefault(key, _Entry())
