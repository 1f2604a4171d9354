"""The chart's `serveConfigV2`, deployed on a local Ray."""

import asyncio
import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import pytest

from baton_client import Predictor, Refusal, Robot, RobotStop
from baton_client.address import Address
from baton_client.link import Link
from baton_service.demo import POLICY, PREDICTOR
from baton_service.deploy.environment import free_port
from tests.checkpoints import edit_tensors
from tests.helm.chart import DEMO, render, serve_config
from tests.helm.local_ray import local_ray
from tests.samples import PROMPT, eventually, observation, plain_client


def values(**policy):
    return DEMO | {"policies": {"demo": DEMO["policies"]["demo"] | policy}}


@pytest.fixture
def ray(redis_server, tmp_path):
    with local_ray(redis_server.url, tmp_path) as running:
        yield running


def is_ready(ray, count=1):
    with contextlib.suppress(httpx.HTTPError):
        serving = [load for load in ray.replicas() if not load["draining"]]
        return len(serving) == count and ray.admin.get(f"{ray.url}/readyz").is_success
    return False


def enrol(ray, count, **schedule):
    site = {"fleet": schedule, "robots": dict.fromkeys(f"arm-{number}" for number in range(count))}
    return list(ray.admin.post("/site", json=site).raise_for_status().json()["keys"].values())


def test_it_serves_a_robot_and_a_new_policy_restarts_nothing(ray, service):
    quick = values(compile=False, max_batch=2) | {"bridges": {"lerobot": {"semantics": "v1", "port": free_port()}}}
    ray.apply(serve_config(quick))
    eventually(lambda: is_ready(ray) and ray.admin.get("/robots/lerobot").is_success, 180)
    (key,), (before,) = enrol(ray, 1), ray.replicas()
    with pytest.raises(Refusal, match="Api-Key"):
        Robot(ray.url)
    with Robot(ray.url, key, timeout_s=30) as robot, Robot(service.settings.url, timeout_s=30) as usual:
        ours, expected = (each.infer(observation(), PROMPT, seed=1) for each in (robot, usual))
        np.testing.assert_allclose(ours, expected, atol=1e-4)
        (test,) = render(quick, "Pod")
        variables = {
            "BATON_URL": ray.url,
            "BATON_ADMIN_TOKEN": "admin",
            "PATH": f"{Path(sys.executable).parent}:{os.defpath}",
        }
        subprocess.check_call(test["spec"]["containers"][0]["command"], env=variables)

        shapes = {"cameras": {"scene": [64, 64], "wrist": [64, 64]}, "state_dim": 4, "action_dim": 4, "horizon": 16}
        upstream = {"url": service.settings.url.replace("http", "ws"), "model": "demo", **shapes}
        ray.apply(
            serve_config(
                quick | {"policies": quick["policies"] | {"far": {"upstream": upstream}}, "defaultPolicy": "demo"}
            )
        )

        def lists_both():
            assert robot.infer(observation(), PROMPT).any()
            reply = ray.admin.get(f"{ray.url}/v1/policies")  # Serve takes a replica off its list while it is told
            return reply.status_code != 503 and len(reply.raise_for_status().json()["policies"]) == 2

        eventually(lists_both, 60)
        eventually(lambda: ray.admin.get(f"{ray.url}/v1/policies/far/docs").is_success, 30)
        with plain_client(f"{ray.url}/v1/policies/far/stream", "cell-key") as far:
            assert far.infer(observation())["actions"].shape == (16, 4)
        eventually(lambda: ray.admin.get("/fleet").is_success, 30)
        assert before["id"] in [load["id"] for load in ray.replicas() if not load["draining"]]
    assert httpx.get(f"{ray.url}/-/healthz", trust_env=False).is_success  # the workers' readiness probe
    assert httpx.get(f"{ray.url}/metrics", trust_env=False).status_code == 401
    events = [json.loads(line) for line in (ray.folder / "events").read_text().splitlines()]
    assert {"message": "connected", "robot": "arm-0", "policy": "demo"}.items() <= next(
        e for e in events if e.get("robot")
    ).items()


@contextlib.contextmanager
def working(url, keys, predictor):
    """Real robots at 20 Hz, in episodes of ten seconds. Gives each one's fingerprints and stops, as they come."""
    ending, found = threading.Event(), [{"fingerprints": [], "stops": [], "ticks": 0} for _ in keys]
    scenes = [observation(number) for number in range(7)]

    def work(key, seen):
        with Robot(url, key, control_hz=20, predictor=predictor) as robot:
            while not ending.is_set():
                with robot.episode(PROMPT):
                    seen["fingerprints"].append(robot.policy.fingerprint)
                    for tick in range(200):
                        try:
                            robot.act(scenes[tick % len(scenes)])
                        except RobotStop as stop:
                            seen["stops"].append(str(stop))
                        seen["ticks"] += 1
                        if ending.wait(0.05):
                            break

    with ThreadPoolExecutor(len(keys)) as threads:
        runs = [threads.submit(work, key, seen) for key, seen in zip(keys, found, strict=True)]
        try:
            yield found
        finally:
            ending.set()
    for run in runs:
        run.result()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_rolling_updates_of_two_replicas_starve_no_robot(ray, tmp_path):
    def update(**policy):
        old = {load["id"] for load in ray.replicas()}
        ray.apply(serve_config(values(replicas=2, **declared, **policy)))
        eventually(
            lambda: not time.sleep(0.5) and is_ready(ray, 2) and not old & {r["id"] for r in ray.replicas()}, 400
        )

    names = ["x", "y", "z", "gripper"]
    declared = {"control_hz": 80, "joint_names": names, "state_names": names, "action_type": "delta"}
    retrained = shutil.copytree(POLICY, tmp_path / "retrained")
    edit_tensors(retrained, "model.safetensors", lambda weights: {name: w * 1.001 for name, w in weights.items()})
    update()
    with working(ray.url, enrol(ray, 12, local_fraction=0.75), Predictor(PREDICTOR)) as robots:
        update(guidance=1)
        assert all(len(set(robot["fingerprints"])) == 1 for robot in robots)
        update(checkpoint=str(retrained))
        eventually(lambda: all(robot["fingerprints"][-1] != robot["fingerprints"][0] for robot in robots), 30)
    print(f"{sum(robot['ticks'] for robot in robots)} ticks")
    assert [stop for robot in robots for stop in robot["stops"]] == []


@pytest.mark.slow
def test_a_thousand_robots_are_back_soon_after_their_replica_restarts(ray, caplog):
    async def until(condition, seconds):
        async with asyncio.timeout(seconds):
            while not await asyncio.to_thread(condition):  # noqa: ASYNC110
                await asyncio.sleep(0.1)

    async def each_calls(links):
        """In twenty seconds."""

        async def call(number, link):
            await asyncio.sleep(number / 50)
            return (await link.call(observation(), {}, 10))["actions"].shape

        assert set(await asyncio.gather(*map(call, range(len(links)), links))) == {(16, 4)}

    async def run(links):
        await asyncio.gather(*(link.open() for link in links))
        await each_calls(links)
        assert [load["sockets"] for load in ray.replicas()] == [1000]
        (replica,) = ray.processes("PolicyReplica")
        replica.kill()
        await until(lambda: all(link.trouble for link in links), 10)
        await until(
            lambda: not all(link.trouble for link in links) or ray.admin.get(f"{ray.url}/readyz").is_success, 180
        )
        ready_at = time.monotonic()
        await until(lambda: not any(link.trouble for link in links), 10)
        print(f"back in {time.monotonic() - ready_at:.1f} s")
        await each_calls(links)
        await asyncio.gather(*(link.close() for link in links))

    caplog.set_level("ERROR", "baton_client")
    ray.apply(serve_config(values()))
    eventually(lambda: is_ready(ray), 120)
    asyncio.run(run([Link(Address(ray.url, key, rate=0.4)) for key in enrol(ray, 1000)]))
