"""What shrinking and compressing frames on the robot does to the demo policy's actions.

    python loadtests/frame_study.py

Each JSON line compares chunks, from the same noise, with those of frames that were sent whole and raw.
"""

import contextlib
import json

import numpy as np

from baton_client.frames import encode
from baton_client.wire import Floats
from baton_service.api.images import read_frame
from baton_service.demo import policy_settings
from baton_service.engine.engine import Engine
from baton_service.engine.request import Request
from baton_sim.world import TASKS, Frame, World

_FIRST_SEED, _EPISODES, _DECISIONS = 8_000_000, 4, 6
_CAMERA_SIZE = 240


def _scenes(steps: int) -> list[tuple[Frame, str]]:
    """Along the scripted experts' episodes."""
    scenes = []
    for task in TASKS:
        with contextlib.closing(World(task, _CAMERA_SIZE)) as world:
            for seed in range(_FIRST_SEED, _FIRST_SEED + _EPISODES):
                world.reset(seed)
                for tick in range(_DECISIONS * steps):
                    if tick % steps == 0:
                        scenes.append((world.observe(), world.prompt))
                    world.step(world.expert_action())
    return scenes


def main() -> None:
    engine = Engine(policy_settings("demo", compile=False))
    spec = engine.policy.spec
    scenes = _scenes(spec.executed_steps)

    def chunks(shrunk: bool, quality: int | None, noise: int = 0) -> tuple[Floats, float]:
        actions, sizes = [], []
        for index, (frame, prompt) in enumerate(scenes):
            sent = {c: encode(image, spec.resize[c] if shrunk else None, quality) for c, image in frame.images.items()}
            images = [read_frame(camera, image, spec) for camera, image in sent.items()]
            actions.append(engine.infer([Request(images, frame.state, prompt, spec.guidance, index + noise)])[0])
            sizes.append(sum(memoryview(image).nbytes for image in sent.values()))
        return np.array(actions)[:, : spec.executed_steps], float(np.mean(sizes))

    exact, _ = chunks(False, None)
    cases: dict[str, tuple[bool, int | None, int]] = {
        "other noise": (False, None, len(scenes)),
        "shrunk, raw": (True, None, 0),
    }
    cases |= {f"shrunk, JPEG {quality}": (True, quality, 0) for quality in (100, 98, 95, 90, 75, 50)}
    for name, case in cases.items():
        actions, size = chunks(*case)
        error = np.sqrt(np.mean((actions - exact) ** 2)) / exact.std()
        print(json.dumps({"frames": name, "bytes": round(size), "rms_over_spread": round(float(error), 4)}), flush=True)


if __name__ == "__main__":
    main()
