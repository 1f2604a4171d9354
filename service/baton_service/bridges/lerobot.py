"""Answers `lerobot-rollout --inference.type=remote` over Zenoh, for many robots at once."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import zenoh
from lerobot.transport.protocol import Envelope, MessageType, encode_message

from baton_client.errors import Refusal, describe
from baton_client.link import Link
from baton_service.bridges.calling import call, open_link
from baton_service.bridges.lerobot_messages import Contract, read_envelope, refused
from baton_service.bridges.settings import LeRobotBridgeSettings
from baton_service.bridges.zenoh_access import listen
from baton_service.settings import FrontSettings

logger = logging.getLogger(__name__)

ABSENT_S = 10.0
_MOST_PENDING = 1024
_CALLS_AT_ONCE = 3  # a robot makes one, but does not wait for those that it has given up


@dataclass
class _Session:
    link: Link
    contract: Contract
    mode: str
    absence: asyncio.TimerHandle | None = None
    calls: int = 0


class LeRobotBridge:
    def __init__(self, service: FrontSettings, settings: LeRobotBridgeSettings) -> None:
        """Listens at once, or raises SetupError."""
        self._url, self._settings, self._policy = service.url, settings, settings.policy or service.names[0]
        self._key = service.shared_key
        self._deployment, self._instance = settings.deployment or self._policy, secrets.token_hex(16)
        self._sessions: dict[str, _Session] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._zenoh = listen(settings.host or service.host, settings)
        self._root = f"lerobot/inference/v1/deployments/{self._deployment}"
        self._sessions_key = f"{self._root}/instances/{self._instance}/sessions"

    async def run(self) -> None:
        loop, session, instance = asyncio.get_running_loop(), self._zenoh, f"{self._root}/instances/{self._instance}"

        def on_loop(handle: Callable[..., Coroutine[Any, Any, None]], *more: Any) -> Any:
            def receive(message: Any) -> None:
                loop.call_soon_threadsafe(self._spawn, handle, message, *more)

            return zenoh.handlers.Callback(receive, indirect=False)

        queries = {
            f"{self._root}/describe": self._describe,
            f"{instance}/open": self._open,
            f"{self._sessions_key}/*/control": self._control,
        }
        try:
            declared = [  # noqa: F841  they last while they are held
                *(session.declare_queryable(key, on_loop(self._query, answer)) for key, answer in queries.items()),
                session.declare_subscriber(f"{self._sessions_key}/*/obs", on_loop(self._observed)),
                # No robot asks, as the contract offers no language, but each waits until someone listens.
                session.declare_subscriber(f"{self._sessions_key}/*/language/request", zenoh.handlers.RingChannel(1)),
                session.liveliness().declare_subscriber(f"{self._sessions_key}/*/alive", on_loop(self._presence)),
                session.liveliness().declare_token(f"{instance}/alive"),
            ]
            await asyncio.Future()
        finally:
            session.close()
            await asyncio.gather(*map(self._close, list(self._sessions)))

    def _spawn(self, handle: Callable[..., Coroutine[Any, Any, None]], *arguments: Any) -> None:
        if len(self._tasks) < _MOST_PENDING:
            self._tasks.add(task := asyncio.create_task(handle(*arguments)))
            task.add_done_callback(self._tasks.discard)

    async def _query(self, query: zenoh.Query, answer: Callable[[Envelope], Awaitable[Envelope]]) -> None:
        with contextlib.suppress(zenoh.ZError), query:
            if query.payload and (request := read_envelope(query.payload.to_bytes())):
                query.reply(query.key_expr, await _encoded(request, answer))

    async def _observed(self, sample: zenoh.Sample) -> None:
        if (request := read_envelope(sample.payload.to_bytes())) and request.session_id:
            reply = await _encoded(request, self._act)
            with contextlib.suppress(zenoh.ZError):
                self._zenoh.put(f"{self._sessions_key}/{request.session_id}/act", reply, express=True)

    async def _presence(self, sample: zenoh.Sample) -> None:
        if (name := str(sample.key_expr).split("/")[-2]) in self._sessions:
            self._mark(name, present=sample.kind == zenoh.SampleKind.PUT)

    async def _describe(self, request: Envelope) -> Envelope:
        link = await open_link(self._url, self._policy, self._key)
        await link.close()
        descriptor = Contract(link.policy, self._settings).descriptor(self._deployment, self._instance)
        return Envelope(MessageType.DESCRIPTOR, self._instance, request_id=request.request_id, body=descriptor)

    async def _open(self, request: Envelope) -> Envelope:
        """Any later error ends a rollout in mid-motion, so whatever can be refused is refused here."""
        link = await open_link(self._url, self._policy, self._key, "policy")
        try:
            contract = Contract(link.policy, self._settings)
            contract.require(request.body)
            if link.connection.schedule.paused:
                raise Refusal.paused()
            if len(self._sessions) >= self._settings.max_robots:
                raise Refusal("overloaded", f"the bridge has {len(self._sessions)} robots already; see max_robots")
        except Exception:
            await link.close()
            raise
        name, agreed = secrets.token_hex(16), {key: request.body.get(key) for key in ("mode", "chunk_settings")}
        self._sessions[name] = _Session(link, contract, request.body["mode"])
        self._mark(name, present=False)
        body = contract.descriptor(self._deployment, self._instance) | agreed
        return Envelope(MessageType.ACCEPTED, self._instance, name, 0, request.request_id, body)

    async def _control(self, request: Envelope) -> Envelope:
        """The service keeps nothing between calls, so there is nothing to reset."""
        if (operation := request.body.get("operation")) == "close":
            await self._close(request.session_id)
        elif operation not in ("reset", "invalidate", "status"):
            raise Refusal.invalid("operation", "reset, invalidate, status or close", describe(operation))
        else:
            self._session_of(request)
        return request.reply(MessageType.ACK, {"operation": operation, "applied_generation": request.generation})

    async def _act(self, request: Envelope) -> Envelope:
        session = self._session_of(request)
        if session.calls >= _CALLS_AT_ONCE:
            raise Refusal("over_budget", f"expected at most {_CALLS_AT_ONCE} calls of one robot at a time")
        session.calls += 1
        try:
            observation, options = session.contract.call_for(request.body, session.mode)
            actions = await call(session.link, observation, options, self._settings.timeout_s)
        finally:
            session.calls -= 1
        return request.reply(MessageType.ACTION, session.contract.reply_for(request.body, session.mode, actions))

    def _session_of(self, request: Envelope) -> _Session:
        if request.session_id not in self._sessions:
            raise Refusal("conflict", "this session has ended")
        return self._sessions[request.session_id]

    def _mark(self, name: str, *, present: bool) -> None:
        """A robot that stays away gives up its room."""
        session = self._sessions[name]
        if session.absence:
            session.absence.cancel()
        if not present:
            session.absence = asyncio.get_running_loop().call_later(ABSENT_S, self._spawn, self._close, name)

    async def _close(self, name: str) -> None:
        if session := self._sessions.pop(name, None):
            await session.link.close()


async def _encoded(request: Envelope, answer: Callable[[Envelope], Awaitable[Envelope]]) -> bytes:
    try:
        return bytes(encode_message(await answer(request)))
    except Refusal as refusal:
        return bytes(encode_message(refused(request, refusal)))
    except Exception:
        logger.exception("The LeRobot bridge failed on a request.")
        return bytes(encode_message(refused(request, Refusal("failed", "the bridge failed; see the service's log"))))
