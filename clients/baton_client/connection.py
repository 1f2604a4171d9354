"""One `baton.v1` socket to the service."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Callable, Mapping
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.typing import Subprotocol

from baton_client.address import Address
from baton_client.errors import Refusal
from baton_client.messages import Assignment, PolicySpec
from baton_client.schedule import Schedule
from baton_client.wire import MAX_MESSAGE_BYTES, SUBPROTOCOL, pack, unpack

logger = logging.getLogger(__name__)

_HEARTBEAT_S = 2.0


class Connection:
    """Belongs to one event loop. `changed` is called when the service has given an order, or the socket has ended."""

    def __init__(self, socket: ClientConnection, hello: dict[str, Any], changed: Callable[[], None]) -> None:
        self._socket, self._changed = socket, changed
        self.policy = PolicySpec.model_validate(hello["policy"], extra="ignore")
        self.robot_id: str | None = hello.get("robot")
        self.schedule, self.assignment = Schedule(), Assignment()
        self.asked_to_move = False
        self.ended: Refusal | None = None
        self._obey(hello)
        self._ids = itertools.count()
        self._replies: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._reader = asyncio.create_task(self._read())

    @classmethod
    async def open(cls, address: Address, timeout_s: float, changed: Callable[[], None]) -> Connection:
        async with contextlib.AsyncExitStack() as opened:
            try:
                socket = await connect(
                    address.socket_url,
                    subprotocols=[Subprotocol(SUBPROTOCOL)],
                    additional_headers=address.headers,
                    ssl=address.tls,
                    compression=None,  # deflate costs far more time than it saves on camera frames
                    proxy=None,
                    open_timeout=timeout_s,
                    close_timeout=0.5,
                    ping_interval=_HEARTBEAT_S,
                    ping_timeout=2 * _HEARTBEAT_S,
                    max_size=MAX_MESSAGE_BYTES,
                    write_limit=2**31 - 1,  # or on a stalled network the heartbeat would wait for ever, behind a call
                )
                opened.push_async_callback(socket.close)
                hello = unpack(await asyncio.wait_for(socket.recv(decode=False), timeout_s))
                if "error" in hello:
                    raise Refusal.from_wire(hello["error"])
                connection = cls(socket, hello, changed)
            except (OSError, asyncio.TimeoutError, WebSocketException) as error:
                cause = str(error) or "it did not answer"
                raise Refusal("unavailable", f"cannot reach {address.socket_url}: {cause}") from error
            except (KeyError, TypeError, ValueError) as error:
                raise Refusal("unavailable", f"{address.socket_url} did not greet as Baton does") from error
            opened.pop_all()
        return connection

    async def call(self, observation: Mapping[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the reply, or raises Refusal. The reply to a call that was cancelled is dropped."""
        if self.ended:
            raise self.ended.with_traceback(None)
        call_id = next(self._ids)
        waiting = self._replies[call_id] = asyncio.get_running_loop().create_future()
        try:
            await self.send({**observation, "baton": {**options, "id": call_id}})
            reply: dict[str, Any] = await waiting
        finally:
            del self._replies[call_id]
        if "error" in reply:
            raise Refusal.from_wire(reply["error"])
        return reply

    async def send(self, message: Mapping[str, Any]) -> None:
        data = pack(message)
        if len(data) > MAX_MESSAGE_BYTES:
            raise Refusal("too_large", f"observation: expected at most {MAX_MESSAGE_BYTES} bytes, got {len(data)}")
        with contextlib.suppress(ConnectionClosed):  # the reader reports it
            await self._socket.send(data)

    async def close(self, *, after_replies: bool = False) -> None:
        try:
            if after_replies and self._replies:
                await asyncio.wait(self._replies.values())
        finally:
            await self._socket.close()
            await self._reader

    def _obey(self, message: dict[str, Any]) -> None:
        if "schedule" in message:
            self.schedule = Schedule.model_validate(message["schedule"], extra="ignore")
        if "predictors" in message:
            self.assignment = Assignment.model_validate(message["predictors"], extra="ignore")
        self.asked_to_move |= "move" in message

    async def _read(self) -> None:
        ending = Refusal("unavailable", "the connection to the service was lost")
        try:
            while True:
                message = unpack(await self._socket.recv(decode=False))
                if "id" not in message:
                    if "error" in message:
                        ending = Refusal.from_wire(message["error"])
                        break
                    self._obey(message)
                    self._changed()
                elif message["id"] is None:
                    logger.warning("The service refused a report: %s", message.get("error"))
                elif (waiting := self._replies.get(message["id"])) and not waiting.done():
                    waiting.set_result(message)
        except ConnectionClosed:
            pass
        except (Refusal, KeyError, TypeError, ValueError) as error:
            ending = Refusal("unavailable", f"the service sent a message that makes no sense: {error!r:.200}")
        finally:
            self.ended = ending
            for waiting in self._replies.values():
                if not waiting.done():
                    waiting.set_result({"error": ending.to_wire()})
            self._changed()
