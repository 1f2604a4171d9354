"""A caller for each way into the service. Each yields a function that makes one call."""

import base64
import contextlib
import json
import secrets
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import httpx
import msgpack
import msgpack_numpy
import numpy as np
import zmq
from lerobot.inference.contracts import ExecutionMode, ObservationSnapshot
from lerobot.inference.factory import RemoteInferenceConfig
from lerobot.remote_inference import RemoteClient
from websockets.sync.client import connect

from baton_client.wire import SUBPROTOCOL, pack, unpack

type Images = dict[str, Any]
type Caller = Iterator[Callable[[], object]]

_REST = {"state": [0, 0.6, 0.2, 1], "prompt": "open the door"}


@contextlib.contextmanager
def socket(url: str, key: str, images: Images, *, native: bool = False) -> Caller:
    options: Any = {"subprotocols": [SUBPROTOCOL]} if native else {}
    headers, message = {"Authorization": f"Api-Key {key}"}, pack({"images": images, **_REST})
    with connect(
        url.replace("http", "ws"), additional_headers=headers, compression=None, proxy=None, **options
    ) as robot:

        def call() -> object:
            robot.send(message)
            return unpack(robot.recv(decode=False))["actions"]

        robot.recv()
        yield call


@contextlib.contextmanager
def rest(url: str, key: str, images: Images, *, as_json: bool = False) -> Caller:
    headers = {"Authorization": f"Api-Key {key}", "Content-Type": f"application/{'json' if as_json else 'msgpack'}"}
    message = {"images": images, **_REST}
    body = (
        json.dumps(message, default=lambda file: base64.b64encode(file).decode()).encode() if as_json else pack(message)
    )
    with httpx.Client(headers=headers, trust_env=False) as http:
        yield lambda: http.post(url, content=body).raise_for_status()


@contextlib.contextmanager
def groot(port: int, key: str, images: Images) -> Caller:
    observation = {
        "video": {camera: image[None, None] for camera, image in images.items()},
        "state": {"state": np.array([[_REST["state"]]], np.float32)},
        "language": {"task": [[_REST["prompt"]]]},
    }
    message = msgpack_numpy.packb({"endpoint": "get_action", "data": {"observation": observation}, "api_token": key})
    robot: zmq.Socket[bytes]
    with zmq.Context.instance().socket(zmq.REQ) as robot:

        def call() -> object:
            robot.send(message, copy=False)
            return msgpack.unpackb(robot.recv())[0]

        robot.connect(f"tcp://127.0.0.1:{port}")
        yield call


@contextlib.contextmanager
def lerobot(port: int, deployment: str, images: Images, encoding: str) -> Caller:
    """LeRobot's own client, which encodes its frames at each call."""
    config = RemoteInferenceConfig(
        endpoint=f"tcp/127.0.0.1:{port}", deployment=deployment, semantics="v1", encoding=encoding, chunk_merge="append"
    )
    features = {f"observation.images.{camera}": image for camera, image in images.items()}
    features["observation.state"] = np.array(_REST["state"], np.float32)
    seen = ObservationSnapshot(features, time.monotonic(), _REST["prompt"], 0, "seen")
    nothing = SimpleNamespace(model_actions=None, canonical_actions=None, cursor=0)
    asked = {"observation": seen, "continuation": nothing, "generation": 0, "mode": ExecutionMode.CHUNK, "delay": 0}
    with contextlib.closing(RemoteClient.connect(config)) as robot:
        contract = {
            name: getattr(robot.capabilities, name) for name in ("features", "action_feature", "action_interval")
        }
        robot.admit(**contract, semantics="v1", mode="chunk")
        yield lambda: robot.infer(SimpleNamespace(**asked, request_id=secrets.token_hex(8)))
