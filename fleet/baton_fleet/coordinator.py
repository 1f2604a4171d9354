"""The fleet's state in Redis, by subject."""

from typing import Self

from baton_fleet.budgets import Budgets
from baton_fleet.database import Database
from baton_fleet.ledger import Ledger
from baton_fleet.meter import Meter
from baton_fleet.predictors import Predictors
from baton_fleet.records import Records
from baton_fleet.registry import Registry
from baton_fleet.replicas import Replicas
from baton_fleet.robots import RobotStatus, missing
from baton_fleet.site import Sites


class Coordinator:
    """Belongs to one event loop. Methods raise Refusal for the caller's faults, and RedisError for Redis's."""

    def __init__(self, database: Database) -> None:
        self.database, redis = database, database.redis
        self.records, self.replicas = Records(redis), Replicas(redis)
        self.registry, self.sites = Registry(database, self.records), Sites(database, self.records)
        self.budgets, self.ledger, self.predictors = Budgets(redis), Ledger(redis), Predictors(database)
        self.meter = Meter(redis)

    @classmethod
    async def connect(cls, url: str, password: str | None = None) -> Self:
        return cls(await Database.connect(url, password))

    async def close(self) -> None:
        await self.database.redis.aclose()

    async def robot(self, robot_id: str) -> RobotStatus:
        for status in await self.records.statuses([robot_id], await self.replicas.present(), risks=True):
            return status
        raise missing("robot", robot_id)
