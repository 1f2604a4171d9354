"""Observations as people send them, on the real service: over the socket, and over REST in msgpack and in JSON."""

import base64
import json

import cv2
import msgpack_numpy
import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.samples import PROMPT, as_json, encoded, eventually, observation, openpi_pack, openpi_unpack, with_scene

ACT = "/v1/policies/demo/act"
CLEAN = observation(baton={"seed": 3})
SCENE, WRIST, STATE = CLEAN["images"]["scene"], CLEAN["images"]["wrist"], CLEAN["state"]
BASE64 = base64.b64encode(encoded(SCENE)).decode()


def changed(**fields):
    return {**CLEAN, **fields}


def scene(image):
    return changed(**with_scene(image))


def keyed(scene, wrist, state, prompt="prompt"):
    return {scene: SCENE, wrist: WRIST, state: STATE, prompt: PROMPT, "baton": CLEAN["baton"]}


def in_json(message):
    """None where JSON cannot say it."""

    def plain(value):
        if isinstance(value, bytes):
            return base64.b64encode(value).decode() if value[:1] in b"\x89\xff" else None
        if value.dtype.kind == "O" or value.size > 20_000:
            raise TypeError
        return value.tolist()

    try:
        return None if isinstance(message.get("prompt"), bytes) else json.dumps(message, default=plain)
    except TypeError:
        return None


def replies(client, http, message):
    """Each route's actions, or its error."""
    try:
        found = [client.infer(message)["actions"]]
    except RuntimeError as error:
        found = [str(error)]
    packed = http.post(ACT, content=openpi_pack(message), headers={"Content-Type": "application/msgpack"})
    found.append(openpi_unpack(packed.content)["actions"] if packed.is_success else packed.json()["detail"])
    if body := in_json(message):
        reply = http.post(ACT, content=body).json()
        found.append(reply.get("actions") or reply["detail"])
    return found


FORMS = {
    "channels first": scene(SCENE.transpose(2, 0, 1)),
    "float32": scene(SCENE.astype("f") / 255),
    "float16": scene((SCENE / 255).astype("e")),
    "float64, channels first, in a batch": scene(SCENE.transpose(2, 0, 1)[None] / 255),
    "int64": scene(SCENE.astype(int)),
    "two leading axes": scene(SCENE[None, None]),
    "an image in a list": scene([SCENE]),
    "PNG": scene(encoded(SCENE)),
    "base64 in lines": scene(base64.encodebytes(encoded(SCENE)).decode()),
    "base64 for URLs": scene(base64.urlsafe_b64encode(encoded(SCENE)).decode().rstrip("=")),
    "a data URL": scene(f"data:image/png;base64,{BASE64}"),
    "float32 state": changed(state=STATE.astype("f")),
    "big-endian state": changed(state=STATE.astype(">f8")),
    "list state": changed(state=STATE.tolist()),
    "state in a batch": changed(state=STATE[None, None]),
    "state in nested lists": changed(state=[STATE.tolist()]),
    "state in parts, one a scalar": changed(state={"arm": STATE[:3], "hand": float(STATE[3])}),
    "prompt in bytes": changed(prompt=PROMPT.encode()),
    "state as text": changed(state=[repr(value) for value in STATE.tolist()]),
    "prompt as it was pasted": changed(prompt="\ufeff open\xa0the drawer\r\n\0"),
    "prompt in a list": changed(prompt=[PROMPT]),
    "prompt in two lists": changed(prompt=[[PROMPT]]),
    "prompt in an array": changed(prompt=np.array([PROMPT])),
    "task": keyed("images.scene", "images.wrist", "state", "task"),
    "LeRobot's keys": keyed("observation.images.scene", "observation.images.wrist", "observation.state", "task"),
    "openpi's keys": keyed("observation/scene", "observation/wrist", "observation/state"),
    "GR00T's keys": keyed("video.scene", "video.wrist", "state"),
    "bare keys": keyed("scene", "wrist", "state"),
    "nested": {"observation": {"images": CLEAN["images"], "state": STATE}, "task": PROMPT, "baton": CLEAN["baton"]},
    "cameras in another order": changed(images={"wrist": WRIST, "scene": SCENE}),
    "extras": changed(images={**CLEAN["images"], "depth": np.zeros((9, 9))}, step=3, task=7, scene="lab"),
    "an unused object array": changed(info=np.array([None])),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form_gives_the_actions_of_the_clean_one(client, http, form):
    expected, found = client.infer(CLEAN)["actions"], replies(client, http, FORMS[form])
    assert len(found) == 3 or form in ("prompt in bytes", "an unused object array")
    for actions in found:
        assert_allclose(actions, expected, atol=1e-6, rtol=0)
    assert not np.allclose(client.infer(scene(SCENE[..., ::-1]))["actions"], expected, atol=1e-3)


def test_large_frames_agree_in_every_form(client, http):
    frame = cv2.resize(SCENE, (640, 360))
    jpeg = cv2.imencode(".jpg", frame)[1]
    frame = cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB)
    expected = client.infer(scene(frame))["actions"]
    for image in (jpeg, jpeg.tobytes(), frame.transpose(2, 0, 1), frame.transpose(2, 0, 1).astype("f") / 255):
        for actions in replies(client, http, scene(image))[:2]:
            assert_allclose(actions, expected, atol=1e-6, rtol=0)
    client.socket.send(msgpack_numpy.packb(scene(frame)))
    assert_allclose(client.receive()["actions"], expected, atol=1e-6, rtol=0)


FAULTS = [
    (
        changed(images={"scene": SCENE, "left": WRIST}),
        "images: expected the cameras ['scene', 'wrist'], got ['scene', 'left']",
    ),
    (keyed("observation/top", "observation/hand", "state"), "got ['observation/top', 'observation/hand', 'state'"),
    (
        {**keyed("scene", "wrist", "state"), "video.scene": SCENE},
        "video.scene: expected it under one key, got scene too",
    ),
    (changed(state=[0, 0, 0]), "state: expected 4 finite numbers, got [0, 0, 0]"),
    (changed(state=0.5), "state: expected 4 finite numbers, got 0.5"),
    (changed(state=[[0, 1], [2, 3]]), "state: expected 4 finite numbers, got [[0, 1], [2, 3]]"),
    (changed(state={"arm": [0, 0], "hand": [0, 0]}), "state.arm: expected 3 finite numbers, got [0, 0]"),
    (changed(state={"arm": [0, 0, 0]}), "state.hand: expected 1 finite numbers, got nothing"),
    (changed(state=[0, float("nan"), 0, 0]), "state: expected 4 finite numbers, got [0.0, nan, 0.0, 0.0]"),
    (changed(state=np.array([None] * 4)), "state: expected 4 finite numbers, got an object array"),
    (scene(np.array([None])), "or (3, height, width), got an object array"),
    (
        scene(np.full((64, 64, 3), np.nan)),
        "images.scene: expected integers from 0 to 255, or floats from 0 to 1, got NaN",
    ),
    (scene(SCENE.astype("f")), "got floats from 0 to 255"),
    (scene(SCENE / 127.5 - 1), "got floats from -1 to 1"),
    (scene(SCENE.astype("u2") * 257), "got integers from 0 to 65535"),
    (scene(np.zeros((3, 64, 3), np.uint8)), "of shape (3, 64, 3), whose layout is ambiguous"),
    (scene(np.zeros((2, 32, 32, 3), np.uint8)), "of shape (2, 32, 32, 3)"),
    (scene(np.zeros((64, 64), np.uint8)), "of shape (64, 64)"),
    (scene(np.zeros((64, 64, 4), np.uint8)), "of shape (64, 64, 4); declare a colour_order for four channels"),
    (scene(encoded(np.zeros((64, 64, 4), np.uint8))), "got mode RGBA; declare a colour_order"),
    (scene(np.zeros((8, 400, 3), np.uint8)), "got 8 by 400"),
    (scene(encoded(np.zeros((5000, 5000), np.uint8))), "got 5000 by 5000"),
    (scene(encoded(SCENE, "JPEG")[:900]), "images.scene: expected a whole JPEG or PNG"),
    (scene(BASE64[:900] + BASE64[1000:]), "images.scene: expected a whole JPEG or PNG, in base64"),
    (changed(prompt=" "), "prompt: expected the task, as text, got ' '"),
    (changed(prompt=None), "prompt: expected the task, as text, got nothing"),
    (changed(prompt=["open", "close"]), "prompt: expected the task, as text, got ['open', 'close']"),
    (changed(prompt=b"\xe9"), "prompt: expected the task, in UTF-8, got 1 bytes"),
    (changed(prompt=None, task="x" * 48), "task: expected at most 48 tokens, got 49"),
    (changed(prompt="x" * 3000), "prompt: expected at most 2048 characters, got 3000"),
]


@pytest.mark.parametrize(("message", "error"), FAULTS, ids=[error[-40:] for _, error in FAULTS])
def test_a_fault_is_named_and_the_socket_lives(client, http, message, error):
    for said in replies(client, http, message):
        assert error in said
    assert client.infer(CLEAN)["actions"].shape == (16, 4)


def test_a_state_in_other_units_shows_in_the_robots_status_until_it_is_mended(http, admin, enrol):
    robot, key = enrol()

    def call(state):
        body = as_json(changed(state=state))
        return http.post(ACT, json=body, headers={"Authorization": f"Api-Key {key}"}).raise_for_status().json()

    warning = call(np.array([0, 60.0, 20, 1]))["warning"]
    assert warning.startswith("state.y is 60, but was 0.")
    eventually(lambda: admin.get(f"/robots/{robot}").json()["state_warning"] == warning)
    assert "warning" not in call(STATE)
    eventually(lambda: admin.get(f"/robots/{robot}").json()["state_warning"] is None)
