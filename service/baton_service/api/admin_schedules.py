"""The admin API's routes for schedules: the fleet's, each group's and each robot's."""

import enum
import json
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Query, Response

from baton_client.errors import Refusal
from baton_client.messages import Message, Name
from baton_client.schedule import Schedule
from baton_fleet import store
from baton_fleet.coordinator import Coordinator
from baton_fleet.layers import Layers, Level, replace_fields
from baton_service.settings import FrontSettings

IfMatch = Annotated[str | None, Header(description="The ETag that you read. If it has changed since, you get 412.")]

_FieldName = enum.StrEnum("_FieldName", list(Schedule.model_fields))  # type: ignore[misc]
Inherit = Annotated[Sequence[_FieldName], Query(description="Fields that this level stops setting.")]


class Group(Message):
    name: Name
    schedule: dict[str, Any]
    """The fields that it sets."""


def require_served(settings: FrontSettings, *schedules: Schedule) -> None:
    names = settings.names
    for schedule in schedules:
        if schedule.policy not in (None, *names):
            raise Refusal.invalid("policy", f"one of {names}", repr(schedule.policy))


def schedule_routes(settings: FrontSettings, coordinator: Coordinator) -> APIRouter:
    routes, registry = APIRouter(tags=["Schedules"]), coordinator.registry

    def add_level(level: Level, path: str, named: Any) -> None:
        Named = Annotated[str, Depends(named)]

        def shown(layers: Layers, response: Response) -> Schedule:
            response.headers["ETag"] = layers.etag
            return layers.schedule

        @routes.get(path, name=f"show_{level}_schedule")
        async def show(name: Named, response: Response) -> Schedule:
            """The schedule that applies at this level, with what it inherits."""
            return shown(await registry.layers(level, name), response)

        @routes.put(path, name=f"replace_{level}_schedule")
        async def replace(name: Named, fields: Schedule, response: Response, if_match: IfMatch = None) -> Schedule:
            """This level then sets only these fields, and inherits the rest. It makes a group that is new.

            A pause stays unless the body has `"paused": false`.
            """
            require_served(settings, fields)
            layers = await registry.change_schedule(level, name, lambda old: replace_fields(old, fields), if_match)
            return shown(layers, response)

        @routes.patch(path, name=f"change_{level}_schedule")
        async def change(
            name: Named, fields: Schedule, response: Response, inherit: Inherit = (), if_match: IfMatch = None
        ) -> Schedule:
            """Fields that are left out stay as they are. `{"paused": true}` pauses, whatever the levels below say."""
            require_served(settings, fields)
            await registry.layers(level, name)  # pausing a misspelt group must not make one

            def merged(old: dict[str, Any]) -> dict[str, Any]:
                return {field: old[field] for field in old.keys() - inherit} | fields.model_dump(exclude_unset=True)

            return shown(await registry.change_schedule(level, name, merged, if_match), response)

    async def robot(id: Name) -> str:
        return id

    async def group(group: Name) -> str:
        return group

    async def fleet() -> str:
        return ""

    add_level("robot", "/robots/{id}/schedule", robot)
    add_level("group", "/groups/{group}/schedule", group)
    add_level("fleet", "/fleet/schedule", fleet)

    @routes.get("/groups")
    async def list_groups() -> dict[str, list[Group]]:
        shared = sorted((await coordinator.records.shared()).items())
        return {"groups": [Group(name=name, schedule=json.loads(own)) for name, own in shared if name != store.FLEET]}

    @routes.delete("/groups/{group}", status_code=204)
    async def remove_group(group: Name) -> None:
        """It must have no robots."""
        await registry.remove_group(group)

    return routes
