"""The client's buffer of earlier observations. Each observation's pixels and state hold its tick."""

import math
import random
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from baton_client import BatonError, Refusal, Robot, RobotStop, Schedule
from baton_client.body import Sensed
from baton_client.history import HistoryBuffer
from baton_client.wire import pack
from baton_service.demo import PREDICTOR
from tests.samples import PROMPT, eventually, spec

FRAME_OFFSETS, STATE_OFFSETS = [-15, -3, 0], [-1, 0]


def make_observation(tick):
    return {"images": dict.fromkeys(("scene", "wrist"), np.full((64, 64, 3), tick, np.uint8)), "state": [tick] * 4}


def get_sent_ticks(call):
    return [int(frame[0, 0, 0]) for frame in call["images"]["wrist"]], call["state"][:, 0].tolist()


def get_expected_ticks(tick, first_tick=0):
    return tuple([max(tick + offset, first_tick) for offset in offsets] for offsets in (FRAME_OFFSETS, STATE_OFFSETS))


@pytest.fixture
def history_server(server):
    server.policy |= {"frame_offsets": FRAME_OFFSETS, "state_offsets": STATE_OFFSETS}
    return server


def connect(server, **options):
    return Robot(server.url, jpeg_quality=None, timeout_s=10, frozen_s=math.inf, **options)


@pytest.mark.parametrize("seed", range(50))
def test_buffer_matches_clamped_indexing(seed):
    rng = random.Random(seed)
    frame_offsets, state_offsets = ([*sorted(rng.sample(range(-20, 0), rng.randrange(4))), 0] for _ in range(2))
    policy, interval = spec(frame_offsets=frame_offsets, state_offsets=state_offsets), rng.choice([1, 1, 2, 5, 8, 32])
    buffer, first_tick = HistoryBuffer(policy, interval), 0
    for tick in range(200):
        if rng.random() < 0.02:
            buffer.clear()
            first_tick = tick
        is_decision = (tick - first_tick) % interval == 0
        if is_decision or buffer.needs_tick(tick):
            for value in [-1] * rng.randrange(2) + [tick]:  # a repeated tick replaces its observation
                buffer.record(tick, Sensed({}, np.array([value], np.float32)))
        if is_decision:
            past = {offset: sensed.state[0] for offset, sensed in buffer.get_past(tick).items()}
            assert past == {offset: max(tick + offset, first_tick) for offset in policy.past_offsets}
        assert len(buffer._observations) <= 1 - min(frame_offsets[0], state_offsets[0])


@pytest.mark.parametrize("stepped", [True, False])
@pytest.mark.parametrize("predictor", [None, PREDICTOR])
def test_calls_carry_the_observations_at_the_offsets(history_server, stepped, predictor):
    history_server.schedule = Schedule(mode="fixed", local_fraction=0.5).model_dump()
    observation = make_observation(0)
    with connect(history_server, stepped=stepped, predictor=predictor) as robot, robot.episode(PROMPT) as episode:
        for tick in range(60):
            observation["images"]["scene"][:] = tick  # a driver reuses its frame buffer
            observation["state"] = [tick] * 4
            while not stepped and not robot.ready(observation):
                time.sleep(0.002)
            robot.act(observation if robot.needs_observation else None)
            time.sleep(0 if stepped else 0.002)
    assert {decision.source for decision in episode.decisions} == ({"remote", "local"} if predictor else {"remote"})
    sent = [get_sent_ticks(call) for call in history_server.calls]
    assert len(sent) >= 3
    assert sent == [get_expected_ticks(frame_ticks[-1]) for frame_ticks, _ in sent]


def test_stepped_robot_needs_only_the_ticks_that_a_call_reads(history_server):
    needed_ticks = []
    with connect(history_server, stepped=True) as robot, robot.episode(PROMPT):
        for tick in range(16):
            needed_ticks += [tick] if robot.needs_observation else []
            robot.act(make_observation(tick))
    assert needed_ticks == [0, 1, 5, 7, 8, 9, 13, 15]


def test_missing_observation_stops_the_robot(history_server):
    with connect(history_server, stepped=True) as robot, robot.episode(PROMPT):
        robot.act(make_observation(0))
        with pytest.raises(RobotStop, match="observation: expected a map"):
            robot.act(None)


def test_new_episode_has_no_frame_of_the_last(history_server):
    with connect(history_server, stepped=True) as robot:
        for first_tick in (0, 100):
            with robot.episode(PROMPT):
                for tick in range(first_tick, first_tick + 20):
                    robot.act(make_observation(tick))
    assert get_sent_ticks(history_server.calls[-2]) == get_expected_ticks(108, first_tick=100)


def test_history_restarts_after_a_pause(history_server):
    with connect(history_server, stepped=True) as robot:
        with robot.episode(PROMPT):
            for tick in range(11):
                robot.act(make_observation(tick))
            history_server.sockets[0].send(pack({"schedule": {"paused": True}}))
            eventually(lambda: robot.schedule.paused)
            with pytest.raises(RobotStop):
                robot.act(make_observation(11))
        history_server.sockets[0].send(pack({"schedule": {}}))
        eventually(lambda: not robot.schedule.paused)
        with robot.episode(PROMPT):
            for tick in range(50, 59):
                robot.act(make_observation(tick))
    assert get_sent_ticks(history_server.calls[-1]) == get_expected_ticks(58, first_tick=50)


def test_infer_reads_the_observed_ticks(history_server):
    with connect(history_server) as robot, robot.episode(PROMPT):
        for tick in range(21):
            robot.observe(make_observation(tick))
            if tick % 10 == 0:
                robot.infer(make_observation(tick), PROMPT)
    assert list(map(get_sent_ticks, history_server.calls)) == list(map(get_expected_ticks, (0, 10, 20)))


def test_infer_takes_explicit_history(history_server):
    with connect(history_server) as robot:
        history = {offset: make_observation(30 + offset) for offset in robot.policy.past_offsets}
        robot.infer(make_observation(30), PROMPT, history=history)
    assert get_sent_ticks(history_server.calls[0]) == get_expected_ticks(30)


@pytest.mark.parametrize(
    ("history", "error"),
    [
        (None, r"history: expected .* \[-15, -3, -1\], or observe\(\) .* got nothing"),
        ({-15: make_observation(0)}, r"history: expected .* got \[-15\]"),
        ([1, 2], r"history: expected a map"),
        ({-1: make_observation(0) | {"state": [1]}}, r"history\.-1\.state: expected 4 finite numbers"),
    ],
)
def test_infer_rejects_incomplete_history(history_server, history, error):
    with connect(history_server) as robot, robot.episode(PROMPT), pytest.raises(Refusal, match=error):
        robot.infer(make_observation(0), PROMPT, history=history)


def test_observe_after_act_is_an_error(history_server):
    with connect(history_server, stepped=True) as robot, robot.episode(PROMPT):
        robot.act(make_observation(0))
        with pytest.raises(BatonError, match=r"observe\(\) is for loops that call infer"):
            robot.observe(make_observation(1))


def test_policy_without_history_gets_no_time_axis(server):
    with connect(server, stepped=True) as robot, robot.episode(PROMPT):
        robot.act(make_observation(7))
    assert_array_equal(server.calls[0]["images"]["scene"], np.full((64, 64, 3), 7, np.uint8), strict=True)
    assert server.calls[0]["state"].shape == (4,)


def test_spec_without_history_serializes_no_offsets():
    assert not {"frame_offsets", "state_offsets"} & spec().model_dump().keys()


@pytest.mark.parametrize("offsets", [[], [-1], [0, 1], [-1, -2, 0], [-1, -1, 0], [-129, 0], list(range(-16, 1))])
def test_spec_rejects_invalid_offsets(offsets):
    with pytest.raises(ValueError, match="frame_offsets"):
        spec(frame_offsets=offsets)
