"""Replay a LeRobot dataset's episodes through `Robot`, and compare its actions with the recorded ones.

    python loadtests/dataset_replay.py URL DATASET --local-fractions 0 0.5 0.8 1

The replay is open loop: the robot gets the recorded observations, and its action history is the recorded actions.
Each JSON line is one local fraction of the predictor that is published at URL. Errors are in standard deviations of
the recorded actions. `hold` is scored on the same ticks. It stays at the position measured at each decision, or
repeats the previous action if the policy does not declare absolute actions whose joints are in its state.
"""

import argparse
import json
import math
from collections import Counter, defaultdict
from pathlib import Path

import numpy as np

from baton_cli.admin import Admin
from baton_cli.ulap_options import cameras
from baton_client import Limits, PolicySpec, Robot
from baton_client.schedule import Schedule
from baton_client.wire import Floats
from baton_sim.capacity.measure import enrolled
from baton_sim.capacity.replay import Kind
from baton_ulap.dataset import Dataset
from baton_ulap.episode import Episode

_TIMEOUT_S = 120
_MODEL_NAMES = {"remote": "vla", "local": "predictor"}


def replay_episodes(robot: Robot, episodes: list[Episode]) -> dict[str, object]:
    errors: dict[tuple[str, str], list[Floats]] = defaultdict(list)
    counts: Counter[str] = Counter()
    for recorded in episodes:
        with robot.episode(recorded.prompt, seed=recorded.files.index) as episode:
            for tick, expected in enumerate(recorded.actions):
                action = robot.act(recorded.read_observation(tick) if robot.needs_observation else None)
                robot.sent(expected)
                decision = episode.decisions[-1]
                if decision.tick:  # the first decision is always a call, and has no previous action
                    model = _MODEL_NAMES[decision.source]
                    errors[model, "model"].append(action - expected)
                    errors[model, "hold"].append(get_hold_action(robot.policy, recorded, decision.tick) - expected)
        counts.update(decisions=len(episode.decisions), calls=episode.calls)
        counts.update(ticks=episode.ticks, limited_ticks=episode.limited_ticks)

    std = np.concatenate([recorded.actions for recorded in episodes]).std(0)
    summaries: dict[str, dict[str, object]] = defaultdict(dict)
    for (model, subject), rows in errors.items():
        scaled = np.divide(np.stack(rows)[:, std > 0], std[std > 0], dtype=np.float32)
        summaries[model][subject] = summarize_errors(scaled)
    return {**counts, "calls_removed": round(1 - counts["calls"] / counts["decisions"], 3), **summaries}


def get_hold_action(policy: PolicySpec, recorded: Episode, tick: int) -> Floats:
    joints, state_names = policy.joint_names, policy.state_names or []
    if policy.action_type == "absolute" and joints and set(joints) <= set(state_names):
        return recorded.states[tick, [state_names.index(joint) for joint in joints]]
    return np.asarray(recorded.actions[tick - 1])


def summarize_errors(errors: Floats) -> dict[str, float]:
    """`errors` is (ticks, action_dim)."""
    statistics = {"rms": np.sqrt(np.mean(errors**2)), "mean": np.abs(errors).mean(), "median": np.median(abs(errors))}
    return {name: round(float(value), 3) for name, value in statistics.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("dataset", help="episodes that neither the policy nor the predictor was trained on")
    parser.add_argument("--local-fractions", type=float, nargs="+", default=[0, 0.5, 0.8, 1])
    parser.add_argument("--mode", choices=["fixed", "risk"], default="risk")
    parser.add_argument("--guidance", type=float, help="default: the policy's")
    parser.add_argument("--camera", action="append", metavar="POLICY'S=DATASET'S")
    parser.add_argument("--data-dir", type=Path, help="the directory of the service's admin token")
    options = parser.parse_args()

    admin = Admin(options.url, options.data_dir)
    policy = admin.policy(None)
    episodes, skipped = Dataset(options.dataset).select_episodes(
        policy, cameras(options.camera), min_episodes_per_task=1
    )
    print(json.dumps({"episodes": len(episodes), "skipped": skipped}), flush=True)
    for local_fraction in options.local_fractions:
        schedule = Schedule(mode=options.mode, local_fraction=local_fraction, guidance=options.guidance)
        with enrolled(admin.request, policy.name, [Kind(schedule=schedule)], "replay") as create_keys:
            (key,) = create_keys(1).values()
            limits = Limits(period=math.inf)  # no arm moves, so a wrapping angle need not stop the replay
            with Robot(options.url, key, stepped=True, limits=limits, timeout_s=_TIMEOUT_S, max_covered=0) as robot:
                result = replay_episodes(robot, episodes)
        print(json.dumps({"local_fraction": local_fraction, **result}), flush=True)


if __name__ == "__main__":
    main()
