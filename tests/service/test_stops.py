"""Pause and revocation reach every caller, on a replica under uvicorn with a real Redis."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from baton_client import Robot, Schedule
from baton_client.wire import pack
from baton_fleet import store
from tests.network import DEMO, Replica
from tests.samples import eventually, observation, plain_client


def post_observation(replica, key=None, **headers):
    headers |= {"Content-Type": "application/msgpack"} | ({"Authorization": f"Api-Key {key}"} if key else {})
    with replica.http() as http:
        return http.post("/v1/policies/demo/act", content=pack(observation()), headers=headers).status_code


def patch_schedule(replica, owner, **fields):
    with replica.http(admin=True) as admin:
        return admin.patch(f"/{owner}/schedule", json=fields)


def test_fleet_pause_reaches_a_connected_keyless_robot(replica):
    with Robot(replica.url) as robot:
        for is_paused in (True, False):
            patch_schedule(replica, "fleet", paused=is_paused).raise_for_status()
            eventually(lambda is_paused=is_paused: robot.schedule.paused == is_paused)
            assert post_observation(replica) == (423 if is_paused else 200)


def test_new_replica_applies_the_fleet_pause_to_keyless_robots(replica, gate, redis_server):
    patch_schedule(replica, "fleet", paused=True).raise_for_status()
    with Replica(gate.engine, DEMO, redis_server.url) as new_replica:
        assert post_observation(new_replica) == 423


def test_emptied_redis_does_not_lift_the_pause_of_keyless_robots(replica, redis_server):
    patch_schedule(replica, "fleet", paused=True).raise_for_status()
    eventually(lambda: post_observation(replica) == 423)
    redis_server.client.flushall()
    replica.run(replica.app.state.replica.roster.read_fleet_pause())
    assert post_observation(replica) == 423


def test_pause_is_accepted_after_a_higher_level_lowers_the_maximum(replica):
    replica.enrol(local_fraction=0.8)
    patch_schedule(replica, "fleet", max_local_fraction=0.5).raise_for_status()
    assert patch_schedule(replica, "robots/arm", paused=True).json()["paused"]
    assert patch_schedule(replica, "robots/arm", local_fraction=0.7).status_code == 422


@pytest.mark.parametrize(("body", "expected"), [({"burst": 2}, True), ({"paused": False}, False)])
def test_put_lifts_a_pause_only_explicitly(replica, body, expected):
    replica.enrol(paused=True)
    with replica.http(admin=True) as admin:
        assert admin.put("/robots/arm/schedule", json=body).json()["paused"] == expected


def test_running_call_gets_no_actions_after_a_pause(replica, gate):
    key, seats = replica.enrol(), replica.app.state.replica.calls.floor.seats
    gate.open.clear()
    with ThreadPoolExecutor(1) as thread:
        status = thread.submit(post_observation, replica, key)
        eventually(lambda: gate.seen)
        patch_schedule(replica, "robots/arm", paused=True).raise_for_status()
        eventually(lambda: seats["arm"].schedule.paused)
        gate.open.set()
        assert status.result() == 423


def test_revocation_cancels_a_running_rest_call(replica, gate):
    key = replica.enrol()
    gate.open.clear()
    with ThreadPoolExecutor(1) as thread, replica.http(admin=True) as admin:
        status = thread.submit(post_observation, replica, key)
        eventually(lambda: gate.seen)
        admin.delete("/robots/arm/key").raise_for_status()
        assert status.result() == 401


@pytest.mark.parametrize("pattern", ["*", store.ROBOT + "*", store.KEY + "*"])
def test_robot_that_redis_has_lost_is_disconnected(replica, redis_server, pattern):
    key = replica.enrol()
    with plain_client(replica.url, key) as client:
        redis_server.client.delete(*redis_server.client.keys(pattern))
        with pytest.raises(RuntimeError, match=r"^unauthorized"):
            client.receive()
    assert post_observation(replica, key) == 401


def test_restart_after_a_flush_keeps_new_schedules(replica, gate, redis_server):
    redis_server.client.flushall()
    patch_schedule(replica, "fleet", local_fraction=0.75).raise_for_status()
    replica.enrol(local_fraction=0)
    assert redis_server.client.getdel(store.FORMAT_KEY) == store.FORMAT  # the previous release did not restore it
    with Replica(gate.engine, DEMO, redis_server.url) as restarted:
        assert restarted.run(restarted.coordinator.robot("arm")).schedule == Schedule(local_fraction=0)


@pytest.mark.parametrize(("authorization", "expected"), [("", b"401"), ("Authorization: Bearer token\r\n", b"422")])
def test_stalled_admin_upload_gets_a_response(replica, monkeypatch, authorization, expected):
    if authorization:  # without a token, the response must not wait for the timeout
        monkeypatch.setattr("baton_service.api.body_limit._BODY_TIMEOUT_S", 0.1)
    head = f"POST /admin/v1/robots HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: 1000\r\n{authorization}\r\n{{"
    with socket.create_connection(("127.0.0.1", replica.port), timeout=10) as upload:
        upload.sendall(head.encode())
        assert upload.recv(12).split()[1] == expected


@pytest.mark.parametrize("header", ["X-Forwarded-For", "Forwarded", "X-Real-IP", "Via", "X-Forwarded-Proto"])
def test_proxied_call_needs_a_key(replica, header):
    assert post_observation(replica, **{header: "192.0.2.7"}) == 401
    assert post_observation(replica, replica.enrol(), **{header: "192.0.2.7"}) == 200
