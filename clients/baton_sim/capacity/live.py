"""Replayed robots against a running service, each on its own socket, all on one event loop."""

import asyncio
import contextlib
import copy
import random
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Self

from baton_client import Refusal
from baton_client.address import Address
from baton_client.connection import Connection
from baton_client.planner import Ask
from baton_sim.capacity.pacer import GRAIN_S, Pacer
from baton_sim.capacity.replay import Kind, Replay, Trial, roster
from baton_sim.capacity.scenes import Scenes

_CONNECTING_AT_ONCE, _CONNECT_S, _WARM_UP_S = 16, 10.0, 4.0


class _Connected(NamedTuple):
    replay: Replay
    connection: Connection


class LiveFleet:
    """One trial. `keys` are those of robots whose schedules are their kinds'; None is a keyless robot."""

    def __init__(
        self,
        url: str,
        keys: Collection[str | None],
        kinds: Sequence[Kind],
        scenes: Scenes,
        *,
        sends_urgency: bool = True,
    ) -> None:
        self._url, self.keys, self._kinds, self._scenes = url, list(keys), roster(kinds, len(keys)), scenes
        self._sends_urgency, self._rng = sends_urgency, random.Random(len(keys))
        self.robots: list[Replay] = []
        self._pacer, self._started = Pacer[_Connected](), 0.0

    def share(self, number: int, count: int) -> Self:
        """One of `count` parts, for another process to run."""
        part = copy.copy(self)
        part.keys, part._kinds = self.keys[number::count], self._kinds[number::count]
        part._rng = random.Random(len(self.keys) * count + number)
        return part

    async def run(self, executed_steps: int, seconds: float, connected: Callable[[], object] = lambda: None) -> Trial:
        """`executed_steps` is the policy's. No robot starts until `connected` returns."""
        async with contextlib.AsyncExitStack() as opened:
            gate, connections = asyncio.Semaphore(_CONNECTING_AT_ONCE), list[Connection]()
            opened.push_async_callback(lambda: asyncio.gather(*(connection.close() for connection in connections)))

            async def connect(key: str | None, kind: Kind) -> None:
                async with gate:
                    address = Address(self._url, key, rate=kind.decisions_per_s * executed_steps)
                    try:
                        connection = await Connection.open(address, _CONNECT_S, lambda: None)
                    except Refusal as refusal:
                        if refusal.code != "overloaded":
                            raise
                        return
                connections.append(connection)
                window = (_WARM_UP_S, _WARM_UP_S + seconds)
                self.robots.append(Replay(kind, connection.policy, self._scenes.risks, self._rng, window))
                self._pacer.add(_Connected(self.robots[-1], connection))

            try:
                async with asyncio.TaskGroup() as connecting:
                    for key, kind in zip(self.keys, self._kinds, strict=True):
                        connecting.create_task(connect(key, kind))
                await asyncio.to_thread(connected)
                if len(connections) == len(self.keys):
                    await self._tick(_WARM_UP_S + seconds + 1)
            except ExceptionGroup as failed:
                raise failed.exceptions[0] from None
        return Trial.of(len(self.keys), self.robots, seconds, self._pacer.lag_ms)

    def _now(self) -> float:
        return time.monotonic() - self._started

    async def _tick(self, seconds: float) -> None:
        self._started = time.monotonic()
        async with asyncio.TaskGroup() as calls:
            while (now := self._now()) < seconds:
                for robot, connection in self._pacer.due(now):
                    robot.schedule = connection.schedule if connection.robot_id else robot.schedule
                    if ask := robot.tick(robot.next_tick):
                        calls.create_task(self._call(robot, connection, ask))
                await asyncio.sleep(GRAIN_S)

    async def _call(self, robot: Replay, connection: Connection, ask: Ask) -> None:
        sent_at = self._now()
        options = robot.options(ask, sent_at - ask.at + self._pacer.network_s if self._sends_urgency else None)
        try:
            async with asyncio.timeout(robot.pacing.timeout_s):
                reply = await connection.call(self._rng.choice(self._scenes.observations), options)
        except TimeoutError:
            return
        except Refusal as refusal:
            if not refusal.is_passing:
                raise
            robot.answer(ask, refusal, self._now())
        else:
            self._pacer.answered(self._now() - sent_at, reply["server_timing"]["infer_ms"])
            robot.answer(ask, reply["actions"], self._now())
