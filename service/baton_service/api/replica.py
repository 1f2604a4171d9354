"""One replica's running parts, and what it does between calls: allocate, publish its load, and hand robots on."""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Hashable, Iterator
from dataclasses import dataclass, field

import psutil
from redis.exceptions import RedisError

from baton_client.errors import Refusal
from baton_client.schedule import Schedule
from baton_fleet.coordinator import Coordinator
from baton_fleet.floor import REVIEW_S
from baton_fleet.replicas import Load
from baton_fleet.robots import Identity
from baton_service.api.calls import SEAT_MARK, Caller, Calls, Route
from baton_service.api.roster import Roster

logger = logging.getLogger(__name__)

MAX_SOCKETS_PER_ROBOT = 4
_PUBLISH_S = 1.0
_UNEVEN = 0.1  # the share of sockets that a replica may have too many, and that moves in a second


@dataclass(eq=False)
class Line:
    """An open socket, as the rest of the replica sees it."""

    can_move: bool
    opened_at: float = field(default_factory=time.monotonic)
    should_move: bool = False
    ending: Refusal | None = None
    news: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when its robot's orders may have changed."""


class Replica:
    def __init__(self, calls: Calls, coordinator: Coordinator) -> None:
        self.policy, self.calls = calls.batcher.policy.spec, calls
        self.roster = Roster(coordinator, self._tell_all)
        self.broken = asyncio.Event()
        """Once it is set, only a new process can serve again."""
        self._coordinator, self._id, self._draining = coordinator, secrets.token_hex(4), False
        self._lines: dict[Hashable, list[Line]] = {}
        self._peers: set[str] = set()
        self._peer_came_at = -math.inf

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        await self.roster.read_fleet_pause()
        await self.roster.read_publications()
        await self._publish()
        work = (
            self.calls.batcher.run,
            self.roster.run,
            self.roster.detect_lost_robots,
            self._coordinator.ledger.run,
            self._review,
            self._keep_publishing,
        )
        tasks = [asyncio.create_task(part()) for part in work]
        for task in tasks:
            task.add_done_callback(self._ended)
        yield
        for task in tasks:
            task.cancel()
        with contextlib.suppress(RedisError):
            await self._coordinator.ledger.flush()
            await self._coordinator.meter.flush(self.policy.name)

    def admit_caller(
        self, robot: Identity | None, route: Route, decisions_per_s: float | None = None
    ) -> contextlib.AbstractContextManager[Caller]:
        """Raises Refusal if a real-time robot does not fit."""
        schedule = robot.schedule if robot else self.roster.keyless_schedule
        return self.calls.seated(robot, schedule, route, decisions_per_s)

    async def follow_operator(self, caller: Caller, line: Line | None = None) -> None:
        """Keep the schedule of `caller` current until cancelled. Raises Refusal once its key is no longer valid."""

        def update_caller(robot: Identity | None, schedule: Schedule) -> None:
            caller.robot = robot
            caller.seat.schedule = schedule
            if line:
                line.news.set()

        await self.roster.follow_robot(caller.robot, update_caller)

    @contextlib.contextmanager
    def line(self, robot: Hashable, *, can_move: bool) -> Iterator[Line]:
        """One socket too many ends the robot's oldest, which is most likely dead already."""
        lines, line = self._lines.setdefault(robot, []), Line(can_move, should_move=self._draining)
        lines.append(line)
        for old in lines[:-MAX_SOCKETS_PER_ROBOT]:
            old.ending = Refusal("superseded", f"this robot has opened {MAX_SOCKETS_PER_ROBOT} newer sockets")
            old.news.set()
        try:
            yield line
        finally:
            lines.remove(line)
            if not lines:
                del self._lines[robot]

    def drain(self) -> None:
        self._draining = True
        for line in self._all_lines():
            line.should_move = True
        self._tell_all()

    def load(self) -> Load:
        floor, table = self.calls.floor, self.calls.floor.queue.table
        return Load(
            id=self._id,
            policy=self.policy.name,
            draining=self._draining,
            sockets=sum(map(len, self._lines.values())),
            queued=len(floor.queue),
            capacity=floor.capacity,
            demand=floor.demand,
            relief=floor.allocator.relief,
            batch_ms={size: seconds * 1000 for size, seconds in table.to_dict().items()},
            jitter=table.jitter,
            memory_bytes=psutil.Process().memory_info().rss,
        )

    def _ended(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled():
            logger.critical("This replica can no longer serve.", exc_info=task.exception())
            self.broken.set()

    def _all_lines(self) -> list[Line]:
        return [line for lines in self._lines.values() for line in lines]

    def _tell_all(self) -> None:
        for line in self._all_lines():
            line.news.set()

    async def _review(self) -> None:
        """Needs no Redis, so overload is relieved while that is away too."""
        while True:
            await asyncio.sleep(REVIEW_S)
            for seat in self.calls.floor.review(time.monotonic()):
                for line in self._lines.get(seat.robot, ()):
                    line.news.set()

    async def _keep_publishing(self) -> None:
        while True:
            await asyncio.sleep(_PUBLISH_S)
            with contextlib.suppress(RedisError):
                await self._publish()
                self._spread(await self._coordinator.replicas.loads())

    async def _publish(self) -> None:
        floor = self.calls.floor
        seats = {str(name).partition(SEAT_MARK)[0]: seat for name, seat in floor.seats.items() if name in self._lines}
        fractions = {robot: floor.local_fraction_of(seat) for robot, seat in seats.items() if robot}
        await self._coordinator.replicas.publish(self.load(), self.policy, fractions)
        await self._coordinator.meter.flush(self.policy.name)

    def _spread(self, loads: list[Load]) -> None:
        """Only sockets older than the newest peer are asked to move, so each moves at most once for each scaling."""
        peers = {load.id: load.sockets for load in loads if load.policy == self.policy.name and not load.draining}
        if peers.keys() - self._peers:
            self._peer_came_at = time.monotonic()
        self._peers, even = set(peers), sum(peers.values()) / max(1, len(peers))
        staying = [line for line in self._all_lines() if not line.should_move]
        if len(peers) > 1 and (surplus := len(staying) - math.ceil(even * (1 + _UNEVEN))) > 0:
            movable = [line for line in staying if line.can_move and line.opened_at < self._peer_came_at]
            for line in movable[: min(surplus, math.ceil(_UNEVEN * len(staying)))]:
                line.should_move = True
                line.news.set()
