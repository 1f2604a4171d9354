"""Observation history through every protocol, on real sockets. The backend records the requests that reach it."""

import base64
import math

import numpy as np
import pytest
from lerobot.remote_inference import ProtocolError
from numpy.testing import assert_array_equal

from baton_client import Refusal, Robot
from baton_client.wire import pack
from baton_service.deploy.environment import free_port
from baton_service.engine.backend import Backend, Served
from baton_service.settings import PolicySettings
from baton_service.upstream.engine import Upstream
from baton_sim.capacity.scenes import Scenes
from baton_sim.evaluation.arm import Attempt
from baton_sim.evaluation.conditions import Condition
from baton_sim.evaluation.drivers import play
from tests.network import Bridge, Replica
from tests.samples import PROMPT, encoded, observation, plain_client, spec
from tests.service.test_groot_bridge import ask
from tests.service.test_lerobot_bridge import NAMES
from tests.service.test_lerobot_bridge import robot as lerobot_robot

OFFSETS = {"frame_offsets": [-15, 0], "state_offsets": [-2, -1, 0]}
DECLARED = {"name": "demo", "control_hz": 80, "joint_names": list(NAMES), "state_names": list(NAMES)}
FRAMES = np.random.default_rng(0).integers(0, 256, (2, 2, 64, 64, 3), np.uint8)  # (offset, camera, ...)
STATES = np.arange(12, dtype=np.float32).reshape(3, 4)


class RecordingBackend(Backend):
    max_batch = 2

    def __init__(self):
        self.policy = Served(spec(**OFFSETS, **DECLARED, state_parts={"arm": 3, "hand": 1}), None, len)
        self.requests = []

    def warm_up(self):
        pass

    def infer(self, requests):
        self.requests += requests
        return np.zeros((len(requests), 16, 4), np.float32)


class CountingEnvironment:
    """Each observation's pixels and state hold the number of steps taken."""

    prompt, max_steps = PROMPT, 50

    def reset(self, seed, attempt):
        self.step_count = 0

    def step(self, action):
        self.step_count += 1

    def position(self):
        return np.zeros(4, np.float32)

    def observe(self):
        frame = np.full((64, 64, 3), self.step_count, np.uint8)
        return {"images": {"scene": frame, "wrist": frame}, "state": [self.step_count] * 4}


@pytest.fixture
def replica(redis_server):
    bridges = {"groot": {"port": free_port()}, "lerobot": {"port": free_port(), "semantics": "demo-v1"}}
    settings = PolicySettings(checkpoint="unused", **DECLARED)
    with Replica(RecordingBackend(), settings, redis_server.url, bridges=bridges) as running:
        yield running


def make_call(convert=lambda frames: frames, **changes):
    images = {camera: convert(FRAMES[:, index]) for index, camera in enumerate(("scene", "wrist"))}
    return {"images": images, "state": STATES, "prompt": PROMPT, **changes}


def assert_request_is_time_major(request):
    assert_array_equal(request.images, FRAMES.reshape(4, 64, 64, 3))
    assert_array_equal(request.state, STATES)


@pytest.mark.parametrize(
    "call",
    [
        make_call(),
        make_call(list, state=STATES.tolist()),
        make_call(lambda frames: frames[None], state=STATES[None]),
        make_call(lambda frames: frames.transpose(0, 3, 1, 2).copy()),
        make_call(lambda frames: list(map(encoded, frames))),
        make_call(state={"arm": STATES[:, :3].copy(), "hand": STATES[:, 3:].copy()}),
    ],
)
def test_socket_accepts_each_form_of_history(replica, call):
    with plain_client(replica.url) as client:
        client.infer(call)
    assert_request_is_time_major(replica.engine.requests[-1])


def test_rest_accepts_history_as_json(replica):
    call = make_call(lambda frames: [base64.b64encode(encoded(f)).decode() for f in frames], state=STATES.tolist())
    with replica.http() as http:
        http.post("/v1/policies/demo/act", json=call).raise_for_status()
    assert_request_is_time_major(replica.engine.requests[-1])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (observation(), r"images\.scene: expected 2 frames, for the tick offsets \[-15, 0\], got uint8 of shape"),
        (make_call(lambda frames: encoded(frames[0])), r"images\.scene: expected 2 frames, .* upgrade baton-client"),
        (make_call(lambda frames: frames[:1].copy()), r"images\.scene: expected 2 frames"),
        (make_call(lambda frames: [*frames, frames[0]]), r"images\.scene: expected 2 frames"),
        (make_call(lambda frames: [frames[0], None]), r"images\.scene\.1: expected an image"),
        (make_call(lambda frames: [frames[0, :32], frames[1]]), r"images\.scene\.0: expected the size of the current"),
        (make_call(state=STATES[0]), r"state: expected 3 states, for the tick offsets \[-2, -1, 0\]"),
        (make_call(state=[0, 0, 0]), r"state: expected 3 states"),
        (make_call(state=[[0] * 4, [math.nan] * 4, [0] * 4]), r"state\.1: expected 4 finite numbers"),
    ],
)
def test_call_without_whole_history_names_the_field(replica, call, error):
    with plain_client(replica.url) as client, pytest.raises(RuntimeError, match=f"^invalid: {error}"):
        client.infer(call)


def test_groot_bridge_advertises_offsets(replica):
    with Bridge(replica.settings, "groot"):
        config = ask(replica.settings.bridges.groot.port, "get_modality_config")
    assert [config[kind]["as_json"]["delta_indices"] for kind in ("video", "state")] == list(OFFSETS.values())


@pytest.mark.parametrize("batch_size", [1, 2])
def test_groot_bridge_carries_time_axis(replica, batch_size):
    frames, states = np.stack([FRAMES] * batch_size), np.stack([STATES] * batch_size)
    sent = {
        "video": {"scene": frames[:, :, 0], "wrist": frames[:, :, 1]},
        "state": {"arm": states[..., :3], "hand": states[..., 3:]},
        "language": {"task": [[PROMPT]] * batch_size},
    }
    with Bridge(replica.settings, "groot"):
        actions, _ = ask(replica.settings.bridges.groot.port, "get_action", {"observation": sent})
    assert len(actions["action"]) == batch_size
    for request in replica.engine.requests[-batch_size:]:
        assert_request_is_time_major(request)


def test_lerobot_bridge_rejects_at_admission(replica):
    error = r"tick offsets \[-15, -2, -1\], which LeRobot's client does not send"
    with Bridge(replica.settings, "lerobot"), pytest.raises(ProtocolError, match=error):
        lerobot_robot(replica.settings.bridges.lerobot.port).__enter__()


def test_upstream_policy_forwards_history(replica):
    shapes = replica.engine.policy.spec.model_dump(include={"cameras", "state_dim", "action_dim", "horizon"})
    settings = PolicySettings(upstream={"url": replica.url, "model": "v1", **shapes, **OFFSETS})
    upstream = Upstream(settings, settings.upstream)
    upstream.warm_up()
    with plain_client(replica.url) as client:
        client.infer(make_call())
    assert not isinstance(upstream.infer(replica.engine.requests[-1:])[0], Refusal)
    assert_request_is_time_major(replica.engine.requests[-1])


def test_capacity_and_load_test_calls_are_accepted(replica):
    body = pack(Scenes.load(replica.engine.policy.spec, None).observations[0])
    with replica.http() as http:
        reply = http.post("/v1/policies/demo/act", content=body, headers={"content-type": "application/msgpack"})
    assert reply.status_code == 200


@pytest.mark.parametrize("fields", [{}, {"delay": 3}, {"method": "longer", "local_fraction": 0.25}])
def test_evaluation_sends_the_observations_at_the_offsets(replica, fields):
    replica.engine.requests.clear()
    with Robot(replica.url, stepped=True, jpeg_quality=None, timeout_s=20) as robot:
        play(robot, Condition(guidance=0, **fields), Attempt(CountingEnvironment(), 0, 0))
    assert len(replica.engine.requests) >= 5
    for request in replica.engine.requests:
        tick = request.state[-1, 0]
        assert [image[0, 0, 0] for image in request.images] == [max(tick - 15, 0)] * 2 + [tick] * 2
        assert request.state[:, 0].tolist() == [max(tick + offset, 0) for offset in OFFSETS["state_offsets"]]
