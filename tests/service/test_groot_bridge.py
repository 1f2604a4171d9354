"""The messages of GR00T's client, in both of its encodings."""

import contextlib
import io
from concurrent.futures import ThreadPoolExecutor

import msgpack
import msgpack_numpy
import numpy as np
import pytest
import zmq
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_allclose

from baton_client import Refusal
from baton_service.bridges.groot_messages import Exchange
from baton_service.bridges.opening import open_bridge
from baton_service.deploy.environment import free_port
from baton_service.engine.engine import Engine
from baton_service.errors import SetupError
from baton_service.settings import PolicySettings
from tests.network import Bridge, Replica
from tests.nvidia_checkpoints import (
    CASES,
    EXPECTED,
    FRAME_SIZE,
    STORED_STEPS,
    make_request,
    save_backbone,
    save_nvidia_checkpoint,
)
from tests.samples import PROMPT, eventually, observation


def npy(array):
    np.save(file := io.BytesIO(), array)
    return {"__ndarray_class__": True, "as_npy": file.getvalue()}


def from_npy(fields):
    return np.load(io.BytesIO(fields["as_npy"])) if "as_npy" in fields else fields


ENCODINGS = {"as_npy": (npy, from_npy), "msgpack-numpy": (msgpack_numpy.encode, msgpack_numpy.decode)}


def ask(port, endpoint, data=None, encoding="as_npy", **more):
    write, read = ENCODINGS[encoding]
    with zmq.Context.instance().socket(zmq.REQ) as socket:
        socket.rcvtimeo, socket.linger = 30_000, 0
        socket.connect(f"tcp://127.0.0.1:{port}")
        socket.send(msgpack.packb({"endpoint": endpoint, "data": data, **more}, default=write))
        return msgpack.unpackb(socket.recv(), object_hook=read)


def batch(*numbers, **changes):
    rows = [observation(number) for number in numbers]
    state = np.array([[row["state"]] for row in rows], np.float32)
    nested = {
        "video": {camera: np.array([[row["images"][camera]] for row in rows]) for camera in ("wrist", "scene")},
        "state": {"hand": state[..., 3:], "arm": state[..., :3]},
        "language": {"annotation.human.task_description": [[PROMPT]] * len(rows)},
    }
    return {"observation": nested | changes, "options": {"baton": {"seed": 5}}}


@pytest.fixture
def port(service):
    return service.settings.bridges.groot.port


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_several_clients_get_our_actions_in_their_own_encoding(port, client, enrol, encoding):
    asked = [((0,), enrol()[1]), ((1, 2), enrol()[1]), ((3, 4, 5), None), ((6,), None)]
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda a: ask(port, "get_action", batch(*a[0]), encoding, api_token=a[1]), asked))
    for (numbers, _), (action, info) in zip(asked, replies, strict=True):
        expected = [client.infer(observation(number, baton={"seed": 5}))["actions"] for number in numbers]
        assert (list(action), action["arm"].dtype, info) == (["arm", "hand"], np.float32, {})
        assert_allclose(np.concatenate([action["arm"], action["hand"]], 2), expected, atol=1e-4, rtol=0)


def test_a_simulators_flat_keys_get_flat_keys(port):
    nested = batch(0, 1)
    flat = {f"{kind}.{key}": held for kind in ("video", "state") for key, held in nested["observation"][kind].items()}
    flat["annotation.human.action.task_description"] = [PROMPT] * 2
    theirs, usual = (ask(port, "get_action", data)[0] for data in ({**nested, "observation": flat}, nested))
    assert list(theirs) == ["action.arm", "action.hand"]
    assert_allclose(theirs["action.arm"], usual["arm"], atol=1e-4)


def test_the_other_endpoints_answer_and_kill_is_refused(port):
    assert "error" in ask(port, "kill")
    assert (ask(port, "ping")["status"], ask(port, "reset", {"options": None})) == ("ok", {})
    config = {kind: said["as_json"] for kind, said in ask(port, "get_modality_config").items()}
    assert config["video"] == {"delta_indices": [0], "modality_keys": ["scene", "wrist"]}
    assert config["action"] == {"delta_indices": list(range(16)), "modality_keys": ["arm", "hand"]}


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("data", "error"),
    [
        (None, "data: expected a map"),
        (
            batch(0, video={"scene": np.zeros((1, 1, 8, 8, 3), "B")}),
            "video.wrist: expected a video, got only ['video.scene']",
        ),
        (batch(0, state={"arm": np.zeros((1, 1, 2)), "hand": 0}), "state.arm: expected 3 finite numbers"),
        (
            batch(0, state={"arm": np.array([{}]), "hand": 0}),
            "state.arm: expected 3 finite numbers, got an object array",
        ),
        (batch(0, 1, language={"task": [[PROMPT]]}), "prompt: expected a batch of 2"),
        (batch(0, language={"a": [["open"]], "b": [["shut"]]}), "language: expected one instruction"),
    ],
)
def test_a_bad_request_gets_a_named_error(port, data, error, encoding):
    assert error in ask(port, "get_action", data, encoding)["error"]


def test_a_token_is_a_robots_key_with_its_budget(port, admin, enrol):
    robot, key = enrol(calls_per_minute=0.1, burst=1)
    assert "arm" in ask(port, "get_action", batch(0), api_token=key)[0]
    assert ask(port, "get_action", batch(0), api_token=key)["error"].startswith("over_budget")
    admin.delete(f"/robots/{robot}").raise_for_status()
    eventually(lambda: ask(port, "ping", api_token=key).get("error", "").startswith("unauthorized"))


def test_beyond_loopback_it_needs_a_key_even_if_the_service_does_not(service, enrol, monkeypatch):
    bind = zmq.Socket.bind
    monkeypatch.setattr(zmq.Socket, "bind", lambda socket, at: bind(socket, at.replace("0.0.0.0", "127.0.0.1")))
    bridges = {"groot": {"host": "0.0.0.0", "port": (port := free_port())}}
    settings = type(service.settings)(**service.settings.model_dump() | {"bridges": bridges})
    with Bridge(settings, "groot"):
        for token in (None, "", " ", 0):
            assert ask(port, "get_modality_config", api_token=token)["error"].startswith("unauthorized")
        assert ask(port, "ping", api_token=enrol()[1])["status"] == "ok"
        with pytest.raises(SetupError, match="cannot listen"):
            open_bridge(settings, "groot")


@pytest.fixture(scope="module")
def libero_engine(tmp_path_factory):
    directory = tmp_path_factory.mktemp("libero")
    save_nvidia_checkpoint(directory, save_backbone(directory / "backbone"), **CASES["libero"])
    options = {"camera_size": FRAME_SIZE, "guidance": 0, "compile": False, "device": "cpu", "max_batch": 2}
    settings = PolicySettings(checkpoint=str(directory), **options)
    return Engine(settings), settings


@pytest.fixture
def call_libero_bridge(libero_engine, redis_server):
    """Returns a function that sends `make_request` to an endpoint, with the given `baton` options."""
    request, port = make_request(libero_engine[0].policy.spec), free_port()
    nested = {
        "video": {camera: image[None, None] for camera, image in zip(("wrist", "top"), request.images, strict=True)},
        "state": dict(zip(("arm", "gripper", "base"), np.split(request.state[None, None], [3, 4], 2), strict=True)),
        "language": {"annotation.instruction": [[request.prompt]]},
    }
    with (
        Replica(*libero_engine, redis_server.url, bridges={"groot": {"port": port}}) as replica,
        Bridge(replica.settings, "groot"),
    ):
        yield lambda endpoint, **options: ask(port, endpoint, {"observation": nested, "options": {"baton": options}})


def test_libero_gripper_opens_and_closes_as_with_nvidia_server(call_libero_bridge):
    action, _ = call_libero_bridge("get_action", seed=0)
    expected = np.array(EXPECTED["libero"]["actions"])
    assert_allclose(action["arm"][0, STORED_STEPS], expected[:, :3], atol=1e-4)
    assert_allclose(action["base"][0, STORED_STEPS], expected[:, 4:], atol=1e-4)
    assert action["gripper"][0, STORED_STEPS, 0].tolist() == (expected[:, 3] > 0.5).tolist()


@pytest.mark.parametrize("option", ["committed", "planned"])
def test_libero_gripper_is_continued_in_bridge_units(call_libero_bridge, option):
    for gripper in (0, 1):
        action, _ = call_libero_bridge("get_action", seed=0, **{option: [[0, 0, 0, gripper, 0]] * 5})
        assert action["gripper"][0, :2, 0].tolist() == [gripper] * 2


def test_modality_config_has_checkpoint_keys(call_libero_bridge):
    keys = {
        kind: entry["as_json"]["modality_keys"] for kind, entry in call_libero_bridge("get_modality_config").items()
    }
    groups = ["arm", "gripper", "base"]
    assert keys == {
        "video": ["wrist", "top"],
        "state": groups,
        "action": groups,
        "language": ["annotation.instruction"],
    }


@given(arrays.arrays(arrays.integer_dtypes() | arrays.floating_dtypes(), arrays.array_shapes(min_dims=0)), st.data())
def test_an_npy_file_is_read_whole_or_not_at_all(array, data):
    def read(file):
        return Exchange().read(msgpack.packb({"x": {"__ndarray_class__": True, "as_npy": file}}))["x"]

    whole = npy(array.T)["as_npy"]
    np.testing.assert_array_equal(read(whole), array.T, strict=True)
    with contextlib.suppress(Refusal):
        assert not isinstance(read(whole[: data.draw(st.integers(0, len(whole) - 1))]), np.ndarray)
