"""Stands where an engine would. A batch is as many calls, side by side, each on a connection of its own."""

import asyncio
import contextlib
import dataclasses
import hashlib
import logging
import os
from collections.abc import Sequence

import numpy as np
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed, WebSocketException

from baton_client.background import Background
from baton_client.errors import Refusal
from baton_client.messages import PolicySpec
from baton_client.wire import MAX_MESSAGE_BYTES, Floats, pack, unpack
from baton_service.engine.backend import Backend, Served
from baton_service.engine.request import Request
from baton_service.errors import SetupError
from baton_service.settings import PolicySettings
from baton_service.upstream.handshake import build_profile
from baton_service.upstream.messages import Messages
from baton_service.upstream.settings import UpstreamSettings
from baton_service.upstream.statistics import CheckpointStatistics, load_statistics

logger = logging.getLogger(__name__)

_FIRST_CALL_S = 600.0  # in which a server may compile its model
_SHAPES = {"cameras", "frame_offsets", "state_offsets", "state_dim", "action_dim", "horizon"}


class Upstream(Backend):
    def __init__(self, settings: PolicySettings, upstream: UpstreamSettings) -> None:
        identity = upstream.model_dump_json(include={*_SHAPES, "model"})
        action_range, state_range, statistics = None, None, None
        if upstream.checkpoint:
            statistics = load_statistics(upstream.checkpoint, upstream.state_dim, upstream.action_dim)
            identity += statistics.compute_digest()
            state_range = statistics.state.value_range
            if not statistics.unsupported_steps:  # the range of relative actions is not that of the robot's
                action_range = statistics.action.value_range
        action_low, action_high = action_range or (None, None)
        state_low, state_high = state_range or (None, None)
        spec = PolicySpec(
            **settings.declared(upstream.state_dim, upstream.action_dim),
            **upstream.model_dump(include=_SHAPES),
            fingerprint=hashlib.sha256(identity.encode()).hexdigest(),
            executed_steps=settings.get_executed_steps(upstream.executed_steps or upstream.horizon, upstream.horizon),
            action_low=upstream.action_low or action_low,
            action_high=upstream.action_high or action_high,
            state_low=state_low,
            state_high=state_high,
            guidance=0,
            max_guidance=0,
            notes=["Another server runs it, so it has no ACG or continuity."],
        )
        self.policy, self.max_batch = Served(spec, None, len), upstream.connections
        self._upstream, self._background = upstream, Background()
        self._lines = [_Line(upstream, spec, statistics) for _ in range(upstream.connections)]

    def warm_up(self) -> None:
        self._call_at_startup(self.probe)
        if (messages := self._lines[0].messages) and messages.profile.hides_image_keys:
            self._check_cameras_are_read()

    def infer(self, requests: Sequence[Request]) -> list[Floats | Refusal]:
        return self._background.wait(self._calls(requests))

    async def _calls(self, requests: Sequence[Request]) -> list[Floats | Refusal]:
        async def call(line: _Line, request: Request) -> Floats | Refusal:
            try:
                return await line.infer(request, self._upstream.timeout_s)
            except Refusal as refusal:
                return refusal
            except SetupError as error:  # the server was restarted with another model
                logger.error("The upstream server no longer matches its settings: %s", error)
                return Refusal("unavailable", "the upstream server no longer matches its settings", 1000)

        return await asyncio.gather(*map(call, self._lines, requests))

    def _call_at_startup(self, request: Request) -> Floats:
        try:
            return self._background.wait(self._lines[0].infer(request, _FIRST_CALL_S))
        except Refusal as refusal:
            cause = f": {refusal.__cause__!r}" if refusal.__cause__ else ""
            raise SetupError(f"upstream: {refusal.detail}{cause}") from None

    def _check_cameras_are_read(self) -> None:
        """With a fixed seed, a camera whose pixels do not change the actions is under a key that the server ignores."""
        cameras = list(self._upstream.cameras)
        request = dataclasses.replace(self.probe, seed=0)
        baseline = self._call_at_startup(request)
        expected = "its entry in the server's image_feature_keys"
        if not np.array_equal(baseline, self._call_at_startup(request)):
            for camera in cameras:
                if camera not in self._upstream.image_keys and f"$images.{camera}" not in str(self._upstream.message):
                    reason = "the server ignores seeds, so Baton cannot test a default key"
                    raise SetupError(f"upstream.image_keys.{camera}: expected {expected}, got nothing, and {reason}")
            return
        for index, camera in enumerate(cameras):
            images = list(request.images)
            current_index = index - len(cameras)
            images[current_index] = np.full_like(np.asarray(images[current_index]), 255)
            if np.array_equal(baseline, self._call_at_startup(dataclasses.replace(request, images=images))):
                raise SetupError(f"upstream.image_keys.{camera}: expected {expected}, got a key that it ignores")


class _Line:
    """One connection, for one call at a time."""

    def __init__(self, upstream: UpstreamSettings, spec: PolicySpec, statistics: CheckpointStatistics | None) -> None:
        self._upstream = upstream
        self._spec = spec
        self._statistics = statistics
        self._connection: tuple[ClientConnection, Messages] | None = None

    @property
    def messages(self) -> Messages | None:
        return self._connection[1] if self._connection else None

    async def infer(self, request: Request, timeout_s: float) -> Floats:
        """Raises Refusal if the call fails, and SetupError if the handshake contradicts the settings."""
        try:
            async with asyncio.timeout(timeout_s):
                if self._connection:
                    with contextlib.suppress(ConnectionClosed):  # servers hang up after an error, or on a quiet line
                        return await _exchange(*self._connection, request)
                self._connection = await self._open()
                return await _exchange(*self._connection, request)
        except (OSError, WebSocketException) as error:
            if self._connection:  # or its late reply would go to another robot
                self._connection[0].transport.abort()
                self._connection = None
            raise Refusal("unavailable", "the upstream server does not answer", retry_after_ms=1000) from error

    async def _open(self) -> tuple[ClientConnection, Messages]:
        key = os.path.expandvars(self._upstream.api_key or "")
        socket = await connect(
            self._upstream.url,
            additional_headers={"Authorization": f"Api-Key {key}"} if key else None,
            compression=None,
            proxy=None,
            open_timeout=None,
            ping_interval=None,  # openpi's server answers none while it computes
            max_size=MAX_MESSAGE_BYTES,
        )
        with contextlib.ExitStack() as on_error:
            on_error.callback(socket.transport.abort)
            if isinstance(frame := await socket.recv(), str):
                raise ConnectionError(f"it greeted with {frame!r:.200}")
            handshake = unpack(frame)
            if isinstance(handshake, dict) and handshake.get("type") == "error":
                raise ConnectionError(f"it greeted with {handshake!r:.200}")
            profile = build_profile(handshake, self._upstream, self._statistics)
            on_error.pop_all()
        return socket, Messages(self._upstream, self._spec, profile)


async def _exchange(socket: ClientConnection, messages: Messages, request: Request) -> Floats:
    await socket.send(messages.write(request))
    reply = await socket.recv()
    if messages.profile.has_sessions:
        with contextlib.suppress(ConnectionClosed):  # a disconnect also releases the session
            await socket.send(pack({"endpoint": "reset"}))
            await socket.recv()
    return messages.read(reply)
