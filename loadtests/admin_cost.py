"""What the admin API and the allocator take for 1,000 and 10,000 robots.

    python loadtests/admin_cost.py

Each robot has a full risk history. It prints one JSON line of seconds for each size. `raw_read` is a peer: one
pipelined HGETALL of every robot, straight from Redis.
"""

import functools
import json
import os
import random
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path

import psutil
import redis

from baton_client import Schedule
from baton_client.messages import Urgency
from baton_fleet import store
from baton_fleet.floor import Floor
from baton_fleet.latency import LatencyTable
from baton_fleet.queue import DeadlineQueue
from baton_service.demo import policy_settings
from baton_service.deploy.launcher import Service
from baton_sim.demo import scratch_service


def _seconds(work: Callable[[], object], repeat: int = 3) -> float:
    return round(min(timeit.repeat(work, number=1, repeat=repeat)), 4)


def _allocation(count: int) -> dict[str, float]:
    """At twice the capacity."""
    floor, rng = Floor(DeadlineQueue(LatencyTable({1: 2 / count}))), random.Random(0)

    def connect(robot: int) -> None:
        seat = floor.sit(robot, Schedule(max_local_fraction=0.9, priority=rng.randrange(3)), 0, 1)
        seat.saw_risk(rng.random())
        floor.call(seat, Urgency(), 0)

    for robot in range(count - 1):
        connect(robot)
    return {"admit_one": _seconds(lambda: connect(count), 1), "allocate": _seconds(lambda: floor.review(0))}


def _admin(service: Service, raw: redis.Redis, count: int) -> dict[str, float]:
    ids = [f"arm-{number:05}" for number in range(count)]
    environment = {**os.environ, "BATON_URL": service.settings.url, "BATON_DATA_DIR": str(service.settings.data_dir)}
    command = [Path(sys.executable).with_name("baton"), "robots", "list"]

    def read_raw() -> None:
        pipeline = raw.pipeline(transaction=False)
        for robot in ids:
            pipeline.hgetall(store.ROBOT + robot)
        pipeline.execute()

    with service.admin() as admin:
        admin.timeout = 120
        site = {"groups": {"line": {"local_fraction": 0.5}}, "robots": {robot: {"group": "line"} for robot in ids}}
        figures = {"apply": _seconds(lambda: admin.post("/site", json=site).raise_for_status(), 1)}
        for robot in ids:
            raw.rpush(store.RISKS + robot, *[0.123] * store.RECENT_RISKS)
        paths = {
            "page_of_100": "/robots?limit=100",
            "list": "/robots?risks=false",
            "with_risks": "/robots",
            "export": "/site",
        }
        for name, path in paths.items():
            figures[name] = _seconds(lambda path=path: admin.get(path).raise_for_status())  # type: ignore[misc]
        figures["command"] = _seconds(functools.partial(subprocess.check_output, command, env=environment))
        figures["raw_read"] = _seconds(read_raw)
        admin.post("/site?prune=true", json={}).raise_for_status()
    return figures


def main() -> None:
    with scratch_service(policy_settings("demo", compile=False)) as service:
        raw = redis.Redis(unix_socket_path=psutil.Process(service.node.pid).environ()["HOME"] + "/redis.sock")
        for count in (1000, 10_000):
            print(json.dumps({"robots": count, **_admin(service, raw, count), **_allocation(count)}), flush=True)


if __name__ == "__main__":
    main()
