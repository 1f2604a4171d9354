"""Call budgets, as one replica enforces them."""

import asyncio
import math
import time
from collections import Counter
from typing import Any

from redis.exceptions import RedisError

from baton_client.errors import Refusal
from baton_fleet import store
from baton_fleet.bucket import Bucket
from baton_fleet.robots import Identity, unknown_key

_TIMEOUT_S = 0.25
_RETRY_S = 1.0


class Budgets:
    """Redis holds the buckets. While it is away, copies go on from the last that it said, and it is told after."""

    def __init__(self, redis: Any) -> None:
        self._spend = redis.register_script(store.SPEND)
        self._copies: dict[str, Bucket] = {}
        self._owed: Counter[str] = Counter()
        self._retry_at = -math.inf

    async def debit(self, robot: Identity) -> None:
        """Raises Refusal if it has no call left. A robot without a budget costs no round trip."""
        if not (per_minute := robot.schedule.calls_per_minute):
            return
        if (answer := await self._ask(robot, take=True)) is not None:
            wait_s = 0 if answer else (1 - self._copies[robot.id].tokens) * 60 / per_minute
        else:
            copy = self._copies.setdefault(robot.id, Bucket(1, time.monotonic()))
            wait_s = copy.take(time.monotonic(), per_minute / 60, robot.schedule.burst)
            self._owed[robot.id] += not wait_s
        if wait_s or answer is False:
            wait_ms = max(1, math.ceil(wait_s * 1000))
            raise Refusal("over_budget", f"this robot's call budget is spent; retry in {wait_ms} ms", wait_ms)

    async def refund(self, robot: Identity) -> None:
        if robot.schedule.calls_per_minute:
            self._owed[robot.id] -= 1
            self._copies[robot.id].tokens += 1
            await self._ask(robot, take=False)

    async def _ask(self, robot: Identity, *, take: bool) -> bool | None:
        """Whether Redis gave a token, or None if it is away."""
        if time.monotonic() < self._retry_at:
            return None
        schedule, owed = robot.schedule, self._owed.pop(robot.id, 0)
        arguments = [robot.id, robot.key_hash, (schedule.calls_per_minute or 0) / 60, schedule.burst, owed, int(take)]
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                answer = await self._spend(args=arguments)
        except (RedisError, TimeoutError):
            self._retry_at = time.monotonic() + _RETRY_S
            self._owed[robot.id] += max(0, owed)  # it may have run, and a refund must not be given twice
            return None
        if answer is None:
            raise unknown_key()
        self._copies[robot.id] = Bucket(float(answer[1]), time.monotonic())
        return bool(answer[0])
