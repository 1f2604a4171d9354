"""Training frames from Meta-World's scripted experts."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from baton_sim.world import MAX_STEPS, TASKS, World

HORIZON = 16
FRAME_STRIDE = 4
# Episodes run on past success, so that the last chunks hold real actions.
_TAIL_STEPS = HORIZON


def record_demonstrations(task: str, seeds: range, path: Path, *, jerky: bool = False) -> None:
    """Saves every few frames of the expert's successful episodes, each with the chunk that followed it.

    The arm executes the expert's action plus correlated noise, and the label is the clean action,
    so the data shows how to recover from a drift. With `jerky`, the labels also have a teleoperator's faults.
    """
    world = World(task)
    columns: dict[str, list[np.ndarray]] = defaultdict(list)
    for seed in seeds:
        rng = np.random.default_rng([seed, list(TASKS).index(task)])
        world.reset(seed)
        frames, actions, noise, done_at = {}, [], np.zeros(4), None
        faults = _faults(np.random.default_rng([seed, list(TASKS).index(task), 1]))
        for step in range(MAX_STEPS):
            if done_at is None and (step == 0 or step % FRAME_STRIDE == seed % FRAME_STRIDE):
                frames[step] = (world.observe(), world.landmarks())
            actions.append(world.expert_action())
            if jerky:
                gain, offset = next(faults)
                actions[-1][:3] = np.clip(actions[-1][:3] * gain + offset, -1, 1)
            noise = 0.6 * noise + rng.normal(0, 0.15, 4)
            if world.step(np.clip(actions[-1] + noise, -1, 1).astype(np.float32)) and done_at is None:
                done_at = step
            if done_at is not None and step == done_at + _TAIL_STEPS:
                for start, (frame, landmarks) in frames.items():
                    columns["images"].append(np.stack(list(frame.images.values())))
                    columns["state"].append(frame.state)
                    columns["landmarks"].append(landmarks)
                    columns["actions"].append(np.stack(actions[start : start + HORIZON]))
                break
    world.close()
    np.savez(path, allow_pickle=False, **{name: np.stack(rows) for name, rows in columns.items()})


def _faults(rng: np.random.Generator) -> Iterator[tuple[float, np.ndarray]]:
    """For each tick, a gain and an offset for the hand's motion: tremor throughout, and at times a pause or a jerk."""
    while True:
        kinds = [(1, np.zeros(3), 1), (0, np.zeros(3), int(rng.integers(2, 7))), (1, rng.normal(0, 0.6, 3), 2)]
        gain, jerk, ticks = kinds[rng.choice(3, p=(0.92, 0.04, 0.04))]
        for _ in range(ticks):
            yield gain, jerk + rng.normal(0, 0.2, 3)


def load_demonstrations(folder: Path) -> dict[str, np.ndarray]:
    """Joins every task's frames, adding a `task` column that indexes `TASKS`."""
    files = [dict(np.load(folder / f"{task}.npz")) for task in TASKS]
    for index, file in enumerate(files):
        file["task"] = np.full(len(file["state"]), index)
    return {name: np.concatenate([file[name] for file in files]) for name in files[0]}
