"""Drives a gymnasium environment whose observations hold `pixels` and `agent_pos`, as LeRobot's do.

With `baton serve demo` running, the defaults open a simulated drawer.
"""

import argparse
import os

import gymnasium

from baton_client import Recorder, Robot

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--url", default="ws://127.0.0.1:8000")
parser.add_argument("--env", default="baton_sim.gym:Baton/drawer-open-v3")
parser.add_argument("--prompt", default="open the drawer")
parser.add_argument("--episodes", type=int, default=3)
parser.add_argument("--record", help="a folder to record into")
options = parser.parse_args()

key, recorder = os.environ.get("BATON_KEY"), Recorder(options.record) if options.record else None
# Stepped, because a simulator waits for each decision.
with (
    gymnasium.make(options.env) as env,
    Robot(options.url, key, stepped=True, timeout_s=30, recorder=recorder) as robot,
):
    for number in range(options.episodes):
        seen, info = env.reset()
        with robot.episode(options.prompt) as episode:
            ended = cut_short = False
            while not (ended or cut_short):
                action = robot.act({"images": seen["pixels"], "state": seen["agent_pos"]})
                seen, _, ended, cut_short, info = env.step(action)
            episode.success = info.get("is_success")
        print(
            f"episode {number}: success {episode.success}, {episode.calls} calls in {len(episode.decisions)} decisions"
        )
