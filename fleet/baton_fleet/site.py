"""All that an operator has set, as one document to export and apply. It holds no key."""

import json
from typing import Any, Literal

from pydantic import Field

from baton_client.errors import Refusal
from baton_client.messages import Message, Name
from baton_client.schedule import Schedule
from baton_fleet import store
from baton_fleet.database import Database, Write
from baton_fleet.layers import make_etag, replace_fields, require_match, to_layer
from baton_fleet.records import Record, Records
from baton_fleet.registry import give_key, new_record, put_label, put_robot, put_shared, remove_robot, settings_of
from baton_fleet.robots import Label

MAX_ROBOTS = 20_000


class RobotSettings(Message):
    label: Label | None = None
    group: Name | None = None
    schedule: Schedule | None = None


class Site(Message):
    """A schedule holds only the fields that its level sets. An entry replaces what its robot or group had."""

    format: Literal[1] = 1
    fleet: Schedule | None = None
    groups: dict[Name, Schedule | None] | None = Field(default=None, max_length=1000)
    robots: dict[Name, RobotSettings | None] | None = Field(default=None, max_length=MAX_ROBOTS)
    remove: list[Name] = Field(default=[], max_length=MAX_ROBOTS)
    """Robots to remove."""

    def schedules(self) -> list[Schedule]:
        own = [robot.schedule for robot in (self.robots or {}).values() if robot]
        return [schedule for schedule in (self.fleet, *(self.groups or {}).values(), *own) if schedule]


class Applied(Message):
    keys: dict[str, str] = Field(default_factory=dict)
    """Of the robots that were added, shown this once. In a dry run they are empty."""
    changed: list[str] = Field(default_factory=list)
    removed: list[str] = Field(default_factory=list)


class Sites:
    def __init__(self, database: Database, records: Records) -> None:
        self._database, self._records = database, records

    async def export(self) -> tuple[dict[str, Any], str]:
        """The document, and its ETag."""
        document = _document(await self._records.shared(), await self._records.read(await self._records.ids()))
        return document, make_etag(document)

    async def apply(
        self, site: Site, *, prune: bool = False, dry_run: bool = False, if_match: str | None = None
    ) -> Applied:
        """All of it or none. With `prune`, robots and groups that it does not list are removed."""
        groups, robots = site.groups or {}, site.robots or {}
        if both := sorted(robots.keys() & set(site.remove)):
            raise Refusal.invalid("remove", "no robot that is also under robots", str(both[:5]))

        async def plan(write: Write) -> Applied:
            shared, applied = await self._records.shared(), Applied()
            ids = await self._records.ids() if prune or if_match else [*robots, *site.remove]
            records = {record["id"]: record for record in await self._records.read(ids)}
            if if_match:
                require_match(make_etag(_document(shared, list(records.values()))), if_match)
            fleet = _layer(site.fleet, shared.get(store.FLEET))
            if (prune or "fleet" in site.model_fields_set) and put_shared(write, store.FLEET, shared, fleet):
                applied.changed.append("fleet")
            for name in sorted(shared.keys() - groups.keys() - {store.FLEET}) if prune else ():
                put_shared(write, name, shared, None)
                applied.removed.append(f"group {name}")
            for name, schedule in groups.items():
                if put_shared(write, name, shared, _layer(schedule, shared.get(name))):
                    applied.changed.append(f"group {name}")
            for robot_id in sorted(records.keys() - robots.keys() if prune else records.keys() & set(site.remove)):
                remove_robot(write, records[robot_id])
                applied.removed.append(f"robot {robot_id}")
            for robot_id, given in robots.items():
                record, settings = records.get(robot_id) or new_record(write, robot_id), given or RobotSettings()
                changes = put_robot(
                    write, record, settings.group, _layer(settings.schedule, record.get("schedule")), shared
                )
                changes |= put_label(write, record, settings.label)
                if robot_id not in records:
                    applied.keys[robot_id] = "" if dry_run else give_key(write, record)
                elif changes:
                    applied.changed.append(f"robot {robot_id}")
            return applied

        return await (plan(Write()) if dry_run else self._database.commit(plan))


def _layer(schedule: Schedule | None, old: str | None) -> str:
    return to_layer(replace_fields(json.loads(old or "{}"), schedule))


def _document(shared: dict[str, str], records: list[Record]) -> dict[str, Any]:
    layers = {name: json.loads(layer) for name, layer in sorted(shared.items())}
    robots = {record["id"]: settings_of(record) for record in records}
    return {"format": 1, "fleet": layers.pop(store.FLEET, {}), "groups": layers, "robots": robots}
