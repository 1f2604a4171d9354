"""LeRobot's own remote client, and its `lerobot-rollout`."""

import contextlib
import copy
import io
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zenoh
from lerobot.inference.contracts import ExecutionMode, ObservationSnapshot
from lerobot.inference.factory import RemoteInferenceConfig
from lerobot.remote_inference import ProtocolError, RemoteClient
from lerobot.utils.feature_spec import FeatureSpec
from numpy.testing import assert_allclose
from PIL import Image

from baton_service.bridges.opening import open_bridge
from baton_service.deploy.environment import free_port
from baton_service.engine.engine import Engine
from baton_service.errors import SetupError
from baton_service.settings import PolicySettings, ServiceSettings
from tests.network import DEMO, Bridge, Replica, demo_engine
from tests.samples import PROMPT, eventually, observation

NAMES = ("x", "y", "z", "gripper")


@contextlib.contextmanager
def robot(port, **options):
    config = RemoteInferenceConfig(endpoint=f"tcp/127.0.0.1:{port}", deployment="demo", semantics="demo-v1", **options)
    cameras = [
        FeatureSpec(f"observation.images.{c}", (64, 64, 3), "uint8", "rgb", (), "demo-v1") for c in ("scene", "wrist")
    ]
    state, action = (
        FeatureSpec(name, (4,), "float32", "tensor", NAMES, "demo-v1") for name in ("observation.state", "action")
    )
    with contextlib.closing(RemoteClient.connect(config)) as client:
        client.admit(
            features=(state, *cameras),
            action_feature=action,
            semantics="demo-v1",
            action_interval=1 / 80,
            mode=config.mode,
        )
        yield client


def infer(client, number=0, task=PROMPT, left=None, delay=0):
    seen = observation(number)
    features = {f"observation.images.{camera}": image for camera, image in seen["images"].items()}
    features["observation.state"] = seen["state"].astype("f")
    request = SimpleNamespace(
        observation=ObservationSnapshot(features, time.monotonic(), task, 0, "seen", 0),
        continuation=SimpleNamespace(model_actions=left, canonical_actions=left, cursor=0),
        request_id=os.urandom(8).hex(),
        generation=client.generation,
        mode=ExecutionMode(client.config.mode),
        delay=delay,
    )
    return client.infer(request).canonical_actions.numpy()


@pytest.fixture
def port(service):
    return service.settings.bridges.lerobot.port


@pytest.fixture
def keyed(redis_server):
    """A bridge that calls under a key, as it must when the service is beyond loopback."""
    quick = copy.copy(demo_engine())  # so that there is room on any machine
    quick.infer = lambda requests: np.zeros((len(requests), 16, 4), np.float32)

    @contextlib.contextmanager
    def start(schedule, **bridge):
        with Replica(quick, DEMO, redis_server.url) as first:
            key = first.enrol("cell", **schedule)
        bridges = {"lerobot": {"host": "127.0.0.1", "port": free_port(), "semantics": "demo-v1", "key": key, **bridge}}
        with Replica(quick, DEMO, redis_server.url, "0.0.0.0", bridges=bridges) as replica:
            with Bridge(replica.settings, "lerobot"), replica.http(admin=True) as admin:
                yield bridges["lerobot"]["port"], admin

    return start


def test_several_robots_at_once_get_our_actions(port, client):
    def drive(number):
        with robot(port, chunk_merge=("aligned", "append")[number % 2]) as remote:
            first = infer(remote, number)
            remote.control("reset", 1)
            return [first, *(infer(remote, number) for _ in range(4))]

    with ThreadPoolExecutor(3) as threads:
        for number, chunks in enumerate(threads.map(drive, range(3))):
            expected = client.infer(observation(number, baton={"seed": 7}))["actions"][:8]
            assert_allclose(chunks, [expected] * 5, atol=1e-4, rtol=0)


def test_jpegs_and_real_time_chunking_pass_through(port, client):
    def jpeg(image):
        Image.fromarray(image).save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue()

    left = client.infer(observation(1))["actions"][10:].copy()
    message = observation(baton={"seed": 7, "committed": left[:2], "planned": left[2:]})
    expected = client.infer({**message, "images": {camera: jpeg(image) for camera, image in message["images"].items()}})
    with robot(port, encoding="jpeg", mode="rtc_guided") as remote:
        assert_allclose(infer(remote, left=torch.from_numpy(left), delay=2), expected["actions"], atol=1e-4, rtol=0)
        with pytest.raises(ProtocolError, match="task: expected the task, as text, got ''"):
            infer(remote, task="")


def test_robots_under_the_bridges_key_share_its_budget_and_none_replaces_another(keyed):
    with keyed({"calls_per_minute": 600, "burst": 6}, max_robots=6) as (port, admin), contextlib.ExitStack() as robots:
        admin.patch("/robots/cell/schedule", json={"paused": True}).raise_for_status()
        with pytest.raises(ProtocolError, match="paused"), robot(port):
            pass
        admin.patch("/robots/cell/schedule", json={"paused": False}).raise_for_status()
        remotes = [robots.enter_context(robot(port)) for _ in range(6)]
        with ThreadPoolExecutor(6) as threads:
            assert all(threads.map(lambda remote: [infer(remote) for _ in range(4)], remotes))
        eventually(lambda: admin.get("/robots/cell").json()["calls"] == 24)
        eventually(lambda: admin.get("/robots/cell").json()["connected"])
        with pytest.raises(ProtocolError, match="overloaded: the bridge has 6 robots"), robot(port):
            pass


def test_a_robot_that_vanishes_gives_up_its_room(keyed, monkeypatch):
    monkeypatch.setattr("baton_service.bridges.lerobot.ABSENT_S", 0.5)
    with keyed({}) as (port, admin), robot(port) as remote:
        time.sleep(1)
        assert infer(remote).shape == (8, 4)
        eventually(lambda: admin.get("/fleet").json()["connected"] == 1)
        remote.session_id = ""  # so that it does not say goodbye
        remote.transport.close()
        eventually(lambda: admin.get("/fleet").json()["connected"] == 0)


def test_beyond_loopback_it_needs_passwords_and_they_keep_strangers_out(service, tmp_path, monkeypatch):
    def settings(**bridge):
        bridges = {"lerobot": {"host": "0.0.0.0", "port": port, "semantics": "demo-v1", **bridge}}
        return ServiceSettings(**service.settings.model_dump() | {"bridges": bridges})

    def config(name, **passwords):
        (tmp_path / name).write_text(json.dumps({"transport": {"auth": {"usrpwd": passwords}}}))
        return str(tmp_path / name)

    def on_loopback(config, usual=zenoh.open):
        config.insert_json5("listen/endpoints", config.get_json("listen/endpoints").replace("0.0.0.0", "127.0.0.1"))
        return usual(config)

    port = free_port()
    monkeypatch.setattr(zenoh, "open", on_loopback)
    for unsafe in ({}, {"zenoh_config": config("own.json", user="arm", password="secret")}):
        with pytest.raises(SetupError, match="expected passwords or mutual TLS"):
            open_bridge(settings(**unsafe), "lerobot")
    (tmp_path / "users").write_text("arm:secret\n")
    with Bridge(settings(zenoh_config=config("bridge.json", dictionary_file=str(tmp_path / "users"))), "lerobot"):
        with robot(port, zenoh_config_path=config("arm.json", user="arm", password="secret")) as remote:
            assert infer(remote).shape == (8, 4)
        for stranger in (None, config("stranger.json", user="arm", password="guess")):
            with (
                pytest.raises((ConnectionError, TimeoutError)),
                robot(port, zenoh_config_path=stranger, handshake_timeout_s=0.5),
            ):
                pass


def test_the_bridge_needs_what_the_client_compares():
    with pytest.raises(ValueError, match=r"policies\.default\.control_hz: LeRobot's client expects a value"):
        ServiceSettings(policy=PolicySettings(checkpoint="x"), bridges={"lerobot": {"semantics": "v1"}})


@pytest.mark.slow
def test_lerobot_rollout_drives_two_simulated_robots(redis_server):
    names = {
        "state_names": ["eef.x", "eef.y", "eef.z", "gripper.opening"],
        "joint_names": ["eef.delta.x", "eef.delta.y", "eef.delta.z", "gripper.command"],
    }
    policy = DEMO.model_copy(update={"cameras": {"image": "scene"}, "optional_cameras": ["wrist"], **names})
    bridge = {"port": free_port(), "semantics": "metaworld-delta-v1", "cameras": {"image": (480, 480)}}
    command = [
        *(sys.executable, "-m", "lerobot.scripts.lerobot_rollout", "--strategy.type=base", "--fps=80", "--duration=4"),
        *("--robot.type=sim", "--robot.env.type=metaworld", "--robot.env.task=drawer-open-v3", f"--task={PROMPT}"),
        *("--inference.type=remote", "--inference.deployment=demo", "--inference.semantics=metaworld-delta-v1"),
        f"--inference.endpoint=tcp/127.0.0.1:{bridge['port']}",
    ]
    engine, states = Engine(policy), set()
    infer_batch = engine.infer
    engine.infer = lambda requests: states.update(r.state.tobytes() for r in requests) or infer_batch(requests)
    with Replica(engine, policy, redis_server.url, bridges={"lerobot": bridge}) as replica:
        with Bridge(replica.settings, "lerobot"):
            rollouts = [subprocess.Popen(command, env=os.environ | {"MUJOCO_GL": "egl"}) for _ in range(2)]
            assert [rollout.wait(180) for rollout in rollouts] == [0, 0]
    assert len(states) > 6  # the arms moved
