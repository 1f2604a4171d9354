"""Policies on other servers. The stand-ins reply in the shapes of openpi's, SGLang's and vLLM-Omni's."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from openpi_client import msgpack_numpy
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from baton_client import Refusal, Robot
from baton_service.engine.request import Request
from baton_service.errors import SetupError
from baton_service.settings import PolicySettings
from baton_service.upstream.engine import Upstream
from tests.network import Replica
from tests.samples import PROMPT, observation

CHUNK = np.arange(24, dtype=np.float32).reshape(6, 4)
SHAPES = {"cameras": {"scene": (64, 64), "wrist": (64, 64)}, "state_dim": 4, "action_dim": 4, "horizon": 6}


@contextlib.contextmanager
def server(answer):
    """`answer` gets the observation and the socket. Text goes as text."""

    def converse(socket):
        with contextlib.suppress(ConnectionClosed):
            socket.send(msgpack_numpy.packb({}))
            for message in socket:
                reply = answer(msgpack_numpy.unpackb(message), socket)
                socket.send(reply if isinstance(reply, str) else msgpack_numpy.packb(reply))

    with serve(converse, "127.0.0.1", 0, max_size=None) as running:
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield f"ws://127.0.0.1:{running.socket.getsockname()[1]}"


def engine(url, declared=(), **upstream):
    settings = PolicySettings(upstream={"url": url, "model": "v1", **SHAPES, **upstream}, **dict(declared))
    return Upstream(settings, settings.upstream), settings


def request(number=0, cameras=2, size=4):
    images = np.random.default_rng(number).integers(0, 256, (cameras, 16, 24, 3), np.uint8)
    return Request(list(images), np.arange(size, dtype="f") + number, PROMPT)


@pytest.mark.parametrize(
    ("reply", "upstream"),
    [
        ({"actions": CHUNK.astype(float), "policy_timing": {}}, {}),
        ({"actions": CHUNK.tolist()}, {}),
        (CHUNK[None], {}),
        (np.vstack([CHUNK, CHUNK]), {}),
        (np.pad(CHUNK, [(0, 0), (0, 28)]), {"padded_action_dim": 32}),
        ({"hand": CHUNK[None, :, 3:], "arm": CHUNK[None, :, :3]}, {}),
    ],
)
def test_each_shape_of_reply_gives_the_chunk(reply, upstream):
    with server(lambda *_: reply) as url:
        assert_array_equal(
            engine(url, {"action_parts": {"arm": 3, "hand": 1}}, **upstream)[0].infer([request()]), [CHUNK]
        )


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ('Traceback (most recent call last):\n  File "/secret.py"\nKeyError: 3\n', "said: KeyError: 3"),
        ({"error": "too late", "error_type": "deadline_expired"}, "said: too late"),
        ({"type": "error", "message": "Internal inference error"}, "said: Internal inference error"),
        ({"actions": CHUNK[:5]}, "got 5 steps"),
        ({"actions": np.zeros((6, 32))}, "got float32 of shape (6, 32)"),
        ({"status": "ok"}, "got a map of ['status']; see action_parts"),
    ],
)
def test_each_shape_of_error_fails_that_call_alone(reply, error):
    with server(lambda message, _: reply if message["state"][0] == 1 else CHUNK) as url:
        first, second, third = engine(url)[0].infer([request(number) for number in range(3)])
    assert (second.code, second.detail.endswith(error)) == ("failed", True)
    assert_array_equal([first, third], [CHUNK] * 2)


def test_a_server_gets_the_keys_that_it_reads():
    def sent(asked, **upstream):
        seen = []
        with server(lambda message, _: seen.append(message) or CHUNK) as url:
            engine(url, **upstream)[0].infer([asked])
        return seen[0]

    asked = request(size=8)
    cameras = dict.fromkeys(("wrist_image_left", "exterior_image_1_left"), (16, 24))
    droid = sent(asked, like="droid", cameras=cameras, state_dim=8, message={"seed": "$seed", "steps": 4})
    assert (droid["observation/gripper_position"].tolist(), droid["steps"], "seed" in droid) == ([7], 4, False)
    assert_array_equal(droid["observation/wrist_image_left"], asked.images[0])
    aloha = sent(asked, like="aloha", cameras=dict.fromkeys(("cam_high", "cam_low"), (16, 24)), state_dim=8)
    assert_array_equal(aloha["images"]["cam_low"], asked.images[1].transpose(2, 0, 1))
    own = {"video": {"top": "$images.scene"}, "state": {"arm": "$state[1:3]"}, "language": {"task": [["$prompt"]]}}
    groot = sent(asked, message=own, leading_axes=2)
    assert (groot["video"]["top"].shape, groot["state"]["arm"].tolist()) == ((1, 1, 16, 24, 3), [[[1, 2]]])
    assert groot["language"] == {"task": [[PROMPT]]}


def test_unknown_placeholder_stops_startup():
    error = r"upstream\.message: expected one of \$prompt, .* got '\$images\.top'"
    with server(lambda *_: CHUNK) as url, pytest.raises(SetupError, match=error):
        engine(url, message={"top": "$images.top"})[0].warm_up()


def test_a_late_reply_reaches_no_other_robot_and_a_closed_line_is_opened_again():
    def answer(message, socket):
        time.sleep(0.5 * (message["state"][0] == 1))
        if message["state"][0] == 2:
            threading.Timer(0.05, socket.close).start()
        return CHUNK + message["state"][0]

    with server(answer) as url:
        upstream, _ = engine(url, timeout_s=0.3)
        assert upstream.infer([request(1)])[0].code == "unavailable"
        for number in (2, 3):
            time.sleep(0.3)
            assert_array_equal(upstream.infer([request(number)]), [CHUNK + number])
    with pytest.raises(SetupError, match="upstream: the upstream server does not answer: ConnectionRefusedError"):
        engine(url)[0].warm_up()


def test_robots_get_a_real_servers_actions_with_keys_and_budgets_but_no_guidance(service, client, redis_server):
    message = {"images": {c: f"$images.{c}" for c in SHAPES["cameras"]}, "state": "$state", "task": "$prompt"}
    url = service.settings.url.replace("http", "ws")
    upstream, settings = engine(url, horizon=16, message=message | {"baton": {"seed": "$seed"}})

    def drive(number):
        with Robot(replica.url, keys[number], stepped=True, jpeg_quality=None, timeout_s=20) as robot:
            with pytest.raises(Refusal, match="no ACG"):
                robot.infer(observation(), PROMPT, guidance=1)
            chunk = robot.infer(observation(number), PROMPT, seed=number)
            with pytest.raises(Refusal, match="budget is spent"):
                robot.infer(observation(), PROMPT)
            return chunk

    with Replica(upstream, settings, redis_server.url) as replica, ThreadPoolExecutor(4) as threads:
        keys = [replica.enrol(f"arm-{number}", calls_per_minute=0.1, burst=1) for number in range(4)]
        for number, chunk in enumerate(threads.map(drive, range(4))):
            assert_allclose(chunk, client.infer(observation(number, baton={"seed": number}))["actions"], atol=1e-4)


def test_robots_stay_connected_through_an_outage(redis_server):
    away = threading.Event()
    with server(lambda _, socket: socket.close() if away.is_set() else CHUNK) as url:
        with Replica(*engine(url), redis_server.url) as replica, Robot(replica.url, stepped=True) as robot:
            away.set()
            for _ in range(3):
                with pytest.raises(Refusal, match="does not answer"):
                    robot.infer(observation(), PROMPT)
            away.clear()
            assert_array_equal(robot.infer(observation(), PROMPT), CHUNK)
            assert not replica.app.state.replica.broken.is_set()


def test_settings_of_a_checkpoint_are_refused():
    with pytest.raises(ValueError, match=r"policies\.default\.guidance: expected none"):
        engine("ws://127.0.0.1:1", {"guidance": 2})
