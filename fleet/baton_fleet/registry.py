"""The operator's changes to robots, keys, groups and schedules."""

import json
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from baton_client.errors import Refusal
from baton_client.schedule import Schedule
from baton_fleet import store
from baton_fleet.database import Database, Write
from baton_fleet.layers import Layers, Level, require_match, to_layer
from baton_fleet.records import Record, Records, layers_of
from baton_fleet.robots import hash_key, missing


class Registry:
    def __init__(self, database: Database, records: Records) -> None:
        self._database, self._records = database, records

    async def add(
        self, robot_id: str, schedule: Schedule, group: str | None = None, label: str | None = None, *, key: str = ""
    ) -> str:
        """Returns its key. Only the hash is kept."""

        async def plan(write: Write) -> str:
            if await self._records.read([robot_id]):
                raise Refusal("conflict", f"id: a robot named {robot_id!r} already exists")
            record = new_record(write, robot_id)
            put_robot(write, record, group, to_layer(schedule), await self._records.shared())
            put_label(write, record, label)
            return give_key(write, record, key)

        return await self._database.commit(plan)

    async def remove(self, robot_id: str) -> None:
        async def plan(write: Write) -> None:
            remove_robot(write, await self._records.one(robot_id))

        await self._database.commit(plan)

    async def replace_key(self, robot_id: str, *, revoke: bool = False) -> str:
        """Ends the old key. Returns the new one, which is empty if `revoke`."""

        async def plan(write: Write) -> str:
            record = await self._records.one(robot_id)
            write.audit("revoke key" if revoke else "rotate key", f"robot {robot_id}")
            write.run("DEL", store.KEY + record["key_hash"])
            write.run("HSET", store.ROBOT + robot_id, "key_hash", "")
            write.changed.add(robot_id)
            return "" if revoke else give_key(write, record)

        return await self._database.commit(plan)

    async def describe(self, robot_id: str, **fields: str | None) -> None:
        """Sets its `group` or its `label`, or both."""

        async def plan(write: Write) -> None:
            record = await self._records.one(robot_id)
            wanted = {**record, **fields}
            put_robot(write, record, wanted.get("group"), record["schedule"], await self._records.shared())
            put_label(write, record, wanted.get("label"))

        await self._database.commit(plan)

    async def remove_group(self, name: str) -> None:
        async def plan(write: Write) -> None:
            if members := await self._records.ids(name, limit=5):
                raise Refusal("conflict", f"the group {name!r} still has robots, such as {members}")
            put_shared(write, name, await self._records.shared(), None)

        await self._database.commit(plan)

    async def layers(self, level: Level, name: str = "") -> Layers:
        """Those that apply at this level."""
        shared = await self._records.shared()
        if level == "robot":
            return layers_of(await self._records.one(name), shared)
        if level == "group" and name not in shared:
            raise missing("group", name)
        return Layers(shared.get(store.FLEET, "{}"), shared.get(name, "{}"))

    async def change_schedule(
        self, level: Level, name: str, change: Callable[[dict[str, Any]], dict[str, Any]], if_match: str | None = None
    ) -> Layers:
        """`change` takes and gives the fields that this level sets. A group is made by giving it a schedule."""

        async def plan(write: Write) -> Layers:
            shared = await self._records.shared()
            record = await self._records.one(name) if level == "robot" else {"group": name, "schedule": "{}"}
            old = layers_of(record, shared)
            require_match(old.etag, if_match)
            layer = to_layer(change(json.loads(getattr(old, level))))
            if level == "robot":
                put_robot(write, record, record.get("group"), layer, shared)
            else:
                put_shared(write, name or store.FLEET, shared, layer)
            return old._replace(**{str(level): layer})

        return await self._database.commit(plan)


def new_record(write: Write, robot_id: str) -> Record:
    write.run("HSET", store.ROBOT + robot_id, "created_at", datetime.now(UTC).isoformat())
    write.run("ZADD", store.ROBOTS, 0, robot_id)
    return {"id": robot_id}


def give_key(write: Write, record: Record, key: str = "") -> str:
    key = key or "btn_" + secrets.token_urlsafe(32)
    write.run("HSET", store.ROBOT + record["id"], "key_hash", hash_key(key))
    write.run("SET", store.KEY + hash_key(key), record["id"])
    return key


def put_robot(write: Write, record: Record, group: str | None, layer: str, shared: dict[str, str]) -> bool:
    """Returns whether that changes it."""
    robot_id, key, old_group = record["id"], store.ROBOT + record["id"], record.get("group")
    if group and group not in shared:
        raise missing("group", group)
    if (old_group, record.get("schedule")) == (group, layer):
        return False
    layers = layers_of({"group": group or "", "schedule": layer}, shared)
    layers.check_local_fraction("robot", robot_id, record.get("schedule"))
    write.run("HSET", key, "schedule", layer)
    if old_group:
        write.run("ZREM", store.GROUP + old_group, robot_id)
        write.run("HDEL", key, "group")
    if group:
        write.run("ZADD", store.GROUP + group, 0, robot_id)
        write.run("HSET", key, "group", group)
    after = settings_of({**record, "schedule": layer, "group": group or ""})
    if "schedule" in record:
        write.changed.add(robot_id)
        write.audit("change", f"robot {robot_id}", settings_of(record), after)
    else:
        write.audit("add", f"robot {robot_id}", None, after)
    return True


def put_label(write: Write, record: Record, label: str | None) -> bool:
    """Returns whether that changes it."""
    if (label := label or None) == record.get("label"):
        return False
    key = store.ROBOT + record["id"]
    write.run(*(("HSET", key, "label", label) if label else ("HDEL", key, "label")))
    write.audit("label", f"robot {record['id']}", record.get("label"), label)
    return True


def remove_robot(write: Write, record: Record) -> None:
    robot_id = record["id"]
    write.run("DEL", *(kind + robot_id for kind in (store.ROBOT, store.RISKS, store.DECISIONS)))
    write.run("DEL", store.KEY + record["key_hash"])
    for index in (store.ROBOTS, store.GROUP + record.get("group", "")):
        write.run("ZREM", index, robot_id)
    write.changed.add(robot_id)
    write.audit("remove", f"robot {robot_id}", settings_of(record))


def put_shared(write: Write, name: str, shared: dict[str, str], layer: str | None) -> bool:
    """Sets the fleet's schedule or a group's, in `shared` too, or removes a group. Returns whether that changes it."""
    old, target = (
        shared.get(name, "{}" if name == store.FLEET else None),
        "fleet" if name == store.FLEET else f"group {name}",
    )
    if layer == old:
        return False
    if layer is None:
        write.run("HDEL", store.SCHEDULES, name)
        del shared[name]
    else:
        layers = Layers("{}" if name == store.FLEET else shared.get(store.FLEET, "{}"), layer)
        layers.check_local_fraction("group", target, old)
        write.run("HSET", store.SCHEDULES, name, layer)
        shared[name] = layer
    write.changed.add(store.EVERYTHING)
    action = "add" if old is None else "remove" if layer is None else "change"
    write.audit(action, target, old and json.loads(old), layer and json.loads(layer))
    return True


def settings_of(record: Record) -> dict[str, Any]:
    """What an operator has set, with nothing that is empty."""
    settings = {"label": record.get("label"), "group": record.get("group"), "schedule": json.loads(record["schedule"])}
    return {field: value for field, value in settings.items() if value}
