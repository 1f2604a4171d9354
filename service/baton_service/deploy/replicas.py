"""The classes that Ray Serve runs. Each takes a function that gives its settings, and calls it in its own process."""

import asyncio
import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

import uvicorn
from fastapi import FastAPI
from ray import serve
from ray.serve._private.replica import Replica as ServeReplica
from redis.exceptions import RedisError

from baton_client.errors import Refusal
from baton_client.schedule import Schedule
from baton_client.wire import MAX_MESSAGE_BYTES
from baton_fleet.coordinator import Coordinator
from baton_service.api.admin_app import admin_app
from baton_service.api.policy_app import policy_app
from baton_service.api.replica import Replica
from baton_service.bridges.opening import open_bridge
from baton_service.deploy.autoscaling import LOAD
from baton_service.engine.backend import Backend
from baton_service.engine.batcher import Batcher
from baton_service.errors import SetupError
from baton_service.logs import configure_logs
from baton_service.settings import FrontSettings, PolicySettings
from baton_service.upstream.engine import Upstream

BRIDGE_ROBOT = "lerobot"


class _Configured:
    def __init__(self, settings: Callable[[], FrontSettings], **about: str) -> None:
        self._settings = settings()
        configure_logs(self._settings, **about)

    async def reconfigure(self, config: dict[str, Any]) -> None:
        """Only a cluster's applications have a `user_config`."""
        self._settings.names[:] = config["policies"]

    async def _coordinator(self) -> Coordinator:
        if self._settings.redis is None:
            raise SetupError("redis: a replica needs the URL of the fleet's Redis")
        try:
            return await Coordinator.connect(self._settings.redis, self._settings.redis_password)
        except RedisError as error:
            raise SetupError(f"redis: cannot use the server: {error}") from error


@serve.ingress()
class PolicyReplica(_Configured):
    def __init__(self, settings: Callable[[], FrontSettings], policy: PolicySettings, is_default: bool) -> None:
        super().__init__(settings, policy=policy.name)
        self._policy, self._is_default = policy, is_default
        self._replica: Replica | None = None

    async def __serve_build_asgi_app__(self) -> FastAPI:
        coordinator = await self._coordinator()
        batcher = await Batcher.warm(await asyncio.to_thread(_backend, self._policy))
        app = policy_app(self._settings, batcher, coordinator, self._policy.mapping, is_default=self._is_default)
        replica = self._replica = app.state.replica
        ServeReplica._stop_accepting_direct_ingress = lambda self: _begin_drain(self, replica)  # type: ignore[method-assign]
        _raise_socket_message_limit()
        self._watch = asyncio.create_task(replica.broken.wait())
        # A hung thread cannot be stopped, and a failed health check would first wait out the drain.
        self._watch.add_done_callback(lambda watch: watch.cancelled() or os._exit(1))
        return app

    async def record_autoscaling_stats(self) -> dict[str, float]:
        floor = self._replica and self._replica.calls.floor
        return {LOAD: floor.demand / floor.capacity} if floor else {}


@serve.ingress()
class AdminReplica(_Configured):
    async def __serve_build_asgi_app__(self) -> FastAPI:
        return admin_app(self._settings, await self._coordinator())


class BridgeReplica(_Configured):
    async def __init__(self, settings: Callable[[], FrontSettings], name: str, enrols: bool = False) -> None:  # type: ignore[misc]
        """If it `enrols`, a key that was made with the cluster gets a robot, unless that robot exists."""
        super().__init__(settings, bridge=name)
        if enrols and name == "lerobot" and (key := self._settings.shared_key):
            coordinator = await self._coordinator()
            with contextlib.suppress(Refusal):
                await coordinator.registry.add(BRIDGE_ROBOT, Schedule(), key=key)
            await coordinator.close()
        self._serving = asyncio.create_task(open_bridge(self._settings, name).run())

    async def check_health(self) -> None:
        if self._serving.done():
            raise RuntimeError("the bridge has stopped") from self._serving.exception()


def _backend(policy: PolicySettings) -> Backend:
    if policy.upstream:
        return Upstream(policy, policy.upstream)
    from baton_service.engine.engine import Engine  # here, so that only this replica's process loads torch

    return Engine(policy)


def _raise_socket_message_limit() -> None:
    """Serve has no option for uvicorn's limit of 16 MiB. With a margin above ours, our error names the limit."""
    initializer = functools.partialmethod(uvicorn.Config.__init__, ws_max_size=2 * MAX_MESSAGE_BYTES)
    uvicorn.Config.__init__ = initializer  # type: ignore[method-assign, assignment]


def _begin_drain(host: Any, replica: Replica) -> None:
    """Serve begins a drain by shutting uvicorn down, which closes every socket at once. It has no option for this."""
    for listener in host._direct_ingress_http_server.servers:
        listener.close()
    replica.drain()
