"""The demo's arms as gymnasium environments, such as `baton_sim.gym:Baton/drawer-open-v3`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from baton_client.wire import Floats
from baton_sim.world import CAMERAS, IMAGE_SIZE, MAX_STEPS, TASKS, World


class ArmEnv(gymnasium.Env[dict[str, Any], Floats]):
    """Observations are laid out as in LeRobot's environments."""

    def __init__(self, task: str, image_size: int = IMAGE_SIZE) -> None:
        self._world = World(task, image_size)
        pixels = spaces.Dict({camera: spaces.Box(0, 255, (image_size, image_size, 3), np.uint8) for camera in CAMERAS})
        self.observation_space = spaces.Dict(pixels=pixels, agent_pos=spaces.Box(-2, 2, (4,)))
        self.action_space = spaces.Box(-1, 1, (4,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._world.reset(int(self.np_random.integers(2**31)))
        return self._observe(), {}

    def step(self, action: Floats) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        done = self._world.step(action)
        return self._observe(), float(done), done, False, {"is_success": done}

    def close(self) -> None:
        self._world.close()

    def _observe(self) -> dict[str, Any]:
        frame = self._world.observe()
        return {"pixels": frame.images, "agent_pos": frame.state}


for _task in TASKS:
    gymnasium.register(f"Baton/{_task}", f"{__name__}:ArmEnv", max_episode_steps=MAX_STEPS, kwargs={"task": _task})
