"""The served policy's successful episodes, which its predictor learns from."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np
from rich.progress import track

from baton_client import PolicySpec, Recorder, Robot, Schedule
from baton_client.recording import Recording
from baton_service.settings import PolicySettings
from baton_sim.demo import scratch_service
from baton_sim.fleet import Fleet, Rollout, run_episode
from baton_sim.recipe.demonstrations import FRAME_STRIDE
from baton_sim.suites import SUITES
from baton_sim.world import CAMERAS, TASKS, World
from baton_ulap import Trajectory


def record_rollouts(policy: PolicySettings, seeds: range, folder: Path, suite: str = "demo") -> None:
    folder.mkdir()
    with scratch_service(policy) as service:
        with Robot(service.settings.url) as robot:
            (folder / "policy.json").write_text(robot.policy.model_dump_json())
        run = Fleet(service, len(SUITES[suite]), None).run(Schedule(mode="remote"), seeds, FRAME_STRIDE, SUITES[suite])
        for rollout in track(run, "Recording the policy", total=len(seeds)):
            if rollout.success:
                frames = rollout.frames.values()
                np.savez(
                    folder / f"{rollout.seed}.npz",
                    prompt=TASKS[rollout.task.partition(":")[0]],
                    actions=rollout.actions,
                    ticks=list(rollout.frames),
                    states=[frame.state for frame in frames],
                    images=[[frame.images[camera] for frame in frames] for camera in CAMERAS],
                )


def load_rollouts(folder: Path) -> tuple[PolicySpec, list[Trajectory]]:
    trajectories = []
    for path in sorted(folder.glob("*.npz")):
        with np.load(path) as file:
            images = dict(zip(CAMERAS, file["images"], strict=True))
            trajectories.append(Trajectory(str(file["prompt"]), file["actions"], file["ticks"], images, file["states"]))
    return PolicySpec.model_validate_json((folder / "policy.json").read_text()), trajectories


def record_decisions(policy: PolicySettings, predictor: Path, seed: int, path: Path) -> None:
    """One recording that strings together the first tick of each decision, in two episodes."""
    with scratch_service(policy) as service, service.admin() as admin, tempfile.TemporaryDirectory() as folder:
        key = admin.post("/robots", json={"id": "arm", "schedule": {"local_fraction": 0.75}}).json()["key"]
        robot = Robot(
            service.settings.url, key, stepped=True, timeout_s=60, predictor=predictor, recorder=Recorder(folder)
        )
        with robot, contextlib.closing(World("drawer-open-v3")) as world:
            for offset in range(2):
                run_episode(world, robot, Rollout("drawer-open-v3", seed + offset))
        recordings = [Recording.load(recorded) for recorded in sorted(Path(folder).iterdir())]
    ticks = [tick for recording in recordings for tick in recording.ticks[:: robot.policy.executed_steps]]
    Recording(recordings[0].header, ticks, None).save(path)
