"""Robots' routes, on the real service."""

import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from websockets.exceptions import ConnectionClosed

from baton_service.demo import POLICY
from baton_service.engine.request import Request
from tests.oracle import Oracle
from tests.samples import (
    as_json,
    encoded,
    eventually,
    observation,
    openpi_pack,
    openpi_unpack,
    plain_client,
    with_scene,
)

ACT = "/v1/policies/demo/act"
MSGPACK = {"Content-Type": "application/msgpack"}


def test_the_service_speaks_first_and_lists_the_same_policy(client, http):
    policy = client.hello["policy"]
    assert policy["cameras"] == {"scene": [64, 64], "wrist": [64, 64]}
    assert (policy["name"], policy["horizon"], policy["action_type"], policy["control_hz"]) == ("demo", 16, "delta", 80)
    assert http.get("/v1/policies").json() == {"policies": [policy]}
    assert [http.get(path).status_code for path in ("/healthz", "/readyz", "/docs", "/openapi.json")] == [200] * 4


@pytest.mark.parametrize("size", [(64, 64), (120, 213)])
@pytest.mark.parametrize(("options", "guidance", "layers"), [({"guidance": 0}, 0, []), ({}, 0.5, [2])])
def test_every_route_serves_lerobots_actions(service, client, http, size, options, guidance, layers):
    message = observation(size=size, baton={"seed": 7, **options})
    asked = Request(list(message["images"].values()), message["state"].astype("f"), message["prompt"], guidance, 7)
    with plain_client(f"{service.settings.url}/v1/policies/demo/stream") as named:
        replies = [
            client.infer(message),
            named.infer(message),
            openpi_unpack(http.post(ACT, content=openpi_pack(message), headers=MSGPACK).content),
            http.post(ACT, json=as_json(message)).json(),
            http.post(ACT, content=json.dumps(as_json(message)).encode("utf-8-sig")).json(),
        ]
    expected = Oracle(POLICY).actions(asked, layers)
    for reply in replies:
        assert_allclose(reply["actions"], expected, atol=1e-4, rtol=0)


def test_a_chunk_continues_the_actions_that_a_robot_sends(client, http):
    ahead = client.infer(observation(1, baton={"seed": 1}))["actions"][8:]
    message = observation(baton={"seed": 7, "committed": ahead[:3], "planned": ahead[3:]})
    listed = {**as_json(message), "baton": {"seed": 7, "committed": ahead[:3].tolist(), "planned": ahead[3:].tolist()}}
    guidance, images = client.hello["policy"]["guidance"], list(message["images"].values())
    asked = Request(images, message["state"].astype("f"), message["prompt"], guidance, 7, ahead, committed=3)
    expected = np.concatenate([ahead[:3], Oracle(POLICY).actions(asked, [2])[3:]])
    for reply in (client.infer(message), http.post(ACT, json=listed).json()):
        assert_allclose(reply["actions"], expected, atol=1e-4, rtol=0)
    empty, none = (client.infer(observation(baton={"seed": 7, "committed": held})) for held in (ahead[:0], None))
    assert np.array_equal(empty["actions"], none["actions"])


def test_a_jpeg_gives_the_actions_of_its_pixels(client):
    jpeg = encoded(observation()["images"]["scene"], "JPEG")
    sent, decoded = (
        observation(baton={"seed": 0}, **with_scene(image)) for image in (jpeg, np.array(Image.open(io.BytesIO(jpeg))))
    )
    assert np.array_equal(client.infer(sent)["actions"], client.infer(decoded)["actions"])


def test_robots_share_batches_and_a_bad_one_fails_alone(service, client):
    messages = [observation(n, baton={"seed": n, "guidance": n % 3}) for n in range(12)]
    alone = [client.infer(message)["actions"] for message in messages]

    def drive(number):
        with plain_client(service.settings.url) as robot:
            if number < len(messages):
                return [robot.infer(messages[number]) for _ in range(10)]
            for _ in range(10):
                with pytest.raises(RuntimeError, match="non-finite actions"):
                    robot.infer(observation(state=[3e38] * 4))
            return []

    with ThreadPoolExecutor(13) as threads:
        *runs, _ = threads.map(drive, range(13))
    for replies, expected in zip(runs, alone, strict=True):
        assert_allclose([reply["actions"] for reply in replies], [expected] * 10, atol=1e-4, rtol=0)
    assert max(reply["policy_timing"]["batch_size"] for replies in runs for reply in replies) > 1


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"baton": {"guidance": 99}}, "baton.guidance: Input should be less than or equal to 10, got 99"),
        ({"baton": {"committed": np.zeros((16, 4))}}, "baton.committed: expected at most 15 actions, each of 4"),
        ({"baton": {"committed": np.zeros((9, 4)), "planned": np.zeros((8, 4))}}, "baton.planned: expected at most 7"),
        ({"baton": {"committed": np.zeros(4)}}, "baton.committed.0: expected 4 finite numbers"),
        ({"baton": {"planned": [[0] * 4, [0, 0, 0, float("inf")]]}}, "baton.planned.1: expected 4 finite numbers"),
        ({"baton": {"sead": 1}}, "baton.sead: there is no such field"),
    ],
)
def test_a_bad_option_gets_a_named_error_and_the_socket_lives(client, http, changes, error):
    message = observation(**changes)
    with pytest.raises(RuntimeError) as refused:
        client.infer(message)
    assert error in str(refused.value)
    assert client.infer(observation())["actions"].shape == (16, 4)
    reply = http.post(ACT, content=openpi_pack(message), headers=MSGPACK)
    assert (reply.status_code, reply.headers["content-type"]) == (422, "application/problem+json")
    assert error in reply.json()["detail"]


@pytest.mark.parametrize("frame", ["hello", b"\xc1", b"\x91" * 5000, b"\x01"])
def test_a_frame_that_is_no_observation_gets_one_error(client, frame):
    client.socket.send(frame)
    with pytest.raises(RuntimeError, match=r"^invalid: (message|observation): expected"):
        client.receive()
    assert "actions" in client.infer(observation())


def test_rest_names_a_wrong_policy_bad_json_and_a_huge_body(http):
    assert http.post("/v1/policies/other/act", json={}).json()["detail"] == "policy: expected 'demo', got 'other'"
    assert "body: expected JSON" in http.post(ACT, content=b"[" * 10_000).json()["detail"]
    assert http.post(ACT, content=b" " * (64 * 2**20 + 1)).json()["code"] == "too_large"
    assert http.post(ACT, content=iter([b" " * 2**20] * 65)).json()["detail"].endswith("67108864 bytes, got more")


def test_a_call_that_misses_its_deadline_is_dropped(client):
    with pytest.raises(RuntimeError, match=r"^late"):
        client.infer(observation(baton={"deadline_ms": 1e-6}))


def test_a_robots_own_guidance_applies_unless_the_call_names_one(service, client, enrol):
    def actions(caller, **options):
        return caller.infer(observation(baton={"seed": 1, **options}))["actions"]

    with plain_client(service.settings.url, enrol(guidance=2)[1]) as robot:
        assert np.array_equal(actions(robot), actions(client, guidance=2))
        assert np.array_equal(actions(robot, guidance=0.5), actions(client))
        assert not np.array_equal(actions(robot), actions(client))


def test_a_budget_spans_routes_and_bad_calls_are_not_charged(service, http, enrol):
    _, key = enrol(calls_per_minute=0.1, burst=2)
    keyed = {"Authorization": f"Api-Key {key}"}
    with plain_client(service.settings.url, key) as robot:
        assert http.post(ACT, json={}, headers=keyed).status_code == 422
        assert http.post(ACT, json=as_json(observation()), headers=keyed).status_code == 200
        assert "actions" in robot.infer(observation())
        with pytest.raises(RuntimeError, match=r"^over_budget"):
            robot.infer(observation(baton={"deadline_ms": 5000}))
    refused = http.post(ACT, json=as_json(observation()), headers=keyed)
    assert refused.status_code == 429
    assert 500 < int(refused.headers["retry-after"]) <= 600


def test_a_plain_socket_gets_no_pushed_frame_but_obeys_a_pause(service, admin, enrol):
    robot_id, key = enrol()
    with plain_client(service.settings.url, key) as robot:
        admin.patch(f"/robots/{robot_id}/schedule", json={"paused": True}).raise_for_status()
        with pytest.raises(TimeoutError):
            robot.socket.recv(1)
        with pytest.raises(RuntimeError, match=r"^paused"):
            robot.infer(observation())


def test_a_rest_robot_obeys_a_pause_and_a_removal(admin, http, enrol):
    robot_id, key = enrol()

    def status():
        return http.post(ACT, json=as_json(observation()), headers={"Authorization": f"Api-Key {key}"}).status_code

    assert status() == 200
    admin.patch(f"/robots/{robot_id}/schedule", json={"paused": True})
    eventually(lambda: status() == 423)
    admin.delete(f"/robots/{robot_id}")
    eventually(lambda: status() == 401)


def test_removing_a_robot_closes_its_socket_and_ends_its_key(service, admin, enrol):
    robot_id, key = enrol()
    with plain_client(service.settings.url, key) as robot:
        admin.delete(f"/robots/{robot_id}").raise_for_status()
        with pytest.raises(RuntimeError, match=r"^unauthorized"):
            robot.receive()
        with pytest.raises(ConnectionClosed):
            robot.receive()
    with pytest.raises(RuntimeError, match=r"^unauthorized"), plain_client(service.settings.url, key):
        pass


@pytest.mark.parametrize(
    "headers", [{"Origin": "https://example.com"}, {"Host": "example.com"}, {"Authorization": "Api-Key no"}]
)
def test_other_sites_and_wrong_keys_do_not_pass_as_keyless(http, headers):
    assert http.post(ACT, json=as_json(observation()), headers=headers).status_code == 401
