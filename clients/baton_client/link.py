"""Keeps a robot connected: again after a loss, and anew when the service asks or the socket is old."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
import math
import random
import time
from collections import deque
from collections.abc import Coroutine, Mapping
from typing import Any

from baton_client.address import Address
from baton_client.connection import Connection
from baton_client.errors import Refusal
from baton_client.messages import PolicySpec, Report

logger = logging.getLogger(__name__)

_FIRST_CONNECT_S, _RECONNECT_S = 10.0, 3.0
_SHORTEST_PAUSE_S, _LONGEST_PAUSE_S, _LONGEST_ASKED_S = 0.1, 2.0, 5.0
_MAX_AGE_S = 1800.0  # within the hour that proxies and a draining replica allow a socket
_MEANING = {
    *("cameras", "joint_names", "state_names", "action_type"),
    *("executed_steps", "horizon", "frame_offsets", "state_offsets"),
}
_JITTER = random.SystemRandom()  # a fleet's programs may all seed the global one alike


def reconnection_pause(failures: int, last: Refusal | None) -> float:
    """Seconds before the next try: random, so that a fleet does not come at once, and growing.

    It grows further if a full replica asks, as each try costs that half a call. The first are quick even so, since
    another replica may have room.
    """
    asked_s = min((last.retry_after_ms or 0) / 1000, _LONGEST_ASKED_S) if last else 0
    return _JITTER.uniform(0, min(_SHORTEST_PAUSE_S * 2.0 ** min(failures, 10), max(_LONGEST_PAUSE_S, asked_s)))


class Link:
    """Belongs to one event loop, but any thread may read `connection`, `policy` and `trouble`."""

    connection: Connection
    policy: PolicySpec

    def __init__(self, address: Address) -> None:
        self.address = address
        self.has_successor = False
        """Whether it was sent away, and met new weights of the same policy. A new link can take those up."""
        self.is_in_use = True
        """While it is, it keeps an old replica, which cannot stop until it leaves."""
        self._failure: Refusal | None = None
        self._changed = asyncio.Event()
        self._round_trips = deque([0.0], maxlen=15)
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        self.connection = await Connection.open(self.address, _FIRST_CONNECT_S, self.notify)
        self.policy = self.connection.policy
        self.spawn(self._keep())

    async def close(self) -> None:
        self._failure = Refusal("conflict", "this Robot has been closed")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.connection.close()

    @property
    def trouble(self) -> Refusal | None:
        """Why there is no connection, if there is none."""
        ended = self.connection.ended
        return ended and (self._failure or ended)

    @property
    def network_s(self) -> float:
        """What a usual call spends outside the service."""
        return sorted(self._round_trips)[len(self._round_trips) // 2]

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs it until the link closes."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def changed(self) -> None:
        """Returns after the next order from the service, or change of connection."""
        await self._changed.wait()

    async def call(
        self, observation: Mapping[str, Any], options: Mapping[str, Any], timeout_s: float
    ) -> dict[str, Any]:
        """Waits for a connection, if need be. Returns the reply, or raises Refusal."""
        try:
            return await asyncio.wait_for(self._call(observation, options), timeout_s)
        except asyncio.TimeoutError:
            trouble = self.trouble or Refusal("late", f"no reply within {timeout_s:.2g} s")
            raise trouble.with_traceback(None) from None

    async def report(self, report: Report) -> None:
        """Waits for a connection, if need be."""
        await (await self._connected()).send({"report": report.model_dump(exclude_defaults=True)})

    async def _call(self, observation: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
        connection = await self._connected()
        sent_at, reply = time.monotonic(), await connection.call(observation, options)
        in_service_s = reply.get("server_timing", {}).get("infer_ms", math.inf) / 1000
        self._round_trips.append(max(0, time.monotonic() - sent_at - in_service_s))
        return reply

    async def _connected(self) -> Connection:
        while trouble := self.trouble:
            if not trouble.is_passing:
                raise trouble.with_traceback(None)
            await self.changed()
        return self.connection

    def notify(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    async def _keep(self) -> None:
        while True:
            old, leave_at = self.connection, time.monotonic() + _MAX_AGE_S * _JITTER.uniform(0.5, 1)
            while not (old.ended or old.asked_to_move) and time.monotonic() < leave_at:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self.changed(), leave_at - time.monotonic())
            if old.ended:
                logger.warning("Lost the service: %s", old.ended.detail)
            # Calls go on over the old socket, if it lives, until the new one has been greeted.
            self.connection, self._failure = await self._reconnect(), None
            self.notify()
            self.spawn(old.close(after_replies=True))

    async def _reconnect(self) -> Connection:
        failures = itertools.count()
        while True:
            await asyncio.sleep(reconnection_pause(next(failures), self._failure))
            try:
                connection = await Connection.open(self.address, _RECONNECT_S, self.notify)
                fits = connection.policy.model_dump(include=_MEANING) == self.policy.model_dump(include=_MEANING)
                if fits and connection.policy.fingerprint == self.policy.fingerprint:
                    self.has_successor = False
                    return connection
                await connection.close()
                self.has_successor = fits
                if not fits:
                    raise Refusal("conflict", "the service now runs another policy; make a new Robot to accept it")
                self._failure = Refusal("conflict", "the policy has new weights, which the next episode will use")
                if not self.is_in_use:
                    await self.connection.close(after_replies=True)
                    await asyncio.Future()  # its owner opens a new link
                self.notify()
            except Refusal as refusal:
                self._failure = refusal
                self.notify()
