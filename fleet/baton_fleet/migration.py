"""Brings the state of an earlier release up to this one's format."""

import json
from typing import Any

from redis.exceptions import RedisError

from baton_client.schedule import Schedule
from baton_fleet import store


async def migrate(redis: Any) -> None:
    """In one transaction, so replicas may start together. Raises RedisError for the state of a later release."""

    async def from_format_1(pipeline: Any) -> None:
        if (found := await pipeline.get(store.FORMAT_KEY)) not in (None, "1", store.FORMAT):
            raise RedisError(f"expected Baton's state in format {store.FORMAT} or before, got {found!r}; upgrade Baton")
        if found == store.FORMAT:
            return
        # Every release stores its format at startup. Robots without one were added after Redis was emptied.
        robot_ids = await redis.zrange(store.ROBOTS, 0, -1) if found == "1" else []
        keys, reading = [store.ROBOT + robot_id for robot_id in robot_ids], redis.pipeline()
        for key in keys:
            reading.hget(key, "schedule")
        schedules = await reading.execute()
        pipeline.multi()
        for key, schedule in zip(keys, schedules, strict=True):  # a field at its default now follows the fleet's
            own = Schedule.model_validate_json(schedule).model_dump(exclude_defaults=True)
            pipeline.hset(key, "schedule", json.dumps(own, sort_keys=True))
        pipeline.set(store.FORMAT_KEY, store.FORMAT)

    await redis.transaction(from_format_1, store.FORMAT_KEY, store.ROBOTS, store.CHANGES)
