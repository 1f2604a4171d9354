"""Predictor bundles in Redis, and the history of their publications."""

import asyncio
import hashlib
import itertools
import json
import secrets
from collections.abc import AsyncIterator
from datetime import UTC, datetime

from pydantic import TypeAdapter
from redis.client import NEVER_DECODE
from redis.exceptions import RedisError

from baton_client.bundle import Bundle
from baton_client.errors import PredictorError, Refusal
from baton_fleet import store
from baton_fleet.database import Database, Write
from baton_fleet.publications import Publication, StoredPredictor, in_use

_PIECE_BYTES = 256 * 1024  # Redis has one thread, and every call's debit waits behind a piece
_UPLOAD_S = 600
_MEANING = {"hash", "robots", "shadow", "rolled_back"}
_HISTORY = TypeAdapter(list[Publication])


class Predictors:
    def __init__(self, database: Database) -> None:
        self._database, self._redis = database, database.redis

    async def add(self, data: bytes, name: str) -> StoredPredictor:
        """Storing the same bytes again changes nothing."""
        try:
            digest, bundle = await asyncio.to_thread(lambda: (hashlib.sha256(data).hexdigest(), Bundle.load(data)))
        except PredictorError as error:
            raise Refusal("invalid", f"body: {error}") from error
        if not await self._redis.hexists(store.PREDICTORS, digest):
            staged = f"{store.UPLOAD}{secrets.token_hex(8)}"
            starts = range(0, len(data), _PIECE_BYTES)
            for start in starts:
                piece = data[start : start + _PIECE_BYTES]
                await self._redis.pipeline().rpush(staged, piece).expire(staged, _UPLOAD_S).execute()
            now = datetime.now(UTC)
            new = StoredPredictor(hash=digest, name=name, bytes=len(data), uploaded_at=now, manifest=bundle.manifest)

            async def plan(write: Write) -> None:
                if await self._redis.llen(staged) != len(starts):
                    raise RedisError("the upload lost pieces")
                write.run("RENAME", staged, store.BUNDLE + digest)
                write.run("PERSIST", store.BUNDLE + digest)
                write.run("HSETNX", store.PREDICTORS, digest, new.model_dump_json())
                write.audit("add", f"predictor {digest}", None, {"name": name})

            await self._database.commit(plan)
        return await self.find(digest)

    async def find(self, prefix: str) -> StoredPredictor:
        found = [predictor for predictor in await self.stored() if predictor.hash.startswith(prefix)]
        if len(found) != 1:
            raise Refusal(
                "not_found", f"hash: expected the start of one predictor's, but {len(found)} start {prefix!r}"
            )
        return found[0]

    async def stored(self) -> list[StoredPredictor]:
        """Oldest first."""
        found = []
        for digest, text in (await self._redis.hgetall(store.PREDICTORS)).items():
            calls, total = await self._redis.hmget(store.SHADOW + digest, "calls", "total")
            shadowed = {"shadowed_calls": calls, "disagreement": float(total) / int(calls)} if calls else {}
            found.append(StoredPredictor.model_validate(json.loads(text) | shadowed))
        return sorted(found, key=lambda predictor: predictor.uploaded_at)

    async def read(self, digest: str) -> AsyncIterator[bytes]:
        key = store.BUNDLE + digest
        for index in itertools.count():
            if (piece := await self._redis.execute_command("LINDEX", key, index, **{NEVER_DECODE: True})) is None:
                return
            yield piece

    async def publications(self) -> list[Publication]:
        """Oldest first."""
        return _HISTORY.validate_json(await self._redis.get(store.PUBLICATIONS) or "[]")

    async def publish(self, predictor: StoredPredictor, robots: list[str] | None, *, shadow: bool) -> Publication:
        async def plan(write: Write) -> Publication:
            await self.find(predictor.hash)
            history = await self.publications()
            new = Publication(
                number=len(history) + 1,
                hash=predictor.hash,
                policy_fingerprint=predictor.manifest.policy_fingerprint,
                robots=robots and sorted(set(robots)),
                shadow=shadow,
                published_at=datetime.now(UTC),
            )
            if history and history[-1].model_dump(include=_MEANING) == new.model_dump(include=_MEANING):
                return history[-1]  # a repeated request must not need two rollbacks
            _revise(write, history, [new], "publish")
            return new

        return await self._database.commit(plan)

    async def roll_back(self, number: int | None) -> Publication:
        """Undoes one publication: by default, the newest that stands."""

        async def plan(write: Write) -> Publication:
            history = await self.publications()
            if not (standing := [p for p in history if not p.rolled_back and number in (None, p.number)]):
                raise Refusal("not_found", f"there is no publication {f'{number} ' * bool(number)}to roll back")
            _revise(write, history, [undone := _undone(standing[-1])], "roll back")
            return undone

        return await self._database.commit(plan)

    async def remove(self, digest: str) -> None:
        async def plan(write: Write) -> None:
            if digest in in_use(history := await self.publications()):
                raise Refusal("conflict", "robots are assigned this predictor; roll it back or publish another first")
            _revise(
                write, history, [_undone(p) for p in history if p.hash == digest and not p.rolled_back], "roll back"
            )
            write.run("HDEL", store.PREDICTORS, digest)
            write.run("UNLINK", store.BUNDLE + digest, store.SHADOW + digest)
            write.audit("remove", f"predictor {digest}")

        await self._database.commit(plan)


def _undone(publication: Publication) -> Publication:
    return publication.model_copy(update={"rolled_back": True})


def _revise(write: Write, history: list[Publication], changed: list[Publication], action: str) -> None:
    write.run(
        "SET", store.PUBLICATIONS, _HISTORY.dump_json([*{p.number: p for p in history + changed}.values()]).decode()
    )
    write.changed.add(store.PUBLICATIONS_CHANGED)
    for entry in changed:
        write.audit(action, f"predictor {entry.hash}", None, entry.model_dump(include={"number", "robots", "shadow"}))
