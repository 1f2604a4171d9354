"""What replicas publish of themselves: their policy, their capacity and the demand on it."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from baton_client.messages import Message, Name, PolicySpec
from baton_fleet import store
from baton_fleet.robots import Presence

_ALIVE_MS = 3000


class Load(Message):
    id: str
    policy: Name
    draining: bool
    sockets: int
    queued: int
    capacity: float
    """Calls a second, at the batch size that its robots' deadlines allow."""
    demand: float
    """Calls a second, at the operator's local fractions."""
    relief: float
    """Of those, how many elastic budgets have moved to the robots."""
    batch_ms: dict[int, float]
    """The engine's current time for each batch size."""
    jitter: float
    """The usual relative error of those."""
    memory_bytes: int = 0
    """Resident, on the host."""


class Replicas:
    def __init__(self, redis: Any) -> None:
        self._redis = redis

    async def publish(self, load: Load, policy: PolicySpec, local_fractions: Mapping[str, float]) -> None:
        """It lapses unless it is repeated. `local_fractions` has each connected robot's."""
        key, robots = store.REPLICA + load.id, json.dumps([load.policy, load.id, local_fractions])
        pipeline = self._redis.pipeline().hset(key, mapping={"load": load.model_dump_json(), "robots": robots})
        pipeline.pexpire(key, _ALIVE_MS).sadd(store.REPLICAS, load.id)
        await pipeline.hset(store.POLICIES, policy.name, policy.model_dump_json()).execute()

    async def loads(self) -> list[Load]:
        found = await self._redis.eval(store.READ_REPLICAS, 0, "load")
        return sorted((Load.model_validate_json(text, extra="ignore") for text in found), key=lambda load: load.id)

    async def present(self) -> dict[str, Presence]:
        return {
            robot: Presence(policy=policy, replica=replica, local_fraction=fraction)
            for policy, replica, fractions in map(json.loads, await self._redis.eval(store.READ_REPLICAS, 0, "robots"))
            for robot, fraction in fractions.items()
        }

    async def policies(self, names: Collection[str]) -> list[PolicySpec]:
        """The latest that a replica has served under each of these names."""
        texts = await self._redis.hmget(store.POLICIES, list(names))
        return [PolicySpec.model_validate_json(text, extra="ignore") for text in texts if text]
