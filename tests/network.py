"""A replica that a test can stop and start, and a relay that plays a bad network. Both stay on loopback."""

import asyncio
import contextlib
import copy
import functools
import random
import socket
import threading
import time

import httpx
import numpy as np
import uvicorn

from baton_client import Schedule
from baton_fleet.coordinator import Coordinator
from baton_service.api.admin_app import admin_app
from baton_service.api.policy_app import policy_app
from baton_service.bridges.opening import open_bridge
from baton_service.demo import policy_settings
from baton_service.deploy.environment import free_port
from baton_service.engine.batcher import Batcher
from baton_service.engine.engine import Engine
from baton_service.settings import ServiceSettings

DEMO = policy_settings("demo", compile=False, device="cpu", max_batch=4)
QUICK = dict.fromkeys((1, 2, 3), 0.001)


@functools.cache
def demo_engine():
    return Engine(DEMO)


class Gate:
    """An engine that holds each batch until it is let through, and remembers the states that it has seen."""

    def __init__(self):
        self.engine, self.open, self.seen = copy.copy(demo_engine()), threading.Event(), []
        self.engine.infer, self.engine.time_batches = self.infer, lambda: QUICK
        self.open.set()

    def infer(self, requests):
        self.seen += [int(request.state[0]) for request in requests]
        assert self.open.wait(30)
        return np.zeros((len(requests), 16, 4), np.float32)


class Threaded:
    """Runs `main` on an event loop of its own, until it is stopped."""

    def start(self):
        self.started = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._main()], daemon=True)
        self._thread.start()
        assert self.started.wait(30)
        return self

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self.loop).result(30)

    def stop(self):
        if self._thread.is_alive():
            self.loop.call_soon_threadsafe(self.stopping.set)
            self._thread.join(30)

    async def _main(self):
        self.loop, self.stopping = asyncio.get_running_loop(), asyncio.Event()
        await self.main()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Replica(Threaded):
    """The real applications under uvicorn. Whatever `host` they are told, they are bound to loopback."""

    def __init__(self, engine, policy, redis_url, host="127.0.0.1", **more):
        self.engine, self.redis_url, self.port = engine, redis_url, free_port()
        self.settings = ServiceSettings(policy=policy, host=host, port=self.port, admin_token="token", **more)
        self.url = f"ws://127.0.0.1:{self.port}"

    async def main(self):
        self.coordinator = await Coordinator.connect(self.redis_url)
        self.app = policy_app(self.settings, Batcher(self.engine), self.coordinator, self.settings.policy.mapping)
        self.app.mount("/admin", admin_app(self.settings, self.coordinator))
        server = uvicorn.Server(uvicorn.Config(self.app, log_level="warning", timeout_graceful_shutdown=1))
        with socket.create_server(("127.0.0.1", self.port)) as listener:
            serving = asyncio.create_task(server.serve([listener]))
            while not (server.started or serving.done()):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            self.started.set()
            await self.stopping.wait()
            server.should_exit = True
            await serving
        await self.coordinator.close()

    def drain(self):
        self.loop.call_soon_threadsafe(self.app.state.replica.drain)

    def enrol(self, name="arm", **schedule):
        return self.run(self.coordinator.registry.add(name, Schedule(**schedule)))

    def http(self, *, admin=False):
        url, headers = f"http://127.0.0.1:{self.port}{'/admin/v1' * admin}", {"Authorization": "Bearer token"}
        return httpx.Client(base_url=url, headers=headers if admin else None, trust_env=False, timeout=30)


class Bridge(Threaded):
    def __init__(self, settings, name):
        self.settings, self.name = settings, name

    async def main(self):
        serving = asyncio.create_task(open_bridge(self.settings, self.name).run())
        self.started.set()
        await self.stopping.wait()
        serving.cancel()
        await asyncio.wait([serving])


class Relay(Threaded):
    """TCP keeps order and resends, so to its users a lost packet is a long wait for all that follows it."""

    def __init__(self, target, delay_s=(0, 0), loss=0.0, tls=None):
        self.target, self.delay_s, self.loss, self._tls = target, delay_s, loss, tls
        self.silent_until, self.connections, self._writers, self._random = 0, 0, set(), random.Random(0)

    async def main(self):
        server = await asyncio.start_server(self._relay, "127.0.0.1", 0, ssl=self._tls)
        self.url = f"{'wss' if self._tls else 'ws'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        self.started.set()
        await self.stopping.wait()
        server.close()
        await self._cut()

    def fall_silent(self, seconds):
        self.silent_until = time.monotonic() + seconds

    def cut(self):
        self.run(self._cut())

    async def _cut(self):
        for writer in list(self._writers):
            writer.transport.abort()

    async def _relay(self, reader, writer):
        self.connections += 1
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            their_reader, their_writer = await asyncio.open_connection("127.0.0.1", self.target)
            self._writers |= {writer, their_writer}
            await asyncio.gather(self._pass(reader, their_writer), self._pass(their_reader, writer))

    async def _pass(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(2**20):
                await asyncio.sleep(self._random.uniform(*self.delay_s) + 0.2 * (self._random.random() < self.loss))
                await asyncio.sleep(self.silent_until - time.monotonic())
                writer.write(data)
