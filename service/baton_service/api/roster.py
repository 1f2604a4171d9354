"""The robots that this replica has met, and the published predictors, kept current by one listener on Redis."""

import asyncio
import contextlib
import functools
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable

from redis.exceptions import RedisError

from baton_client.schedule import Schedule
from baton_fleet import store
from baton_fleet.coordinator import Coordinator
from baton_fleet.publications import Publication
from baton_fleet.robots import Identity, hash_key

_RETRY_S = 0.2
_EXISTENCE_CHECK_INTERVAL_S = 0.5
_KEYLESS_ID = ""


class Roster:
    def __init__(self, coordinator: Coordinator, published: Callable[[], None]) -> None:
        """`published` is called when `publications` may have changed."""
        self._coordinator, self._published = coordinator, published
        self._followers: dict[str, set[asyncio.Event]] = defaultdict(set)
        self._known: dict[str, Identity] = {}  # by key hash
        self.publications: list[Publication] = []
        self.keyless_schedule = Schedule()
        """The default schedule, with the fleet's pause."""

    async def run(self) -> None:
        async for changed in self._coordinator.database.changes():
            self._invalidate(changed)
            if store.EVERYTHING in changed:
                await self.read_fleet_pause()
            if changed & {store.EVERYTHING, store.PUBLICATIONS_CHANGED}:
                await self.read_publications()

    async def detect_lost_robots(self) -> None:
        """A flush or an eviction announces no change, and leaves robots that an operator could no longer pause."""
        while True:
            await asyncio.sleep(_EXISTENCE_CHECK_INTERVAL_S)
            with contextlib.suppress(RedisError):
                if not await self._coordinator.records.all_exist(self._known.values()):
                    self._invalidate({store.EVERYTHING})

    async def read_fleet_pause(self) -> None:
        is_paused = await _when_redis_is_back(self._coordinator.records.is_fleet_paused)
        if is_paused is not None:  # losing the fleet's schedule must not lift its pause
            self.keyless_schedule = Schedule(paused=is_paused)
            self._notify_followers([_KEYLESS_ID])

    async def read_publications(self) -> None:
        self.publications = await _when_redis_is_back(self._coordinator.predictors.publications)
        self._published()

    async def authenticate(self, key: str) -> Identity:
        """Remembers the answer until the robot changes, which spares each REST call a round trip."""
        return await self._identity(hash_key(key))

    async def _identity(self, key_hash: str) -> Identity:
        known = self._known  # a change replaces the map, so an answer that it overtook goes into the discarded one
        if key_hash not in known:
            known[key_hash] = await self._coordinator.records.identity(key_hash)
        return known[key_hash]

    async def follow_robot(
        self, robot: Identity | None, on_change: Callable[[Identity | None, Schedule], None]
    ) -> None:
        """Call `on_change` at once, and whenever `robot` may have changed. None is a keyless robot.

        Runs until it is cancelled, or raises Refusal once the robot's key is no longer valid.
        """
        robot_id, stale = robot.id if robot else _KEYLESS_ID, asyncio.Event()
        self._followers[robot_id].add(stale)
        try:
            while True:
                if robot:
                    robot = await _when_redis_is_back(functools.partial(self._identity, robot.key_hash))
                on_change(robot, robot.schedule if robot else self.keyless_schedule)
                await stale.wait()
                stale.clear()
        finally:
            self._followers[robot_id].remove(stale)
            if not self._followers[robot_id]:
                del self._followers[robot_id]

    def _invalidate(self, changed: set[str]) -> None:
        everything = store.EVERYTHING in changed
        self._known = {} if everything else {k: robot for k, robot in self._known.items() if robot.id not in changed}
        self._notify_followers(self._followers if everything else changed)

    def _notify_followers(self, robot_ids: Iterable[str]) -> None:
        for robot_id in robot_ids:
            for stale in self._followers.get(robot_id, ()):
                stale.set()


async def _when_redis_is_back[Result](read: Callable[[], Awaitable[Result]]) -> Result:
    while True:
        try:
            return await read()
        except RedisError:
            await asyncio.sleep(_RETRY_S)
