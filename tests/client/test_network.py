"""A real-time robot against the real replica, through a bad network. Its engine marks each action's origin."""

import contextlib
import copy
import dataclasses
import itertools
import ssl
import time
from typing import NamedTuple

import numpy as np
import pytest
import trustme

from baton_client import Limits, Predictor, Refusal, Robot, RobotStop, link
from baton_service.demo import PREDICTOR
from tests.network import DEMO, Relay, Replica, demo_engine
from tests.samples import PROMPT, eventually, observation

MARK, BOUND, HORIZON, STEPS = 1000, 3, 16, 8
FREE = Limits(-np.inf, np.inf)
FRAMES = itertools.cycle([observation(number)["images"] for number in range(3)])


@pytest.fixture(scope="module")
def engine():
    """A state is (robot and episode, tick, time), and so is each action that answers it, beside the mark."""

    def echo(requests):
        steps = np.arange(HORIZON)[:, None] * [0, 1, 0, 0]
        return np.array([request.state + steps + [0, 0, 0, MARK] for request in requests], np.float32)

    loaded = copy.copy(demo_engine())
    loaded.infer = echo
    without_state_range = loaded.policy.spec.model_copy(update={"state_low": None, "state_high": None})
    loaded.policy = dataclasses.replace(loaded.policy, spec=without_state_range)
    return loaded


@pytest.fixture
def replica(engine, redis_server):
    with Replica(engine, DEMO, redis_server.url) as running:
        yield running


class Tick(NamedTuple):
    at: float
    source: str  # r, l, or - for a stop


def drive(robot, number, seconds, events=(), hz=50, prompt=PROMPT, until=lambda ticks: True):
    """Runs an episode for `seconds` and then `until`, checking invariant 3 at each tick."""
    ticks, events, started = [], dict(events), time.monotonic()
    with robot.episode(prompt) as episode:
        while (now := time.monotonic() - started) < seconds or events or not until(ticks):
            assert now < seconds + 30
            if events and now > min(events):
                events.pop(min(events))()
                continue
            state = [number, episode.ticks, now, 0]
            try:
                action = robot.act({"images": next(FRAMES), "state": state})
            except RobotStop as stop:
                assert stop.reason.is_passing, stop  # noqa: PT017
                ticks.append(Tick(now, "-"))
            else:
                assert np.isfinite(action).all()
                assert action.any()
                if action[3] == MARK:
                    assert action[:2].tolist() == state[:2]
                    assert now - action[2] < 1 + HORIZON / hz
                ticks.append(Tick(now, "r" if action[3] == MARK else "l"))
            time.sleep(1 / hz)
    return episode, ticks


def pattern(ticks):
    return "".join(tick.source for tick in ticks)


def moving_again(ticks):
    return "r" in pattern(ticks[-STEPS:])


@pytest.mark.parametrize("prompt", [PROMPT, "fold the towel"])
def test_through_delay_loss_an_outage_and_a_restart_every_action_is_its_ticks_and_cover_is_bounded(replica, prompt):
    key, predictor = replica.enrol(local_fraction=0.5), Predictor(PREDICTOR)
    with (
        Relay(replica.port, delay_s=(0.0025, 0.0225), loss=0.03) as relay,
        Robot(relay.url, key, predictor=predictor, control_hz=50, limits=FREE, max_covered=BOUND) as robot,
    ):
        events = {0.8: relay.cut, 1.5: lambda: relay.fall_silent(2), 4.5: replica.stop, 6: replica.start}
        episode, ticks = drive(robot, 1, 6.5, events, prompt=prompt, until=moving_again)
        for number in range(2, 8):  # each ends with a call in flight
            drive(robot, number, 0.22, prompt=prompt)
    seen = pattern(ticks)
    assert {tick.source for tick in ticks if 3 < tick.at < 3.5} == {"-"}
    assert "r" in pattern(tick for tick in ticks if 3.5 < tick.at < 6)
    assert episode.starved_ticks == seen.count("-")
    if prompt == PROMPT:
        assert any(decision.covers for decision in episode.decisions)
        assert max(part.count("l") for part in seen.split("r")) <= (1 + BOUND) * STEPS
    else:
        assert "l" not in seen


@pytest.mark.parametrize("why", ["asked", "old"])
def test_a_robot_moves_to_a_new_connection_without_missing_a_tick(engine, replica, redis_server, monkeypatch, why):
    key = replica.enrol()
    if why == "old":
        monkeypatch.setattr("baton_client.link._MAX_AGE_S", 0.3)
    with (
        Replica(engine, DEMO, redis_server.url) as other,
        Relay(replica.port, delay_s=(0.02, 0.04)) as relay,
        Robot(relay.url, key, control_hz=20, limits=FREE) as robot,
    ):
        first, relay.target = robot._rig.remote.link.connection, other.port
        events = {0.4: replica.drain} if why == "asked" else {}
        _, ticks = drive(robot, 1, 1.5, events, hz=20, until=lambda _: first.ended)
    assert set(pattern(ticks)) == {"r"}
    assert relay.connections == 2 if why == "asked" else relay.connections > 2


def test_robots_that_lose_the_service_together_come_back_at_different_times(replica):
    with Relay(replica.port) as relay, contextlib.ExitStack() as stack:
        robots = [stack.enter_context(Robot(relay.url)) for _ in range(8)]
        firsts, back = [robot._rig.remote.link.connection for robot in robots], {}
        relay.cut()
        while len(back) < len(robots):
            for index, robot in enumerate(robots):
                if robot._rig.remote.link.connection is not firsts[index]:
                    back.setdefault(index, time.monotonic())
            time.sleep(0.001)
    assert max(back.values()) - min(back.values()) > 0.02


@pytest.mark.parametrize(("asked_ms", "longest_s"), [(None, 2), (100, 2), (4000, 4), (10**9, 5)])
def test_pauses_start_short_and_grow_as_far_as_a_full_service_asks(asked_ms, longest_s):
    refusal = Refusal("overloaded", "", asked_ms)
    first, late = (max(link.reconnection_pause(failures, refusal) for _ in range(500)) for failures in (0, 10**6))
    assert first <= 0.1
    assert 0.9 * longest_s < late <= longest_s


def test_a_connection_that_falls_silent_counts_as_lost_even_behind_large_calls(replica, monkeypatch):
    monkeypatch.setattr("baton_client.connection._HEARTBEAT_S", 0.2)
    with Relay(replica.port) as relay, Robot(relay.url, timeout_s=0.05, jpeg_quality=None) as robot:
        relay.fall_silent(60)
        robot.policy.resize.clear()
        for _ in range(3):
            with pytest.raises(Refusal):
                robot.infer(observation(size=(1400, 1400)), PROMPT)
        eventually(lambda: robot._rig.remote.link.trouble)


def test_a_pause_ends_the_episode_at_the_next_tick(replica):
    with Robot(replica.url, replica.enrol(), limits=FREE, frozen_s=60, timeout_s=30) as robot, robot.episode(PROMPT):
        robot.act(observation(state=[1, 0, 0, 0]))
        replica.run(replica.coordinator.registry.change_schedule("robot", "arm", lambda _: {"paused": True}))
        eventually(lambda: robot.schedule.paused)
        with pytest.raises(RobotStop, match="paused"):
            robot.act(observation())
        replica.run(replica.coordinator.registry.change_schedule("robot", "arm", lambda _: {}))
        eventually(lambda: not robot.schedule.paused)
        with pytest.raises(RobotStop, match="paused"):  # resuming does not restart this episode
            robot.act(observation())


def test_neither_ready_nor_act_waits_for_a_silent_service(replica):
    with Relay(replica.port) as relay, Robot(relay.url, timeout_s=600) as robot, robot.episode(PROMPT):
        relay.fall_silent(600)
        assert not robot.ready(observation())
        with pytest.raises(RobotStop, match="has not come"):
            robot.act(observation(1))


def test_tls_with_a_private_authority(replica, tmp_path):
    authority, tls, ca_file = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(ca_file)
    predictors = replica.coordinator.predictors
    stored = replica.run(predictors.add(PREDICTOR.read_bytes(), "demo"))
    replica.run(predictors.publish(stored, None, shadow=False))
    with Relay(replica.port, tls=tls) as relay:
        with pytest.raises(Refusal, match="certificate verify failed"):
            Robot(relay.url)
        with Robot(relay.url, ca_file=ca_file, timeout_s=30) as robot:
            assert robot.infer(observation(), PROMPT).shape == (HORIZON, 4)
            assert robot.predictor.hash == stored.hash
    with pytest.raises(Refusal, match="url: expected wss"):
        Robot(replica.url, ca_file=ca_file)
