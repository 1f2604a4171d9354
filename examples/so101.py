"""Drives an SO-101 in real time, through LeRobot's robot classes (`pip install "lerobot[feetech]"`).

Serve its policy with what the checkpoint does not record:

    names=shoulder_pan.pos,shoulder_lift.pos,elbow_flex.pos,wrist_flex.pos,wrist_roll.pos,gripper.pos
    baton serve CHECKPOINT --control-hz 30 --action-type absolute --joint-names $names --state-names $names
"""

import os
import sys
import time
from typing import Any

from baton_client import Robot, RobotStop

HZ = 30


def drive(arm: Any, url: str, prompt: str, seconds: float) -> None:
    """`arm` is a connected LeRobot robot that takes joint positions."""
    joints = list(arm.action_features)
    cameras = {name: shape for name, shape in arm.observation_features.items() if isinstance(shape, tuple)}
    robot = Robot(
        url, os.environ.get("BATON_KEY"), cameras=cameras, joint_names=joints, state_names=joints, control_hz=HZ
    )
    with robot, robot.episode(prompt):
        due = time.monotonic()
        for _ in range(round(seconds * HZ)):
            seen = arm.get_observation()
            action = robot.act({"images": {name: seen[name] for name in cameras}, "state": [seen[j] for j in joints]})
            sent = arm.send_action(dict(zip(joints, action.tolist(), strict=True)))
            robot.sent([sent[joint] for joint in joints])  # the arm's own limit may have changed it
            due = max(due + 1 / HZ, time.monotonic())
            time.sleep(max(0, due - time.monotonic()))


def run(arm: Any, url: str, prompt: str, seconds: float) -> None:
    """Connect `arm` and drive it. However that ends, its servos hold their last goal until Enter is pressed."""
    arm.config.disable_torque_on_disconnect = False
    with arm:
        try:
            drive(arm, url, prompt, seconds)
        except (RobotStop, KeyboardInterrupt) as stop:
            print(f"Stopped: {stop!r}")
        finally:
            input("Support the arm, then press Enter to release its motors. Ctrl-C exits with them holding.")
            arm.config.disable_torque_on_disconnect = True


if __name__ == "__main__":
    from lerobot.cameras.opencv import OpenCVCameraConfig
    from lerobot.robots.so_follower import SO101Follower, SO101FollowerConfig

    url, prompt = sys.argv[1:]
    lenses = {"front": 0, "wrist": 1}  # the policy's camera names, and their devices
    views = {
        name: OpenCVCameraConfig(index_or_path=index, fps=HZ, width=640, height=480) for name, index in lenses.items()
    }
    config = SO101FollowerConfig(port="/dev/ttyACM0", id="follower", cameras=views, max_relative_target=20.0)
    run(SO101Follower(config), url, prompt, seconds=30)
