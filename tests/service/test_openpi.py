"""openpi's own client, and the keys of its examples."""

import time
from concurrent.futures import ThreadPoolExecutor, wait

import anyio
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from openpi_client.action_chunk_broker import ActionChunkBroker
from openpi_client.websocket_client_policy import WebsocketClientPolicy

from baton_client import Refusal, Robot
from baton_service.api.observations import Reader
from baton_service.engine.backend import Served
from baton_service.errors import SetupError
from baton_service.mapping import KeyMapping
from baton_service.settings import PolicySettings
from tests.network import DEMO, Replica, demo_engine
from tests.samples import PROMPT, encoded, eventually, observation, spec

A, B, C = np.random.default_rng(0).integers(0, 256, (3, 24, 32, 3), np.uint8)
JOINTS = np.linspace(0, 1, 14)


@pytest.fixture
def stock():
    clients = []

    def connect(port, key=None):
        clients.append(WebsocketClientPolicy("127.0.0.1", port, api_key=key))
        return clients[-1]

    yield connect
    for client in clients:
        client._ws.close()


def ours(url, message, seed):
    with Robot(url, jpeg_quality=None, stepped=True, timeout_s=30) as robot:
        return robot.infer(message, PROMPT, seed=seed)


def test_stock_clients_and_their_brokers_share_batches_and_get_our_actions(service, stock, enrol):
    def drive(number):
        broker = ActionChunkBroker(stock(service.settings.port, keys[number]), action_horizon=8)
        return [broker.infer(observation(number, baton={"seed": number})) for _ in range(80)]

    keys = [enrol()[1] for _ in range(6)]
    with ThreadPoolExecutor(6) as threads:
        runs = list(threads.map(drive, range(6)))
    for number, steps in enumerate(runs):
        expected = ours(service.settings.url, observation(number), number)[:8]
        assert_allclose([step["actions"] for step in steps], np.tile(expected, (10, 1)), atol=1e-4, rtol=0)
    assert max(step["policy_timing"]["batch_size"] for steps in runs for step in steps) > 1


def test_the_stock_client_raises_our_errors_and_goes_on(service, stock):
    client = stock(service.settings.port)
    with pytest.raises(RuntimeError, match="invalid: state: expected 4 finite numbers"):
        client.infer(observation(state=np.zeros(8)))
    assert client.infer(observation())["actions"].shape == (16, 4)


def test_a_call_over_budget_waits(service, stock, admin, enrol):
    robot, key = enrol(calls_per_minute=120, burst=1)
    client, started = stock(service.settings.port, key), time.monotonic()
    assert [client.infer(observation())["actions"].shape for _ in range(3)] == [(16, 4)] * 3
    assert time.monotonic() - started >= 0.95
    eventually(lambda: admin.get(f"/robots/{robot}").json()["calls"] == 3)
    status = admin.get(f"/robots/{robot}").json()
    assert status["delayed_calls"] >= 1
    assert not status["refusals"]


@pytest.mark.parametrize(("change", "ending"), [({"calls_per_minute": 600}, "actions"), ({"paused": True}, "paused")])
def test_a_waiting_call_meets_a_new_budget_or_a_pause(service, stock, admin, enrol, change, ending):
    robot, key = enrol(calls_per_minute=0.01, burst=1)
    (client := stock(service.settings.port, key)).infer(observation())
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(client.infer, observation())
        assert not wait([waiting], 0.3).done
        admin.patch(f"/robots/{robot}/schedule", json=change).raise_for_status()
        assert ending in str(waiting.exception(10) or waiting.result())


def test_stock_clients_that_share_a_key_take_turns(service, stock, enrol):
    _, key = enrol()
    clients = [stock(service.settings.port, key) for _ in range(3)]
    with ThreadPoolExecutor(3) as threads:
        runs = threads.map(lambda client: [client.infer(observation())["actions"].shape for _ in range(10)], clients)
        assert list(runs) == [[(16, 4)] * 10] * 3


def test_a_declared_mapping_serves_stock_clients_and_leaves_ours_alone(redis_server, stock):
    mapping = {
        "cameras": {"scene": {"key": "obs/front", "rotate": 90, "colour_order": "BGRA"}, "wrist": {"mirror": True}},
        "state": ["obs/tip", "obs/grip"],
        "default_prompt": PROMPT,
        "reply_steps": 10,
        "greeting": {"reset_pose": [0, 1.5]},
    }
    clean = observation(size=(48, 64))
    scene, wrist = clean["images"].values()
    lying = np.rot90(np.dstack([scene[..., ::-1], np.full((48, 64), 255, np.uint8)]))
    theirs = {
        "obs": {"front": lying, "tip": clean["state"][:3]},
        "obs/grip": clean["state"][3],
        "wrist": wrist[:, ::-1],
    }
    policy = PolicySettings(**DEMO.model_dump() | {"mapping": mapping})
    with Replica(demo_engine(), policy, redis_server.url) as replica:
        client, expected = stock(replica.port), ours(replica.url, clean, 1)
        assert client.get_server_metadata()["reset_pose"] == [0, 1.5]
        assert expected.shape == (16, 4)
        assert_array_equal(client.infer({**theirs, "baton": {"seed": 1}})["actions"], expected[:10])
        as_file = {**theirs, "obs": {**theirs["obs"], "front": encoded(lying[..., [2, 1, 0, 3]])}, "baton": {"seed": 1}}
        assert_array_equal(client.infer(as_file)["actions"], expected[:10])
        with pytest.raises(RuntimeError, match=r"obs/tip \+ obs/grip: expected 4 numbers in all, got 3 \+ 2"):
            client.infer({**theirs, "obs/grip": [0, 1]})
        with pytest.raises(RuntimeError, match=r"obs.front: expected an image of shape \(height, width, 4\)"):
            client.infer({**theirs, "obs": {**theirs["obs"], "front": scene}})


def reader(mapping, cameras, state_dim=8, **more):
    policy = spec(cameras=dict.fromkeys(cameras, (24, 32)), state_dim=state_dim, **more)
    return Reader(Served(policy, None, len), KeyMapping(**mapping))


LIBERO = {"observation/image": A, "observation/wrist_image": B, "observation/state": JOINTS[:8], "prompt": PROMPT}
DROID = {
    "observation/exterior_image_1_left": A,
    "observation/wrist_image_left": B,
    "observation/joint_position": JOINTS[:7],
    "observation/gripper_position": JOINTS[7:8],
    "prompt": PROMPT,
}
_ALOHA_CAMERAS = {"cam_low": 255 - A, "cam_right_wrist": C, "cam_left_wrist": B, "cam_high": A}
ALOHA = {"state": JOINTS, "images": {camera: image.transpose(2, 0, 1) for camera, image in _ALOHA_CAMERAS.items()}}


@pytest.mark.parametrize(
    ("like", "message", "cameras"),
    [
        ("libero", LIBERO, ["image", "image2"]),
        ("libero", LIBERO, ["image", "wrist_image"]),
        ("droid", DROID, ["exterior_image_1_left", "wrist_image_left"]),
        ("DROID", DROID, ["base_0_rgb", "left_wrist_0_rgb"]),
        ("aloha", ALOHA, ["cam_high", "cam_left_wrist", "cam_right_wrist"]),
        ("aloha", ALOHA, ["base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"]),
    ],
)
def test_a_preset_reads_its_example(like, message, cameras):
    size = 14 if like == "aloha" else 8
    read = anyio.run(reader({"like": like, "default_prompt": PROMPT}, cameras, size).read, message)
    assert_array_equal(read.images, [A, B, C][: len(cameras)])
    assert_array_equal(read.state, JOINTS[:size].astype("f"))
    assert read.prompt == PROMPT


def test_a_preset_never_guesses_a_camera():
    with pytest.raises(SetupError, match=r"mapping\.cameras\.camera1: expected one of \['observation/image'"):
        reader({"like": "libero"}, ["camera1", "image2"])
    with pytest.raises(SetupError, match=r"mapping\.cameras: expected the policy's cameras"):
        reader({"cameras": {"imgae": "front"}}, ["image"])
    swapped = reader({"like": "libero", "cameras": {"image": "observation/wrist_image"}}, ["image"])
    assert_array_equal(anyio.run(swapped.read, LIBERO).images, [B])
    with pytest.raises(Refusal, match=r"expected the cameras \['observation/image', 'observation/wrist_image'\]"):
        anyio.run(reader({"like": "libero"}, ["image", "image2"]).read, DROID)


def test_a_state_may_come_by_name_or_as_one_number():
    named = reader({}, ["image"], 2, state_names=["pan.pos", "lift.pos"])
    assert anyio.run(named.read, {"image": A, "lift.pos": 2, "pan.pos": 1, "task": PROMPT}).state.tolist() == [1, 2]
    assert anyio.run(reader({}, ["image"], 1).read, {"image": A, "state": 0.5, "task": PROMPT}).state.tolist() == [0.5]
