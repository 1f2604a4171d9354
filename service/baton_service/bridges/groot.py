"""Answers GR00T's ZMQ client, many at once. Its `api_token` is the robot's key."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass, field
from typing import Any

import zmq
import zmq.asyncio

from baton_client.errors import Refusal, describe
from baton_client.link import Link
from baton_client.wire import Floats
from baton_service.bridges.calling import call, open_link
from baton_service.bridges.groot_messages import Batch, Exchange, convert_options, modality_config
from baton_service.bridges.settings import GrootBridgeSettings
from baton_service.errors import SetupError
from baton_service.settings import FrontSettings

logger = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 64 * 2**20
MAX_LINKS = 1024
_MOST_HELD_BYTES = 2**30
_IDLE_S = 60.0
_ENDPOINTS = ("ping", "reset", "get_modality_config", "get_action")


@dataclass
class _Held:
    """A socket to the service, for one call at a time."""

    link: Link | None = None
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    used_at: float = field(default_factory=time.monotonic)


class GrootBridge:
    def __init__(self, service: FrontSettings, settings: GrootBridgeSettings) -> None:
        """Listens at once, or raises SetupError."""
        self._service, self._settings, self._host = service, settings, settings.host or service.host
        self._links: dict[Hashable, _Held] = {}
        self._asking: dict[bytes, int] = {}  # the size of each peer's request
        self._socket = zmq.asyncio.Context.instance().socket(zmq.ROUTER)
        for option, value in ((zmq.MAXMSGSIZE, MAX_REQUEST_BYTES), (zmq.RCVHWM, 2), (zmq.LINGER, 0)):
            self._socket.setsockopt(option, value)
        try:
            self._socket.bind(f"tcp://{self._host}:{settings.port}")
        except zmq.ZMQError as error:
            self._socket.close()
            raise SetupError(f"bridges.groot: cannot listen on {self._host}:{settings.port} ({error})") from error

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._close_idle_links())
                while True:
                    peer, *route, body = await self._socket.recv_multipart(copy=False)
                    if peer.bytes not in self._asking:  # a REQ socket never asks twice at once
                        self._asking[peer.bytes] = len(body)
                        tasks.create_task(self._reply(peer.bytes, route, body.buffer))
                    await asyncio.sleep(0)
        finally:
            self._socket.close()
            await asyncio.gather(*(held.link.close() for held in self._links.values() if held.link))

    async def _reply(self, peer: bytes, route: list[Any], body: Any) -> None:
        exchange = Exchange()
        try:
            if sum(self._asking.values()) > _MOST_HELD_BYTES:
                raise Refusal("overloaded", f"the bridge holds {_MOST_HELD_BYTES >> 20} MiB of requests already")
            async with asyncio.timeout(self._settings.timeout_s + 1):
                reply = await self._answer(peer, exchange.read(body))
        except TimeoutError:
            reply = {"error": f"late: no reply within {self._settings.timeout_s:g} s"}
        except Refusal as refusal:
            reply = {"error": f"{refusal.code}: {refusal.detail}"}
        except Exception:
            logger.exception("The GR00T bridge failed on a request.")
            reply = {"error": "failed: the bridge failed on this request; see the service's log"}
        del self._asking[peer]
        await self._socket.send_multipart([peer, *route, exchange.write(reply)])

    async def _answer(self, peer: bytes, request: dict[Any, Any]) -> object:
        key, endpoint, data = request.get("api_token"), request.get("endpoint", "get_action"), request.get("data")
        if not (isinstance(key, str) and 0 < len(key.strip()) <= 256) and (key or not self._host.is_loopback):
            raise Refusal("unauthorized", "api_token: expected a key from POST /admin/v1/robots")
        async with self._link(key, peer, 0) as link:  # the service checks the key
            spec = link.policy
        if endpoint not in _ENDPOINTS:
            raise Refusal.invalid("endpoint", " or ".join(_ENDPOINTS), describe(endpoint))
        if endpoint == "get_modality_config":
            return modality_config(spec, self._settings.language_key)
        if endpoint != "get_action":
            return {"status": "ok", "message": "Baton is running"} if endpoint == "ping" else {}
        if not isinstance(data, dict):
            raise Refusal.invalid("data", "a map with an observation", describe(data))
        batch = Batch(data.get("observation"), spec)
        options = convert_options(_options_in(data.get("options")), spec)

        async def act(row: int) -> Floats:
            async with self._link(key, peer, row) as link:
                return await call(link, batch.rows[row], options, self._settings.timeout_s)

        try:
            async with asyncio.TaskGroup() as tasks:
                chunks = [tasks.create_task(act(row)) for row in range(len(batch.rows))]
        except* Refusal as refusals:
            raise refusals.exceptions[0] from None
        return [batch.actions([chunk.result() for chunk in chunks]), {}]

    @contextlib.asynccontextmanager
    async def _link(self, key: str | None, peer: bytes, row: int) -> AsyncIterator[Link]:
        """A key is one robot, whose rows take turns. Without one, each row is a robot."""
        name = key or (peer, row)
        if name not in self._links and len(self._links) >= MAX_LINKS:
            raise Refusal("overloaded", f"the bridge has {MAX_LINKS} robots already")
        held = self._links.setdefault(name, _Held())
        async with held.turn:
            try:
                if held.link and (held.link.trouble or held.link.has_successor):
                    await held.link.close()
                    held.link = None
                policy = self._settings.policy or self._service.names[0]
                held.link = held.link or await open_link(self._service.url, policy, key)
                yield held.link
            finally:
                held.used_at = time.monotonic()
                if held.link is None:
                    self._links.pop(name, None)
                else:
                    self._links[name] = held

    async def _close_idle_links(self) -> None:
        while True:
            await asyncio.sleep(_IDLE_S / 4)
            for name, held in list(self._links.items()):
                if held.link and not held.turn.locked() and time.monotonic() - held.used_at > _IDLE_S:
                    self._links.pop(name, None)
                    await held.link.close()


def _options_in(options: object) -> dict[str, Any]:
    """GR00T's own server reads none of them, so all but ours are passed over."""
    ours = options.get("baton", {}) if isinstance(options, dict) else {}
    if not isinstance(ours, dict):
        raise Refusal.invalid("options.baton", "a map", describe(ours))
    return ours
