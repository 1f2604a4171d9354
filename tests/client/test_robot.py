"""The client against the real service."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from baton_client import BatonError, Predictor, Refusal, Robot, RobotStop
from baton_service.demo import PREDICTOR
from tests.samples import PROMPT, eventually, observation

STEPS = 8


@pytest.fixture
def connect(service, enrol):
    robots = []

    def robot(**schedule):
        robot_id, key = enrol(**schedule)
        robots.append(Robot(service.settings.url, key=key, stepped=True, predictor=PREDICTOR, timeout_s=30))
        return robots[-1], f"/robots/{robot_id}"

    yield robot
    for opened in robots:
        opened.close()


def decide(robot, decisions):
    return np.array([robot.act(observation(tick // STEPS)) for tick in range(decisions * STEPS)])


def sources(episode):
    return "".join(decision.source[0] for decision in episode.decisions)


def test_a_robot_drives_with_neither_torch_nor_ray(service, enrol):
    program = f"""
import sys, numpy as np
from baton_client import Robot
image = np.zeros((64, 64, 3), np.uint8)
key = {enrol(local_fraction=1)[1]!r}
with Robot({service.settings.url!r}, key=key, stepped=True, predictor={str(PREDICTOR)!r}, timeout_s=30) as robot:
    with robot.episode({PROMPT!r}) as episode:
        for _ in range(16):
            robot.act({{"images": {{"scene": image, "wrist": image}}, "state": [0, 0.6, 0.2, 1]}})
print([decision.source for decision in episode.decisions], {{"torch", "ray", "lerobot"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "['remote', 'local'] set()\n"


def test_a_fixed_schedule_interleaves_and_every_risk_reaches_the_coordinator(connect, admin):
    robot, path = connect(local_fraction=0.75)
    with robot.episode(PROMPT) as episode:
        decide(robot, 7)
    assert sources(episode) == "rlllrll"
    eventually(lambda: admin.get(path).json()["local_decisions"] == 5)
    status = admin.get(path).json()
    assert status["calls"] == episode.calls == 2
    assert status["recent_risks"] == [decision.risk for decision in episode.decisions if decision.source == "local"]


def test_unfamiliar_scenes_bring_calls_forward_under_the_risk_schedule(connect):
    robot, _ = connect(mode="risk", local_fraction=0.8)
    with robot.episode(PROMPT) as episode:
        decide(robot, 9)  # frames of noise
    assert sources(episode) == "rllrllllr"
    assert episode.decisions[3].risk >= 0.6


def test_a_local_chunk_follows_from_the_actions_that_were_executed(connect):
    robot, _ = connect(local_fraction=1)
    with robot.episode(PROMPT):
        remote, first, second = decide(robot, 3).reshape(3, STEPS, 4)
    predictor, limits = Predictor(PREDICTOR), np.array([robot.limits.low, robot.limits.high], np.float32)
    assert np.array_equal(first, predictor.predict(observation(1), remote, PROMPT).actions.clip(*limits))
    assert np.array_equal(second, predictor.predict(observation(2), first, PROMPT).actions.clip(*limits))


def test_the_predictor_never_acts_on_a_task_it_was_not_trained_for(connect):
    robot, _ = connect(local_fraction=1)
    with robot.episode("fold the towel") as episode:
        decide(robot, 3)
    assert sources(episode) == "rrr"


def test_a_new_episode_starts_from_a_call_and_nothing_left_over(connect):
    robot, _ = connect(local_fraction=1)
    firsts = []
    for _ in range(2):
        with robot.episode(PROMPT, seed=5) as episode:
            firsts.append(robot.act(observation()))
        assert sources(episode) == "r"
    assert np.array_equal(*firsts)
    with pytest.raises(BatonError, match="needs an episode"):
        robot.act(observation())


def test_a_schedule_change_arrives_within_a_second_and_earlier_calls_earn_no_credit(connect, admin):
    robot, path = connect()
    with robot.episode(PROMPT) as episode, ThreadPoolExecutor() as thread:
        decide(robot, 4)
        thread.submit(admin.patch, f"{path}/schedule", json={"local_fraction": 0.5})
        eventually(lambda: robot.schedule.local_fraction == 0.5, seconds=1)
        decide(robot, 4)
    assert sources(episode) == "rrrr" + "lrlr"


def test_a_pause_stops_the_robot_mid_chunk_and_the_next_episode_starts_with_a_call(connect, admin):
    robot, path = connect(local_fraction=1)
    with robot.episode(PROMPT) as episode:
        decide(robot, 1)
        robot.act(observation())
        admin.patch(f"{path}/schedule", json={"paused": True})
        eventually(lambda: robot.schedule.paused)
        with pytest.raises(RobotStop, match="paused"):
            robot.act(observation())
    admin.patch(f"{path}/schedule", json={"paused": False})
    eventually(lambda: not robot.schedule.paused)
    with robot.episode(PROMPT) as next_episode:
        robot.act(observation())
    assert (sources(episode), sources(next_episode)) == ("rl", "r")


def test_a_removed_robot_stops_even_if_it_would_never_call_again(connect, admin):
    robot, path = connect(local_fraction=1)
    with robot.episode(PROMPT):
        decide(robot, 1)
        admin.delete(path)
        with pytest.raises(RobotStop, match="unauthorized"):
            eventually(lambda: robot.act(observation()) is None)


def test_the_predictor_covers_a_spent_budget_for_a_bounded_time(connect):
    robot, _ = connect(calls_per_minute=0.1, burst=1)
    with robot.episode(PROMPT) as episode, pytest.raises(RobotStop, match="over_budget") as stop:
        decide(robot, 10)
    assert sources(episode) == "rlll"
    assert stop.value.reason.retry_after_ms > 0


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (observation(state=[np.nan] * 4), "state: expected 4 finite numbers"),
        (observation(state="0 0 0 0"), "state: expected 4 finite numbers"),
        (observation(images=None), "images: expected the cameras"),
        (observation(images={"scene": [[1], [1, 2]], "wrist": []}), "images.scene: expected an image of shape"),
        (None, "observation: expected a map"),
    ],
)
def test_a_bad_observation_stops_the_robot_whoever_would_decide(connect, bad, error):
    robot, _ = connect(local_fraction=1)
    with robot.episode(PROMPT), pytest.raises(RobotStop, match=error):
        robot.act(bad)
    with robot.episode(PROMPT):
        decide(robot, 1)
        with pytest.raises(RobotStop, match=error):
            robot.act(bad)


def test_a_wrong_key_or_policy_is_refused_at_connect(service):
    with pytest.raises(Refusal, match="policy: expected 'demo', got 'other'"):
        Robot(f"{service.settings.url}/v1/policies/other/stream")
    with pytest.raises(Refusal, match="unknown"):
        Robot(service.settings.url, key="btn_wrong")
