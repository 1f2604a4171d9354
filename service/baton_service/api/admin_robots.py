"""The admin API's routes for robots and their keys."""

from typing import Annotated

from fastapi import APIRouter, Query

from baton_client.messages import Message, Name
from baton_client.schedule import Schedule
from baton_fleet.coordinator import Coordinator
from baton_fleet.robots import Label, PastDecision, RobotStatus
from baton_service.api.admin_schedules import require_served
from baton_service.settings import FrontSettings


class Description(Message):
    """A field that is left out stays as it is, and null clears it."""

    label: Label | None = None
    group: Name | None = None


class NewRobot(Message):
    id: Name
    label: Label | None = None
    group: Name | None = None
    schedule: Schedule = Schedule()
    """Fields that are left out follow its group's, or the fleet's."""


class RobotKey(Message):
    id: Name
    key: str
    """Shown this once."""


class RobotPage(Message):
    robots: list[RobotStatus]
    next: Name | None
    """The `after` of the next page."""


def robot_routes(settings: FrontSettings, coordinator: Coordinator) -> APIRouter:
    routes, registry = APIRouter(prefix="/robots", tags=["Robots"]), coordinator.registry

    @routes.post("", status_code=201)
    async def add_robot(robot: NewRobot) -> RobotKey:
        require_served(settings, robot.schedule)
        return RobotKey(id=robot.id, key=await registry.add(robot.id, robot.schedule, robot.group, robot.label))

    @routes.get("")
    async def list_robots(
        group: Name | None = None,
        after: Name | None = None,
        limit: Annotated[int | None, Query(ge=1, le=10_000, description="Without one, all.")] = None,
        risks: Annotated[bool, Query(description="False leaves `recent_risks` empty, and is far quicker.")] = True,
    ) -> RobotPage:
        """In the order of their ids."""
        ids = await coordinator.records.ids(group, after, limit)
        robots = await coordinator.records.statuses(ids, await coordinator.replicas.present(), risks=risks)
        return RobotPage(robots=robots, next=ids[-1] if len(ids) == limit else None)

    @routes.get("/{id}")
    async def show_robot(id: Name) -> RobotStatus:
        return await coordinator.robot(id)

    @routes.get("/{id}/decisions")
    async def list_decisions(id: Name) -> dict[str, list[PastDecision]]:
        """Its last 256, oldest first. Local ones arrive with its next call."""
        return {"decisions": await coordinator.records.decisions(id)}

    @routes.patch("/{id}")
    async def describe_robot(id: Name, description: Description) -> RobotStatus:
        await registry.describe(id, **description.model_dump(exclude_unset=True))
        return await coordinator.robot(id)

    @routes.delete("/{id}", status_code=204)
    async def remove_robot(id: Name) -> None:
        """Revokes its key, closes its sockets and forgets its history."""
        await registry.remove(id)

    @routes.post("/{id}/key", status_code=201)
    async def rotate_key(id: Name) -> RobotKey:
        """The old key ends at once, and its sockets close."""
        return RobotKey(id=id, key=await registry.replace_key(id))

    @routes.delete("/{id}/key", status_code=204)
    async def revoke_key(id: Name) -> None:
        """Its sockets close. Its schedule and history stay."""
        await registry.replace_key(id, revoke=True)

    return routes
