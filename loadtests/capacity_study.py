"""The robots that the demo service holds, beside a one-at-a-time server around LeRobot's policy.

    python loadtests/capacity_study.py

It adds batching, scheduling and ULAP in turn, checks the simulation against the last, and then overloads the service.
It prints one JSON line for each, and takes about ten minutes. Robots run at 30 Hz with 8 steps a decision.
"""

import argparse
import asyncio
import contextlib
import json
import multiprocessing
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.synchronize import Event
from statistics import median
from typing import Any

from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.typing import Subprotocol

from baton_client import PolicySpec, Schedule
from baton_client.wire import SUBPROTOCOL, pack, unpack
from baton_fleet.replicas import Load
from baton_service.demo import policy_settings
from baton_service.deploy.environment import free_port
from baton_sim.capacity import measure
from baton_sim.capacity.live import LiveFleet
from baton_sim.capacity.replay import Kind, Trial
from baton_sim.capacity.scenes import Scenes
from baton_sim.capacity.search import most_held, search
from baton_sim.capacity.simulation import Engine

_REMOTE, _ULAP = [Kind(predictor=False)], [Kind(schedule=Schedule(local_fraction=0.75))]


def _serve_one_at_a_time(port: int, policy: PolicySpec, ready: Event) -> None:
    """As openpi's and LeRobot's servers do: unguided, on the event loop, with as many threads as Baton's engine."""
    import numpy as np
    import torch

    from baton_service.api.images import read_frame
    from baton_service.bench.lerobot_peer import LeRobotPeer
    from baton_service.engine.request import Request

    peer = LeRobotPeer(settings := policy_settings("demo"))
    torch.set_num_threads(settings.threads)

    async def converse(socket: ServerConnection) -> None:
        with contextlib.suppress(ConnectionClosed):
            await socket.send(pack({"policy": policy.model_dump()}))
            while True:
                call, started = unpack(await socket.recv(decode=False)), time.monotonic()
                images = [read_frame(camera, call["images"][camera], policy) for camera in policy.cameras]
                actions = peer.infer(Request(images, np.array(call["state"], np.float32), call["prompt"]))
                timing = {"infer_ms": (time.monotonic() - started) * 1000}
                await socket.send(pack({"id": call["baton"]["id"], "actions": actions, "server_timing": timing}))

    async def listen() -> None:
        async with serve(converse, "127.0.0.1", port, subprotocols=[Subprotocol(SUBPROTOCOL)]) as server:
            ready.set()
            await server.serve_forever()

    asyncio.run(listen())


@contextlib.contextmanager
def _peer(policy: PolicySpec) -> Iterator[str]:
    spawning, port = multiprocessing.get_context("spawn"), free_port()
    process = spawning.Process(target=_serve_one_at_a_time, args=[port, policy, ready := spawning.Event()], daemon=True)
    process.start()
    try:
        if not ready.wait(120):
            raise SystemExit("the peer did not start")
        yield f"ws://127.0.0.1:{port}"
    finally:
        process.terminate()


@contextlib.contextmanager
def _watching(admin: measure.Admin) -> Iterator[list[Load]]:
    """Gathers what the replica publishes while it has robots."""
    loads, done = list[Load](), threading.Event()

    def watch() -> None:
        while not done.wait(2):
            loads.extend(Load(**load) for load in admin("GET", "/fleet")["replicas"] if load["sockets"])

    with ThreadPoolExecutor() as thread:
        thread.submit(watch)
        try:
            yield loads
        finally:
            done.set()


def _usual_engine(loads: list[Load]) -> Engine:
    """A shared machine's speed wanders, so one table would be of one moment."""
    seconds = {size: median(load.batch_ms[size] for load in loads) / 1000 for size in loads[0].batch_ms}
    return Engine(seconds, median(load.jitter for load in loads))


def _report(case: str, trials: Iterable[Trial]) -> int:
    done = list(trials)
    tried = [(t.robots, round(t.in_time, 3), round(t.worst_starved, 3), round(t.generator_lag_ms)) for t in done]
    print(json.dumps({"case": case, "robots": most_held(done), "tried": tried}), flush=True)
    return most_held(done)


def main() -> None:
    from baton_sim.demo import scratch_service

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=15, help="of each trial")
    seconds = parser.parse_args().seconds
    with scratch_service(policy_settings("demo")) as service, service.admin() as http:
        policy, url = service.policy(), service.settings.url
        scenes, steps = Scenes.load(policy, None), policy.executed_steps

        def admin(method: str, path: str, **options: Any) -> Any:
            return http.request(method, path, **options).raise_for_status().json()

        def baton(kinds: list[Kind], first: float, **options: Any) -> Iterator[Trial]:
            return measure.measured(admin, url, policy, kinds, scenes, seconds, round(first), 10**5, **options)

        with _peer(policy) as peer:
            alone = _report(
                "one at a time",
                search(
                    lambda n: asyncio.run(LiveFleet(peer, [None] * n, _REMOTE, scenes).run(steps, seconds)), 10, 1000
                ),
            )
        batched = _report("batched, first come first served", baton(_REMOTE, 4 * alone, sends_urgency=False))
        scheduled = _report("and scheduled", baton(_REMOTE, batched))
        with _watching(admin) as loads:
            held = _report("and ULAP at 0.75", baton(_ULAP, 3.6 * scheduled))
        _report("the same, simulated", measure.simulated(_usual_engine(loads), _ULAP, 1, seconds, 10**5))

        elastic = {"local_fraction": 0.75, "max_local_fraction": 0.95}
        kinds = [Kind(weight=9, schedule=Schedule(**elastic)), Kind(schedule=Schedule(**elastic, priority=100))]
        with measure.enrolled(admin, policy.name, kinds) as keys_for:
            fleet = LiveFleet(url, keys_for(2 * held).values(), kinds, scenes)
            trial = asyncio.run(fleet.run(steps, 2 * seconds))
        top = [robot for robot in fleet.robots if robot.kind.schedule.priority]
        figures = {"all": trial.model_dump(), "top": Trial.of(len(top), top, 2 * seconds).model_dump()}
        print(json.dumps({"case": "twice as many, with elastic budgets", **figures}))


if __name__ == "__main__":
    main()
