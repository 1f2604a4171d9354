"""The connection to Redis: durable, audited admin writes, and the stream that announces them."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, Self

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from baton_client.messages import Message
from baton_fleet import store
from baton_fleet.migration import migrate

logger = logging.getLogger(__name__)

ACTOR: ContextVar[str] = ContextVar("actor", default="")
"""Whom the audit trail names for this task's writes."""
DURABLE_SINCE = (7, 2)  # the first Redis with WAITAOF
_SYNC_TIMEOUT_MS = 3000
_LISTEN_MS = 1000
_RECONNECT_S = 0.2
_MOST_NAMED = 100


class AuditEntry(Message):
    id: str
    at: datetime
    actor: str
    action: str
    target: str
    before: Any
    after: Any


class Write:
    """The commands of one admin write."""

    def __init__(self) -> None:
        self.commands: list[list[str]] = []
        self.changed: set[str] = set()
        """What replicas must read again."""

    def run(self, *command: object) -> None:
        self.commands.append([str(part) for part in command])

    def audit(self, action: str, target: str, before: Any = None, after: Any = None) -> None:
        entry = {"actor": ACTOR.get(), "action": action, "target": target, "before": before, "after": after}
        self.append(store.AUDIT, "entry", json.dumps(entry))

    def append(self, stream: str, field: str, value: str) -> None:
        self.run("XADD", stream, "MAXLEN", "~", store.KEPT_ENTRIES, "*", field, value)


class Database:
    """Belongs to one event loop."""

    def __init__(self, redis: Redis, *, has_log: bool) -> None:
        self.redis: Any = redis  # redis-py annotates its commands for both of its clients at once
        self._has_log, self._writing = has_log, asyncio.Lock()

    @classmethod
    async def connect(cls, url: str, password: str | None = None) -> Self:
        # No retries: a command whose reply was lost may have run, and a debit must not run twice.
        pool = BlockingConnectionPool.from_url(
            url,
            password=password,
            decode_responses=True,
            socket_timeout=5,
            socket_connect_timeout=2,
            retry=Retry(NoBackoff(), 0),
        )
        async with contextlib.AsyncExitStack() as on_error:
            redis = await on_error.enter_async_context(Redis.from_pool(pool))
            await migrate(redis)
            info = await redis.info()
            on_error.pop_all()
        version = tuple(int(part) for part in info["redis_version"].split(".")[:2])
        has_log = bool(info["aof_enabled"]) and version >= DURABLE_SINCE
        if not has_log:
            logger.warning("Admin writes may be lost if Redis crashes: that needs Redis 7.2 and `appendonly yes`.")
        return cls(redis, has_log=has_log)

    async def commit[Result](self, plan: Callable[[Write], Awaitable[Result]]) -> Result:
        """`plan` reads, and says what to write. It runs again if another admin write came in between.

        Returns once the write is on disk, for which WAITAOF must share its connection.
        """
        async with contextlib.AsyncExitStack() as held:
            async with self._writing:
                connection, committed = await held.enter_async_context(self.redis.client()), False
                while not committed:
                    revision, write = await connection.get(store.REVISION) or "0", Write()
                    result = await plan(write)
                    for changed in write.changed if len(write.changed) <= _MOST_NAMED else [store.EVERYTHING]:
                        write.append(store.CHANGES, "id", changed)
                    committed = await connection.eval(store.COMMIT, 0, revision, json.dumps(write.commands))
            if self._has_log and not (await connection.waitaof(1, 0, _SYNC_TIMEOUT_MS))[0]:
                raise RedisError(f"the write was not on disk within {_SYNC_TIMEOUT_MS} ms")
        return result

    async def audit_trail(self, before: str | None, limit: int) -> list[AuditEntry]:
        """Newest first."""
        return [
            AuditEntry(id=at, at=datetime.fromtimestamp(int(at.split("-")[0]) / 1000, UTC), **json.loads(held["entry"]))
            for at, held in await self.redis.xrevrange(store.AUDIT, f"({before}" if before else "+", count=limit)
        ]

    async def changes(self) -> AsyncIterator[set[str]]:
        """Yields the ids of what changed, for ever. It is EVERYTHING at first, and after an outage."""
        while True:
            try:
                newest = await self.redis.xrevrange(store.CHANGES, count=1)
                position = newest[0][0] if newest else "0"
                yield {store.EVERYTHING}
                while True:
                    for _, entries in await self.redis.xread({store.CHANGES: position}, block=_LISTEN_MS):
                        position = entries[-1][0]
                        yield {fields["id"] for _, fields in entries}
            except RedisError:
                await asyncio.sleep(_RECONNECT_S)
