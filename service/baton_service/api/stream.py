"""One robot's WebSocket: openpi's protocol, plus ids and pushed orders under `baton.v1`."""

import asyncio
import contextlib
import itertools
import secrets
import time
from typing import Annotated, Any

from fastapi import WebSocket, WebSocketDisconnect
from pydantic import Field
from redis.exceptions import RedisError

from baton_client.address import RATE_HEADER
from baton_client.errors import Refusal
from baton_client.messages import Message
from baton_client.wire import MAX_MESSAGE_BYTES, SUBPROTOCOL, pack, unpack
from baton_fleet.bucket import Bucket
from baton_fleet.publications import assign
from baton_fleet.robots import Identity
from baton_service.api.access import identify_robot, require_pin, require_policy
from baton_service.api.calls import Caller
from baton_service.api.problems import redis_away
from baton_service.api.replica import Line, Replica
from baton_service.settings import FrontSettings
from baton_service.validation import validated

IDLE_S = 3600.0
MAX_UNANSWERED = 8
_REPORTS_PER_S, _REPORT_BURST = 200, 1000
_POLICY_VIOLATION = 1008
_GOODBYE_S = 1.0


class _Rate(Message):
    control_hz: Annotated[float, Field(gt=0, le=100_000)]


class Stream:
    """Its reader never waits for anything else, because Serve buffers without limit what is not read."""

    def __init__(self, socket: WebSocket, replica: Replica) -> None:
        self._socket, self._replica, self._calls = socket, replica, replica.calls
        self._native = SUBPROTOCOL in socket.scope.get("subprotocols", ())
        self._in_order = contextlib.nullcontext() if self._native else asyncio.Lock()
        self._unanswered, self._heard_at = 0, time.monotonic()
        self._id, self._numbers = secrets.token_hex(6), itertools.count()

    async def serve(self, settings: FrontSettings) -> None:
        robot, witness = None, self._calls.witness
        with contextlib.suppress(WebSocketDisconnect, TimeoutError):
            await self._socket.accept(SUBPROTOCOL if self._native else None)
            try:
                robot = await identify_robot(self._socket.headers, settings, self._replica.roster)
                require_policy(self._socket.path_params.get("name"), self._replica.policy.name, settings)
                with (
                    self._replica.admit_caller(
                        robot, "native" if self._native else "plain", self._decisions_per_s(robot)
                    ) as caller,
                    self._replica.line(caller.seat.robot, can_move=self._native) as line,
                ):
                    witness.log("connected", robot, self._id)
                    try:
                        await self._converse(caller, line)
                    finally:
                        witness.log("disconnected", robot, self._id, moved=line.should_move)
            except (Refusal, RedisError) as error:
                refusal = error if isinstance(error, Refusal) else redis_away(error)
                witness.refused(robot, None, self._id, refusal)
                async with asyncio.timeout(_GOODBYE_S):
                    await self._send_refusal(refusal, {})
                    await self._socket.close(_POLICY_VIOLATION, refusal.code)

    def _decisions_per_s(self, robot: Identity | None) -> float | None:
        """Our client leaves by itself for the policy that it is pinned to, between episodes, and needs no room here."""
        policy, declared = self._replica.policy, self._socket.headers.get(RATE_HEADER)
        if not self._native:
            require_pin(robot, policy.name)
        if declared is None or (robot and robot.schedule.policy not in (None, policy.name)):
            return None
        hz = (
            policy.control_hz
            if declared == "policy"
            else validated(_Rate, {"control_hz": declared}, RATE_HEADER).control_hz
        )
        return hz and hz / policy.executed_steps

    async def _converse(self, caller: Caller, line: Line) -> None:
        orders = self._orders(caller, line)
        hello = {"policy": self._replica.policy.model_dump(), "robot": caller.robot and caller.robot.id, **orders}
        hello["socket"] = self._id
        await self._socket.send_bytes(pack(hello if self._native else self._calls.mapped.mapping.greeting | hello))
        try:
            async with asyncio.TaskGroup() as tasks:  # until one raises, which drops the calls that are waiting
                tasks.create_task(self._read(caller, tasks))
                tasks.create_task(self._give_orders(caller, line, orders))
                tasks.create_task(self._watch_idleness())
                tasks.create_task(self._replica.follow_operator(caller, line))
        except ExceptionGroup as ended:
            raise ended.exceptions[0] from None

    async def _read(self, caller: Caller, tasks: asyncio.TaskGroup) -> None:
        reports = Bucket(_REPORT_BURST, 0)
        while (frame := await self._socket.receive())["type"] != "websocket.disconnect":
            self._heard_at = time.monotonic()
            try:
                message = _decode(frame.get("bytes"))
                if self._native and isinstance(message, dict) and message.keys() == {"report"}:
                    if reports.take(self._heard_at, _REPORTS_PER_S, _REPORT_BURST):
                        raise Refusal("over_budget", f"expected at most {_REPORTS_PER_S} reports a second")
                    self._calls.record(caller, message["report"])
                    continue
            except Refusal as refusal:
                if refusal.code != "invalid":
                    raise
                message = refusal
            if self._unanswered == MAX_UNANSWERED:
                raise Refusal("over_budget", f"expected at most {MAX_UNANSWERED} unanswered messages on a socket")
            self._unanswered += 1
            tasks.create_task(self._answer(caller, message))
            await asyncio.sleep(0)  # a flood must not keep the event loop from other robots
        raise WebSocketDisconnect

    async def _answer(self, caller: Caller, message: Any) -> None:
        async def read() -> Any:
            if isinstance(message, Refusal):
                raise message
            return message

        number, call_id = next(self._numbers), _call_id(message)
        request = f"{self._id}.{number if call_id is None else call_id}"
        async with self._in_order:
            try:
                await self._socket.send_bytes(pack(await self._calls.answer(caller, request, read)))
            except Refusal as refusal:
                if refusal.code == "unauthorized":
                    raise
                await self._send_refusal(refusal, {"id": call_id})
        self._unanswered -= 1

    def _orders(self, caller: Caller, line: Line) -> dict[str, Any]:
        publications, robot = self._replica.roster.publications, caller.robot
        return {
            "schedule": self._calls.floor.schedule_of(caller.seat).model_dump(),
            "predictors": assign(
                publications, self._replica.policy.fingerprint, robot.id if robot else None
            ).model_dump(),
            **({"move": True} if line.should_move and self._native else {}),
        }

    async def _give_orders(self, caller: Caller, line: Line, given: dict[str, Any]) -> None:
        while await line.news.wait():
            line.news.clear()
            if line.ending:
                raise line.ending
            for name, order in self._orders(caller, line).items():
                if self._native and given.get(name) != order:
                    given[name] = order
                    await self._socket.send_bytes(pack({name: order}))

    async def _watch_idleness(self) -> None:
        while (left_s := self._heard_at + IDLE_S - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left_s)
        raise Refusal("unavailable", f"this socket has been idle for {IDLE_S:g} s")

    async def _send_refusal(self, refusal: Refusal, about: dict[str, Any]) -> None:
        if self._native:
            await self._socket.send_bytes(pack({**about, "error": refusal.to_wire()}))
        else:  # openpi's client takes any binary frame for actions
            await self._socket.send_text(f"{refusal.code}: {refusal.detail}")


def _decode(data: bytes | None) -> Any:
    if data is None:
        raise Refusal.invalid("message", "a binary msgpack frame", "a text frame")
    if len(data) > MAX_MESSAGE_BYTES:
        raise Refusal("too_large", f"message: expected at most {MAX_MESSAGE_BYTES} bytes, got {len(data)}")
    return unpack(data)


def _call_id(message: Any) -> int | None:
    match message:
        case {"baton": {"id": int(call_id)}}:
            return call_id
    return None
