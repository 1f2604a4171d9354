"""Tasks completed a minute as robots are added past one GPU's capacity, with fixed budgets and with elastic ones.

    python loadtests/fleet_study.py PREDICTOR OUT_DIR     # with `baton serve demo` running

The clock is simulated, with the real planner, queue, admission and allocator on π0.5's H100 latency table. The arms are
Meta-World's, and their chunks come from the served demo policy and PREDICTOR. Run again, it goes on where it stopped.
"""

import argparse
import contextlib
import itertools
import json
import random
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from baton_client import Robot, Schedule
from baton_report import PLOT_STYLE
from baton_sim.capacity.replay import Kind
from baton_sim.capacity.simulation import Engine, Simulation
from baton_sim.demo import seed_block
from baton_sim.evaluation.arm import Arm, Attempt
from baton_sim.evaluation.environments import Source
from baton_sim.evaluation.summary import wilson
from queue_study import ENGINES

_SCHEDULES = {
    "fixed at 0": Schedule(),
    "fixed at 0.8": Schedule(local_fraction=0.8),
    "elastic, 0 to 0.8": Schedule(max_local_fraction=0.8),
}
_ENGINE = Engine(ENGINES["pi05"])
_WARM_UP_S, _EPISODE_S = 3, 2.0  # longer than the longest episode, and than a usual one
_CONTROL_HZ = 80  # Meta-World's


def _admitted(budget: str, count: int) -> int:
    return len(Simulation(_ENGINE, [Kind(control_hz=_CONTROL_HZ, schedule=_SCHEDULES[budget])], count).robots)


def _point(url: str, predictor: Path, budget: str, count: int, episodes: int, seed: int) -> dict[str, Any]:
    source, seeds, ended = Source.named("hard", None, {}), iter(seed_block(seed)), list[bool]()
    tasks, kind = itertools.cycle(source.tasks), Kind(control_hz=_CONTROL_HZ, schedule=_SCHEDULES[budget])
    seconds = episodes * _EPISODE_S / count

    with contextlib.ExitStack() as stack:
        robot = stack.enter_context(Robot(url, stepped=True, timeout_s=120, predictor=predictor))

        def make_arm(kind: Kind, dice: random.Random, window: tuple[float, float]) -> Arm:
            environment, arms = stack.enter_context(contextlib.closing(source.open(next(tasks)))), list[Arm]()

            def begin() -> Attempt:
                ended.extend(bool(arm.attempt.success) for arm in arms if window[0] <= arm.next_tick < window[1])
                return Attempt(environment, next(seeds), 0)

            arms.append(Arm(kind, robot, begin, dice, window))
            return arms[0]

        trial = Simulation(_ENGINE, [kind], count, seconds, warm_up_s=_WARM_UP_S, make_robot=make_arm).run()
    figures = {"episodes": len(ended), "success": wilson(ended), "tasks_a_minute": 60 * sum(ended) / seconds}
    return {
        "budget": budget,
        **figures,
        **trial.model_dump(include={"robots", "starved", "calls_per_s"}),
    }


def _plot(points: list[dict[str, Any]], robots: list[int], path: Path) -> None:
    with matplotlib.rc_context(PLOT_STYLE):
        figure = Figure((9, 3.4), layout="constrained")
        rate, success = figure.subplots(1, 2)
        for budget in _SCHEDULES:
            by_count = {point["robots"]: point for point in points if point["budget"] == budget}
            line = [by_count[_admitted(budget, count)] for count in robots]
            rate.plot(robots, [point["tasks_a_minute"] for point in line], "o-", label=budget)
            value, low, high = ([100 * point["success"][part] for point in line] for part in ("value", "low", "high"))
            success.plot(robots, value, "o-")
            success.fill_between(robots, low, high, alpha=0.15)
        rate.set(xlabel="Robots", title="Tasks completed a minute", ylim=(0, None))
        success.set(xlabel="Robots", title="Success of those admitted, %")
        rate.legend(frameon=False, title="Local fraction")
        figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("predictor", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--robots", type=int, nargs="+", default=[8, 16, 32], help="each takes 150 MB")
    parser.add_argument("--episodes", type=int, default=560, help="about so many for each point")
    parser.add_argument("--seed", type=int, default=20)
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    (file := options.out / "points.jsonl").touch()
    points = [json.loads(line) for line in file.read_text().splitlines()]
    wanted = {(budget, _admitted(budget, count)) for budget in _SCHEDULES for count in options.robots}
    lacking = wanted - {(p["budget"], p["robots"]) for p in points}
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        shared = (options.url, options.predictor)
        jobs = [pool.submit(_point, *shared, *point, options.episodes, options.seed) for point in sorted(lacking)]
        for job in as_completed(jobs):
            points.append(job.result())
            with file.open("a") as lines:
                print(json.dumps(points[-1]), file=lines)
            print(json.dumps(points[-1]), flush=True)
    _plot(points, options.robots, options.out / "budgets.png")


if __name__ == "__main__":
    main()
