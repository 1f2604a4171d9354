"""Observations, and a client that knows only what openpi's does."""

import base64
import contextlib
import io
import os
import shutil
import time

import msgpack
import numpy as np
import pytest
from PIL import Image
from websockets.sync.client import connect

from baton_client import PolicySpec

PROMPT = "open the drawer"


def spec(**fields):
    """Shaped like the demo policy, with nothing declared."""
    usual = {
        **dict.fromkeys(("action_low", "action_high", "control_hz", "joint_names", "action_type")),
        **{"name": "mock", "fingerprint": "f", "cameras": dict.fromkeys(("scene", "wrist"), (64, 64)), "guidance": 0},
        **{"state_dim": 4, "action_dim": 4, "horizon": 16, "executed_steps": 8, "continuity": True},
    }
    return PolicySpec(**usual | fields)


def observation(number=0, size=(64, 64), **fields):
    rng = np.random.default_rng(number)
    images = {camera: rng.integers(0, 256, (*size, 3), np.uint8) for camera in ("scene", "wrist")}
    return {
        "images": images,
        "state": np.array([0, 0.6, 0.2, 0.9]) + rng.normal(0, 0.05, 4),
        "prompt": PROMPT,
        **fields,
    }


def eventually(condition, seconds=10):
    give_up_at = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < give_up_at, f"still false after {seconds} s"
        time.sleep(0.01)


def openpi_pack(message):
    return msgpack.packb(
        message,
        default=lambda a: {b"__ndarray__": True, b"data": a.tobytes(), b"dtype": a.dtype.str, b"shape": a.shape},
    )


def openpi_unpack(data):
    def array(fields):
        if b"__ndarray__" in fields:
            return np.ndarray(fields[b"shape"], fields[b"dtype"], fields[b"data"])
        return fields

    return msgpack.unpackb(data, object_hook=array)


class PlainClient:
    def __init__(self, socket):
        self.socket = socket
        self.hello = self.receive()

    def receive(self):
        frame = self.socket.recv(30)
        if isinstance(frame, str):
            raise RuntimeError(frame)
        return openpi_unpack(frame)

    def infer(self, message):
        self.socket.send(openpi_pack(message))
        return self.receive()


@contextlib.contextmanager
def plain_client(url, key=None, headers=(), **options):
    headers = dict(headers) | ({"Authorization": f"Api-Key {key}"} if key else {})
    with connect(
        url.replace("http", "ws"), additional_headers=headers, compression=None, proxy=None, **options
    ) as socket:
        yield PlainClient(socket)


def encoded(image, kind="PNG"):
    file = io.BytesIO()
    Image.fromarray(image).save(file, kind)
    return file.getvalue()


def as_json(message):
    images = {camera: base64.b64encode(encoded(image)).decode() for camera, image in message["images"].items()}
    return {**message, "images": images, "state": list(message["state"])}


def with_scene(image):
    return {"images": {**observation()["images"], "scene": image}}


def program(name):
    """Its path. A test that needs one that is missing is skipped, but fails in CI."""
    if not (path := shutil.which(name)):
        assert not os.environ.get("CI"), f"{name} is not on PATH"
        pytest.skip(f"needs {name}")
    return path
