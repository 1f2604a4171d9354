"""The client against a server that misbehaves on cue."""

import threading

import numpy as np
import pytest

from baton_client import PredictorError, Refusal, Robot, RobotStop
from baton_client.wire import pack
from tests.client.mock import PREDICTING, chunk
from tests.samples import PROMPT, eventually, observation


def ticks(robot, count):
    return [robot.act(observation())[0] for _ in range(count)]


def test_a_late_reply_is_never_executed(server):
    server.script = [lambda _: [], lambda call: [chunk(call - 1, 1), chunk(call, 2)]]
    with Robot(server.url, stepped=True, timeout_s=0.5) as robot, robot.episode(PROMPT):
        with pytest.raises(RobotStop, match="late"):
            ticks(robot, 1)
        assert ticks(robot, 8) == [2] * 8


@pytest.mark.parametrize("stepped", [True, False])
@pytest.mark.parametrize(("value", "steps"), [(np.nan, 16), (np.inf, 16), (1, 7)])
def test_a_non_finite_or_short_chunk_stops_the_robot(server, value, steps, stepped):
    server.script = [lambda call: [chunk(call, value, steps)]]
    robot = Robot(server.url, stepped=stepped)
    with robot, robot.episode(PROMPT), pytest.raises(RobotStop, match="not 8 finite actions"):
        ticks(robot, 1)


def test_without_the_server_the_predictor_acts_for_a_bounded_time(server):
    server.schedule["local_fraction"] = 1
    robot = Robot(server.url, stepped=True, predictor=PREDICTING, max_covered=2, timeout_s=0.5)
    with robot, robot.episode(PROMPT) as episode:
        ticks(robot, 8)
        server.listener.socket.shutdown(2)
        server.drop(robot)
        ticks(robot, 16)
        with pytest.raises(RobotStop, match="unavailable"):
            ticks(robot, 1)
    assert [decision.source for decision in episode.decisions] == ["remote", "local", "local"]


def test_a_robot_reconnects_but_not_to_another_policy(server):
    with Robot(server.url, stepped=True, timeout_s=10) as robot, robot.episode(PROMPT):
        server.drop(robot)
        assert ticks(robot, 8) == [0.5] * 8
        server.policy["action_type"] = "velocity"
        server.drop(robot)
        with pytest.raises(RobotStop, match="another policy"):
            ticks(robot, 1)


def test_new_weights_wait_for_the_next_episode_and_the_old_predictor_stays_behind(server):
    def replace(fingerprint):
        server.policy["fingerprint"], old = fingerprint, server.sockets[-1]
        old.send(pack({"move": True}))
        eventually(lambda: robot._rig.remote.link.has_successor)
        return old

    with Robot(server.url, stepped=True, timeout_s=10, predictor=PREDICTING) as robot:
        with robot.episode(PROMPT):
            old = replace("second")
            assert ticks(robot, 16) == [0.5] * 16
            assert (old.state.name, robot.predictor) == ("OPEN", PREDICTING)
        with robot.episode(PROMPT):
            assert (ticks(robot, 1), robot.policy.fingerprint, robot.predictor) == ([0.5], "second", None)
        old = replace("third")
        eventually(lambda: old.state.name == "CLOSED")  # an idle robot does not hold up the update
        with robot.episode(PROMPT):
            assert (ticks(robot, 1), robot.policy.fingerprint) == ([0.5], "third")
            server.policy["fingerprint"] = "fourth"
            server.drop(robot)
            with pytest.raises(RobotStop, match="new weights"):
                ticks(robot, 8)


def test_a_predictor_for_another_policy_is_refused_at_connect(server):
    server.policy["fingerprint"] = "other"
    with pytest.raises(PredictorError, match="'mock' has other"):
        Robot(server.url, predictor=PREDICTING)


def test_a_closed_robot_stops_and_leaves_no_thread(server):
    before = set(threading.enumerate())
    with Robot(server.url) as robot, robot.episode(PROMPT):
        ticks(robot, 1)
        robot.close()
        with pytest.raises(RobotStop, match="closed"):
            ticks(robot, 1)
    eventually(lambda: set(threading.enumerate()) <= before)
    assert len(server.sockets) == 1


@pytest.mark.parametrize(
    ("option", "error"),
    [
        ({"url": "gpu-box:8000"}, "url: expected ws://"),
        ({"key": "a\nb"}, "key: expected one line"),
        ({"timeout_s": 0}, "timeout_s: expected a number"),
        ({"control_hz": "30"}, "control_hz: expected a number"),
        ({"jpeg_quality": 0}, "jpeg_quality: expected a number from 1 to 100"),
        ({"url": "wss://127.0.0.1:1", "ca_file": "/nowhere.pem"}, "ca_file: expected a file of PEM"),
    ],
)
def test_a_bad_argument_is_named(server, option, error):
    with pytest.raises(Refusal, match=error):
        Robot(**{"url": server.url, **option})


def test_the_prediction_that_asked_for_a_call_acts_only_if_the_call_is_refused(server):
    server.schedule |= {"mode": "risk", "local_fraction": 0.8, "risk_threshold": 0}
    answered, refused = (
        lambda call: [chunk(call, 1)],
        lambda call: [{"id": call, "error": {"code": "late", "detail": ""}}],
    )
    for second, expected in ((answered, ("remote", False)), (refused, ("local", True))):
        server.script = [answered, second]
        with Robot(server.url, stepped=True, predictor=PREDICTING) as robot, robot.episode(PROMPT) as episode:
            ticks(robot, 32)
        assert (episode.decisions[3].source, episode.decisions[3].covers) == expected
        assert server.calls[-1]["baton"]["risk"] == episode.decisions[3].risk > 0
