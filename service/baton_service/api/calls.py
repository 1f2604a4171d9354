"""The way of one call, whatever carried it: validate, debit, queue, reply."""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal
from weakref import WeakKeyDictionary

from baton_client.errors import Refusal
from baton_client.messages import Report
from baton_client.schedule import Schedule
from baton_fleet.bucket import Bucket
from baton_fleet.coordinator import Coordinator
from baton_fleet.floor import Floor, Seat
from baton_fleet.robots import Identity, hash_key
from baton_service.api.observations import Observation, Reader
from baton_service.api.witness import Timing, Witness
from baton_service.engine.batcher import Answer, Batcher
from baton_service.mapping import KeyMapping
from baton_service.validation import validated

Route = Literal["native", "plain", "rest"]

MAX_IN_FLIGHT = 4
SEAT_MARK = "#"  # which no id holds
_REFUSALS_PER_S, _REFUSAL_BURST = 50, 100
_WORTH_WAITING = {"over_budget", "overloaded"}
_REST_PATIENCE_MS = 30_000  # as nothing tells a handler that its caller has gone
_LONGEST_NAP_S = 1.0  # so that a waiting call soon meets a new schedule


@dataclass
class Caller:
    """One socket, or one REST call. A keyless one has a seat to itself, as has each under the bridge's key."""

    robot: Identity | None
    seat: Seat
    route: Route


@dataclass
class _Traffic:
    """One robot's, over all its sockets and REST calls."""

    in_flight: int = 0
    decoding: asyncio.Lock = field(default_factory=asyncio.Lock)
    waiting: asyncio.Lock = field(default_factory=asyncio.Lock)
    refusals: Bucket = field(default_factory=lambda: Bucket(_REFUSAL_BURST, 0))


class Calls:
    def __init__(self, batcher: Batcher, coordinator: Coordinator, mapping: KeyMapping, shared_key: str | None) -> None:
        """Each caller with `shared_key` is another robot, though all have one schedule and budget."""
        self._clean, self.mapped = Reader(batcher.policy), Reader(batcher.policy, mapping)
        self._shared_hash = shared_key and hash_key(shared_key)
        self.batcher, self.floor = batcher, Floor(batcher.queue)
        self.witness = Witness(coordinator)
        batcher.on_batch = self.witness.batch
        self._budgets, self._ledger = coordinator.budgets, coordinator.ledger
        self._traffic: WeakKeyDictionary[Seat, _Traffic] = WeakKeyDictionary()

    @contextlib.contextmanager
    def seated(
        self, robot: Identity | None, schedule: Schedule, route: Route, decisions_per_s: float | None
    ) -> Iterator[Caller]:
        """Raises Refusal if a real-time robot does not fit."""
        name = robot.id if robot else ""
        if is_passing_through := robot is None or robot.key_hash == self._shared_hash:
            name += f"{SEAT_MARK}{secrets.token_hex(8)}"
        seat = self.floor.sit(name, schedule, time.monotonic(), decisions_per_s)
        try:
            yield Caller(robot, seat, route)
        finally:
            self.floor.leave(seat, for_good=is_passing_through)

    async def answer(self, caller: Caller, request: str, read: Callable[[], Awaitable[Any]]) -> dict[str, Any]:
        """Returns the reply, in openpi's shape, or raises Refusal. `read` gives the message, if it may be read."""
        robot, seat = caller.robot, caller.seat
        traffic = self._traffic.get(seat) or self._traffic.setdefault(seat, _Traffic())
        traffic.in_flight += 1
        try:
            if traffic.in_flight > MAX_IN_FLIGHT:
                raise Refusal("over_budget", f"expected at most {MAX_IN_FLIGHT} calls of one robot at a time", 100)
            return await self._answer(caller, request, traffic, await read())
        except Refusal as refusal:
            self.witness.refused(robot, seat, request, refusal)
            # A robot that keeps being refused must not keep the event loop busy.
            if wait_s := traffic.refusals.take(time.monotonic(), _REFUSALS_PER_S, _REFUSAL_BURST):
                await asyncio.sleep(wait_s)
            raise
        finally:
            traffic.in_flight -= 1

    def record(self, caller: Caller, message: Any) -> None:
        report = validated(Report, message, "report")
        caller.seat.is_idle |= report.outcome is not None
        self.witness.tally(caller.robot, caller.seat, report, None)
        self._ledger.report(caller.robot, report)

    async def _answer(self, caller: Caller, request: str, traffic: _Traffic, message: Any) -> dict[str, Any]:
        arrived, reader = time.monotonic(), self._clean if caller.route == "native" else self.mapped
        if caller.seat.schedule.paused:
            raise Refusal.paused()
        async with traffic.decoding:  # so that one robot cannot take every thread
            self.batcher.require_room()
            observation = await reader.read(message)
        options, delayed, read_at = observation.options, False, time.monotonic()
        self.witness.tally(caller.robot, caller.seat, options, options.risk)
        if caller.route == "plain" if options.patient is None else options.patient:
            async with traffic.waiting:
                answer, delayed = await self._patiently(caller, observation, arrived)
        else:
            answer = await self._charged(caller.robot, caller.seat, observation, arrived)
        timing = Timing(arrived, read_at, answer.started)
        latency_ms = self.witness.answered(caller.robot, caller.seat, request, observation, timing, delayed)
        return {
            "actions": answer.actions[: reader.mapping.reply_steps],
            "policy_timing": {"infer_ms": answer.infer_ms, "batch_size": answer.batch_size},
            "server_timing": {"infer_ms": latency_ms},
            **({"warning": observation.warning} if observation.warning else {}),
            **({} if options.id is None else {"id": options.id}),
        }

    async def _patiently(self, caller: Caller, observation: Observation, arrived: float) -> tuple[Answer, bool]:
        """Tries again for as long as the call's deadline allows. Also returns whether it had to."""
        longest_ms = observation.options.deadline_ms or (_REST_PATIENCE_MS if caller.route == "rest" else math.inf)
        give_up_at, delayed = arrived + longest_ms / 1000, False
        while not caller.seat.schedule.paused:
            try:
                return await self._charged(caller.robot, caller.seat, observation, arrived), delayed
            except Refusal as refusal:
                wait_s = (refusal.retry_after_ms or 0) / 1000
                if refusal.code not in _WORTH_WAITING or time.monotonic() + wait_s > give_up_at:
                    raise
            await asyncio.sleep(min(wait_s, _LONGEST_NAP_S))
            arrived, delayed = time.monotonic(), True  # or waiting for budget would buy a place at the queue's head
            if observation.options.deadline_ms:
                left = {"deadline_ms": max(give_up_at - arrived, 1e-9) * 1000}
                observation = replace(observation, options=observation.options.model_copy(update=left))
        raise Refusal.paused()

    async def _charged(self, robot: Identity | None, seat: Seat, observation: Observation, arrived: float) -> Answer:
        """Only a call that is answered stays charged."""
        choices = (observation.options.guidance, seat.schedule.guidance, self.batcher.policy.spec.guidance)
        request = observation.request(next(choice for choice in choices if choice is not None))
        if robot:
            await self._budgets.debit(robot)
        call = self.floor.call(seat, observation.options, arrived)
        try:
            answer = await self.batcher.submit(request, call)
            if seat.schedule.paused:  # since the call arrived
                raise Refusal.paused()
        except (Refusal, asyncio.CancelledError) as error:
            if isinstance(error, Refusal) and error.code not in ("superseded", "paused"):
                seat.settled(call, served=False)
            if robot:
                with contextlib.suppress(Refusal):
                    await self._budgets.refund(robot)
            raise
        seat.settled(call, served=True)
        return answer
