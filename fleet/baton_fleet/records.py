"""Reads robots from Redis: by key, or by the page."""

import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from baton_fleet import store
from baton_fleet.layers import Layers
from baton_fleet.robots import Identity, PastDecision, Presence, RobotStatus, missing, unknown_key

REFUSED = "refused:"
_SOURCES = {"r": "remote", "l": "local", "x": "refused"}
_ROBOTS_PER_READ = 250  # Redis has one thread, and every budget's debit waits behind a read

Record = dict[str, str]


def layers_of(record: Record, shared: Mapping[str, str]) -> Layers:
    return Layers(shared.get(store.FLEET, "{}"), shared.get(record.get("group", ""), "{}"), record["schedule"])


class Records:
    def __init__(self, redis: Any) -> None:
        self._redis, self._authenticate = redis, redis.register_script(store.AUTHENTICATE)

    async def identity(self, key_hash: str) -> Identity:
        if (found := await self._authenticate(args=[key_hash])) is None:
            raise unknown_key()
        return Identity(id=found[0], key_hash=key_hash, schedule=Layers(*found[1:]).schedule)

    async def all_exist(self, robots: Collection[Identity]) -> bool:
        """Return whether Redis still holds the record and the key of each of `robots`."""
        keys = [key for robot in robots for key in (store.ROBOT + robot.id, store.KEY + robot.key_hash)]
        return not keys or await self._redis.exists(*keys) == len(keys)

    async def is_fleet_paused(self) -> bool | None:
        """Return None if Redis holds no fleet schedule."""
        layer = await self._redis.hget(store.SCHEDULES, store.FLEET)
        return None if layer is None else Layers(layer).schedule.paused

    async def ids(self, group: str | None = None, after: str | None = None, limit: int | None = None) -> list[str]:
        if group and not await self._redis.hexists(store.SCHEDULES, group):
            raise missing("group", group)
        key, start = store.GROUP + group if group else store.ROBOTS, f"({after}" if after else "-"
        return list(await self._redis.zrangebylex(key, start, "+", 0, limit or -1))

    async def count(self) -> int:
        return int(await self._redis.zcard(store.ROBOTS))

    async def shared(self) -> dict[str, str]:
        """The schedules of the fleet and the groups."""
        return dict(await self._redis.hgetall(store.SCHEDULES))

    async def read(self, ids: Sequence[str], *, risks: bool = False) -> list[Record]:
        """Leaves out those that do not exist."""
        records = []
        for some in itertools.batched(ids, _ROBOTS_PER_READ):
            records += json.loads(await self._redis.eval(store.READ_ROBOTS, 0, int(risks), *some))
        return records

    async def one(self, robot_id: str) -> Record:
        for record in await self.read([robot_id]):
            return record
        raise missing("robot", robot_id)

    async def decisions(self, robot_id: str) -> list[PastDecision]:
        """Oldest first."""
        await self.one(robot_id)
        held = await self._redis.lrange(store.DECISIONS + robot_id, 0, -1)
        return [PastDecision.model_validate({"source": _SOURCES[each[0]], "risk": each[1:] or None}) for each in held]

    async def statuses(self, ids: Sequence[str], present: Mapping[str, Presence], *, risks: bool) -> list[RobotStatus]:
        records, shared = await self.read(ids, risks=risks), await self.shared()
        seconds, microseconds = await self._redis.time()
        return [_status(record, shared, present.get(record["id"]), seconds + microseconds / 1e6) for record in records]


def _status(record: Record, shared: Mapping[str, str], presence: Presence | None, now: float) -> RobotStatus:
    layers, budget_left = layers_of(record, shared), None
    if per_minute := layers.schedule.calls_per_minute:
        earned = max(0, now - float(record.get("tokens_at", now))) * per_minute / 60
        budget_left = min(layers.schedule.burst, float(record.get("tokens", "inf")) + earned)
    derived = {
        "has_key": bool(record["key_hash"]),
        "schedule": layers.schedule,
        "schedule_from": layers.sources,
        "connected": presence,
        "budget_left": budget_left,
        "refusals": {field.removeprefix(REFUSED): n for field, n in record.items() if field.startswith(REFUSED)},
        "recent_risks": json.loads(f"[{record.get('risks', '')}]"),
        "state_warning": record.get("state_warning") or None,
        "predictors": json.loads(record.get("predictors", "{}")),
    }
    return RobotStatus.model_validate(record | derived, extra="ignore")
