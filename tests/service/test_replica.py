"""A replica's ASGI app under plain uvicorn, where a test can reach its Redis and its engine."""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

from baton_client import Refusal, Robot, Schedule
from baton_client.wire import pack
from baton_fleet.queue import Call
from baton_service.engine.batcher import Batcher
from baton_service.engine.request import Request
from tests.network import DEMO, QUICK, Relay, Replica, demo_engine
from tests.samples import PROMPT, eventually, observation, plain_client

ASKED = Request(list(observation()["images"].values()), np.zeros(4, np.float32), PROMPT)


def native(replica, key=None):
    return plain_client(replica.url, key, subprotocols=["baton.v1"])


def send(client, number):
    client.socket.send(pack(observation(state=[number, 0, 0, 0], baton={"id": number})))


def test_beyond_loopback_every_robot_needs_a_key(gate, redis_server):
    with Replica(gate.engine, DEMO, redis_server.url, host="0.0.0.0") as replica, replica.http() as http:
        with pytest.raises(Refusal, match="Api-Key"):
            Robot(replica.url)
        assert http.get("/v1/policies").status_code == http.post("/v1/policies/demo/act", json={}).status_code == 401
        assert http.get("/v1/policies", headers={"Authorization": f"Api-Key {replica.enrol()}"}).status_code == 200


@pytest.mark.parametrize("origin", ["https://example.com", "null", "http://127.0.0.1:1"])
def test_a_page_of_another_origin_cannot_open_a_keyless_socket(replica, origin):
    with pytest.raises(RuntimeError, match=r"^unauthorized"), plain_client(replica.url, origin=origin):
        pass


def test_while_redis_is_away_robots_keep_their_limits_strangers_and_writes_wait_and_all_recovers(replica, redis_server):
    key, stranger = replica.enrol(calls_per_minute=0.1, burst=3), replica.enrol("other")
    with Robot(replica.url, key, timeout_s=30) as robot, replica.http(admin=True) as admin:
        robot.infer(observation(), PROMPT)
        redis_server.kill()
        assert [robot.infer(observation(), PROMPT).shape for _ in range(2)] == [(16, 4)] * 2
        with pytest.raises(Refusal, match="budget is spent"):
            robot.infer(observation(), PROMPT)
        with pytest.raises(Refusal, match="coordinator is unavailable"):
            Robot(replica.url, stranger)
        assert admin.patch("/robots/arm/schedule", json={"paused": True}).status_code == 503
        redis_server.start()
        eventually(lambda: admin.patch("/robots/arm/schedule", json={"paused": True}).is_success)
        eventually(lambda: robot.schedule.paused and admin.get("/robots/arm").json()["refusals"] == {"over_budget": 1})
        Robot(replica.url, stranger).close()


def test_superseded_and_abandoned_calls_never_run_and_are_not_charged(replica, gate):
    key, leaver = (replica.enrol(name, calls_per_minute=0.01, burst=5) for name in ("arm", "leaver"))
    queue = replica.app.state.replica.calls.floor.queue
    gate.open.clear()
    with native(replica, key) as robot:
        send(robot, 1)
        eventually(lambda: gate.seen)
        with native(replica, leaver) as other:
            send(other, 9)
            eventually(lambda: len(queue) == 1)
        eventually(lambda: not queue)
        send(robot, 2)
        send(robot, 3)
        reply = robot.receive()
        assert (reply["id"], reply["error"]["code"]) == (2, "superseded")
        gate.open.set()
        assert [robot.receive()["id"] for _ in range(2)] == gate.seen == [1, 3]
    assert [round(replica.run(replica.coordinator.robot(name)).budget_left) for name in ("arm", "leaver")] == [3, 5]


def test_a_plain_socket_gets_every_reply_in_order_and_is_closed_if_it_floods(replica, gate):
    with plain_client(replica.url) as robot, plain_client(replica.url) as bystander:
        for number in range(5):
            send(robot, number)
        assert [robot.receive()["id"] for _ in range(5)] == list(range(5))
        gate.open.clear()
        with contextlib.suppress(ConnectionClosed):
            for number in range(12):
                send(robot, number)
        with pytest.raises(RuntimeError, match="at most 8 unanswered"):
            robot.receive()
        gate.open.set()
        assert "actions" in bystander.infer(observation())


def test_a_robot_has_four_calls_in_flight_and_a_fifth_socket_ends_its_oldest(replica):
    key, more = replica.enrol(), threading.Event()

    def slowly():
        yield b"{"
        more.wait(30)

    with replica.http() as http, ThreadPoolExecutor(5) as threads, contextlib.ExitStack() as sockets:

        def post(body):
            return http.post("/v1/policies/demo/act", content=body, headers={"Authorization": f"Api-Key {key}"})

        stalled = [threads.submit(post, slowly()) for _ in range(4)]
        eventually(lambda: post(b"{}").status_code == 429)
        more.set()
        assert {reply.result().status_code for reply in stalled} <= {422, 429}
        oldest, *_ = [sockets.enter_context(plain_client(replica.url, key)) for _ in range(5)]
        with pytest.raises(RuntimeError, match="4 newer sockets"):
            oldest.receive()


def test_an_idle_socket_is_closed(replica, monkeypatch):
    monkeypatch.setattr("baton_service.api.stream.IDLE_S", 0.2)
    with plain_client(replica.url) as robot, pytest.raises(RuntimeError, match=r"idle for 0\.2 s"):
        robot.receive()


def test_overload_raises_local_fractions_and_a_robot_that_cannot_fit_is_told_why(gate, redis_server):
    gate.engine.time_batches = lambda: {1: 0.05}  # 20 calls a second, and each robot would make 12
    with Replica(gate.engine, DEMO, redis_server.url) as replica, contextlib.ExitStack() as stack:
        replica.app.state.replica.calls.floor.queue.table.observe = lambda *_: None
        robots = []
        for name, priority in (("top", 1), ("low", 0)):
            key, headers = replica.enrol(name, max_local_fraction=0.9, priority=priority), {"Baton-Control-Hz": "96"}
            robots.append(stack.enter_context(plain_client(replica.url, key, headers, subprotocols=["baton.v1"])))
        with pytest.raises(Refusal, match=r"needs at least 20 calls a second, but others hold 2\.4"):
            Robot(replica.url, control_hz=160)
        (top, low), until = robots, time.monotonic() + 10
        while "schedule" not in (order := low.infer(observation(baton={"predicts": True}))):
            assert "actions" in top.infer(observation(baton={"predicts": True}))
            assert time.monotonic() < until
            time.sleep(1 / 12)
        assert 0 < order["schedule"]["local_fraction"] <= 0.9
        with replica.http(admin=True) as admin:
            eventually(lambda: admin.get("/fleet").json()["replicas"][0]["relief"] > 0)
            assert admin.get("/robots/low/schedule").json() == Schedule(max_local_fraction=0.9).model_dump()


def test_two_replicas_never_overspend_a_budget(replica, gate, redis_server):
    key = replica.enrol(calls_per_minute=0.01, burst=30)

    def answered(url):
        count = 0
        with plain_client(url, key) as robot:
            for _ in range(30):
                with contextlib.suppress(RuntimeError):
                    count += "actions" in robot.infer(observation() | {"baton": {"patient": False}})
        return count

    with Replica(gate.engine, DEMO, redis_server.url) as other, ThreadPoolExecutor(6) as threads:
        first = sum(threads.map(answered, [replica.url, other.url] * 3))
        assert first + answered(other.url) == 30  # and a superseded call cost nothing


def test_robots_spread_to_a_new_replica(replica, gate, redis_server, monkeypatch):
    monkeypatch.setattr("baton_service.api.replica._PUBLISH_S", 0.1)
    with Relay(replica.port) as relay, contextlib.ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(Robot(relay.url, stepped=True))
        with Replica(gate.engine, DEMO, redis_server.url) as new:
            relay.target = new.port
            eventually(lambda: new.app.state.replica.load().sockets >= 3)
            time.sleep(0.5)
            assert replica.app.state.replica.load().sockets >= 3


@pytest.mark.parametrize("fault", ["hangs", "dies"])
def test_a_replica_whose_engine_is_broken_says_so(replica, gate, monkeypatch, fault):
    monkeypatch.setattr("baton_service.engine.batcher._HUNG_S", 0.2)
    gate.open.clear()
    if fault == "dies":
        gate.engine.infer = lambda _: 1 / 0
    with plain_client(replica.url) as robot, replica.http() as http:
        assert http.get("/healthz").status_code == 200
        send(robot, 1)
        eventually(lambda: http.get("/healthz").status_code == 503)


@contextlib.asynccontextmanager
async def batching(engine, seconds):
    running = asyncio.create_task((batcher := Batcher(engine, seconds)).run())
    yield lambda request: batcher.submit(request, Call(object(), time.monotonic()))
    running.cancel()


@pytest.mark.anyio
async def test_a_second_lane_takes_only_full_batches(gate):
    gate.engine.lanes, gate.engine.infer = 2, lambda batch: time.sleep(0.1) or gate.infer(batch)  # as on a GPU

    async def sizes(*waves):
        async with batching(gate.engine, dict.fromkeys((1, 2, 3), 0.1)) as submit:
            calls = []
            for count in waves:  # each comes while the first is still running
                calls += [asyncio.create_task(submit(ASKED)) for _ in range(count)]
                await asyncio.sleep(0.005)
            return [answer.batch_size for answer in await asyncio.gather(*calls)]

    assert await sizes(1, 1, 1) == [1, 2, 2]
    assert await sizes(1, 3, 1) == [1, 3, 3, 3, 1]


@pytest.mark.anyio
async def test_a_call_that_breaks_the_engine_fails_alone():
    broken = Request(ASKED.images, np.zeros(9, np.float32), PROMPT)
    async with batching(demo_engine(), QUICK) as submit:
        first, failure, last = await asyncio.gather(*map(submit, (ASKED, broken, ASKED)), return_exceptions=True)
    assert failure.code == "failed"
    assert first.actions.shape == last.actions.shape == (16, 4)


@pytest.mark.anyio
async def test_latency_is_measured_again_after_a_slow_period(gate):
    batcher = Batcher(gate.engine, {1: 5.0, 2: 8.0})
    running = asyncio.create_task(batcher.run())

    async def submit():
        now = time.monotonic()
        return await batcher.submit(gate.engine.probe, Call("arm", now, expires=now + 2))

    with pytest.raises(Refusal, match="in time"):
        await submit()
    async with asyncio.timeout(10):
        while batcher.queue.table(1) > 2:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    assert np.isfinite((await submit()).actions).all()
    running.cancel()
