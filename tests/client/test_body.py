"""What a robot declares, what it sends, and the limits on what it executes."""

import io
import runpy
import time
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from baton_client import Limits, Refusal, Robot, RobotStop
from baton_client.frozen import FreezeWatch
from tests.client.mock import PREDICTING
from tests.samples import PROMPT, eventually, observation

NAMES = ["a", "b", "c", "d"]
CAMERAS = {"scene": (48, 64), "wrist": (48, 64, 3)}


@pytest.fixture
def arm(server):
    """A policy of joint positions, trained between −30 and 30 at 30 Hz: by default a step is at most 10."""
    server.policy |= {"joint_names": NAMES, "state_names": NAMES, "action_type": "absolute", "control_hz": 30}
    server.policy |= {"action_low": [-30] * 4, "action_high": [30] * 4}
    return server


def run(server, count, state=(0, 0, 0, 0), **options):
    with Robot(server.url, stepped=True, **options) as robot, robot.episode(PROMPT):
        return np.array([robot.act(observation(state=state)) for _ in range(count)])


@pytest.mark.parametrize(
    ("declared", "error"),
    [
        ({"cameras": {"scene": (48, 64)}}, r"cameras: expected the sizes of \['scene', 'wrist'\]"),
        ({"cameras": {**CAMERAS, "top": (48, 64)}}, "cameras: expected .* got .*top"),
        ({"cameras": {"scene": (64, 64), "wrist": (3, 48, 64)}}, r"cameras.wrist: expected \(height, width\)"),
        ({"cameras": CAMERAS}, "cameras.scene: expected the aspect ratio of 64 by 64"),
        ({"joint_names": ["a", "b", "c", "e"]}, "joint_names: expected .* in any order"),
        ({"joint_names": ["a", "a", "b", "c"]}, "joint_names: expected .* in any order"),
        ({"colour_order": "auto"}, "colour_order: expected 'rgb' or 'bgr'"),
        ({"limits": Limits(step=[1, 2])}, "limits.step: expected a number or 4 numbers"),
        ({"limits": Limits(high={"elbow": 1})}, "limits.high: expected .* a map from some of"),
        ({"limits": Limits(low=np.nan)}, "limits.low: expected"),
        ({"limits": Limits(low=40)}, "limits: expected low at most high"),
    ],
)
def test_what_does_not_fit_the_policy_is_an_error_at_connect(arm, declared, error):
    arm.policy["fixed_aspect"] = True
    with pytest.raises(Refusal, match=error):
        Robot(arm.url, **declared)


def test_named_joints_are_reordered_both_ways_and_never_without_the_states_names(arm):
    arm.usual, ours = [1, 2, 3, 4], ["b", "c", "d", "a"]
    actions = run(arm, 1, state=[0.2, 0.3, 0.4, 0.1], joint_names=ours, limits=Limits(high=[9, 9, 3.5, 9]))
    assert actions.tolist() == [[2, 3, 3.5, 1]]
    assert arm.calls[0]["state"] == pytest.approx([0.1, 0.2, 0.3, 0.4])
    arm.policy["state_names"] = None
    with pytest.raises(Refusal, match="--state-names"):
        Robot(arm.url, joint_names=ours)


def test_by_default_an_arm_walks_from_where_it_is_and_stays_in_the_training_range(arm):
    arm.usual = 100
    assert (
        pytest.approx(np.array([[-5, 5, 15, 25, 30, 30], [10, 20, 30, 30, 30, 30], [30] * 6, [35, 30, 30, 30, 30, 30]]))
        == run(arm, 6, state=[-15, 0, 25, 45]).T
    )


def test_users_set_their_own_limits_and_deltas_have_only_a_range(arm):
    arm.usual = 100
    assert run(arm, 2, limits=Limits(high=50, step={"a": 1, "d": np.inf}))[1] == pytest.approx([2, 20, 20, 50])
    arm.policy["action_type"] = "delta"
    assert run(arm, 1).tolist() == [[30] * 4]


def test_the_predictors_history_is_what_was_sent_to_the_motors(server):
    server.usual, server.schedule["local_fraction"] = 0.9, 1
    with Robot(server.url, stepped=True, predictor=PREDICTING, limits=Limits(high=0.5)) as robot, robot.episode(PROMPT):
        history = np.array([robot.act(observation()) for _ in range(8)])
        history[-1] = -0.25
        robot.sent(history[-1])
        expected = PREDICTING.predict(observation(), history, PROMPT).actions[0]
        assert history[0].tolist() == [0.5] * 4
        assert np.array_equal(robot.act(observation()), np.minimum(expected, 0.5))


def test_frames_are_shrunk_and_sent_as_jpeg_in_rgb_whatever_the_camera_does_to_its_buffer(server):
    server.policy["resize"] = {"scene": {"size": (64, 64), "keep_aspect": True, "filter": "point-bilinear"}}
    frame = np.full((480, 640, 3), (250, 100, 10), np.uint8)
    robot = Robot(server.url, colour_order="bgr", cameras=dict.fromkeys(CAMERAS, frame.shape))
    with robot, robot.episode(PROMPT):
        robot.ready({"images": dict.fromkeys(CAMERAS, frame), "state": [0] * 4})
        frame[:] = 0
        eventually(lambda: server.calls)
        with pytest.raises(RobotStop, match="scene: expected 480 by 640, as declared, got 64 by 64"):
            robot.act(observation())
    scene, wrist = (Image.open(io.BytesIO(server.calls[0]["images"][camera])) for camera in CAMERAS)
    assert (scene.format, scene.size, wrist.size) == ("JPEG", (64, 48), (640, 480))
    assert np.abs(np.array(scene, int) - (10, 100, 250)).max() <= 2


def test_a_frozen_camera_stops_the_robot_for_the_episode(server):
    with Robot(server.url, frozen_s=0.1, timeout_s=30) as robot, robot.episode(PROMPT):
        wrist = observation()["images"]["wrist"]

        def act(number):
            time.sleep(0.06)
            return robot.act({**observation(), "images": {**observation(number)["images"], "wrist": wrist}})

        with pytest.raises(RobotStop, match=r"images\.wrist: expected a live camera"):
            [act(number) for number in range(5)]
        with pytest.raises(RobotStop, match="live camera"):
            robot.ready(observation(7))


def test_a_slow_camera_or_one_changed_pixel_is_not_frozen():
    watch, frame = FreezeWatch(0.5), np.zeros((480, 640, 3), np.uint8)
    for tick in range(200):
        frame[1, 1, 0] = tick // 5
        watch.check({"still": frame, "slow": np.full_like(frame, tick // 20)}, tick / 50)
    with pytest.raises(Refusal, match=r"images\.still"):
        [watch.check({"still": frame}, 4 + tick / 50) for tick in range(60)]


def test_the_so101_example_drives_an_arm_that_clamps(arm):
    class Arm:
        action_features = dict.fromkeys(reversed(NAMES), float)
        observation_features = action_features | dict.fromkeys(CAMERAS, (64, 64, 3))

        def __init__(self):
            self.at, self.reads = dict.fromkeys(NAMES, 0.0), 0

        def get_observation(self):
            self.reads += 1
            return self.at | observation(self.reads)["images"]

        def send_action(self, goal):
            self.at = {joint: min(goal[joint], self.at[joint] + 2) for joint in goal}
            return self.at

    arm.usual, follower = [1, 3, 5, 100], Arm()
    runpy.run_path(Path(__file__).parents[2] / "examples/so101.py")["drive"](follower, arm.url, PROMPT, 0.4)
    assert follower.at == {"a": 1, "b": 3, "c": 5, "d": 24}
