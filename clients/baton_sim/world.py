"""One simulated Sawyer arm on a Meta-World task, seen through two small cameras."""

import os
import sys
import threading
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton_client.wire import Floats, Pixels
from baton_service.errors import SetupError

# MuJoCo picks its GL back end when it is first imported. Frames this small render faster on one thread.
if sys.platform == "linux":
    os.environ.setdefault("MUJOCO_GL", "egl")
    os.environ.setdefault("LP_NUM_THREADS", "0")

_NO_GL = "the simulator cannot render ({}); on Debian or Ubuntu: `apt install libegl1 libegl-mesa0 libgl1-mesa-dri`"
try:
    import metaworld.policies
    import mujoco

    from baton_sim.culling import Culler
except (ImportError, AttributeError) as error:  # PyOpenGL raises the latter when it finds no EGL library
    raise SetupError(_NO_GL.format(error)) from error

TASKS = {
    "button-press-v3": "press the button",
    "door-open-v3": "open the door",
    "drawer-open-v3": "open the drawer",
    "faucet-open-v3": "turn the faucet on",
    "handle-press-v3": "press the handle down",
    "pick-place-v3": "carry the puck to the goal",
    "plate-slide-v3": "slide the plate into the goal",
    "window-open-v3": "slide the window open",
}
CAMERAS = {"scene": "corner4", "wrist": "gripperPOV"}
IMAGE_SIZE = 64
MAX_STEPS = 200
_GL = threading.Lock()  # Mesa's software renderer has crashed with contexts at work on several threads


@dataclass(frozen=True)
class Frame:
    """What a robot senses: camera images, then hand position and gripper opening."""

    images: dict[str, Pixels]
    state: Floats


class World:
    """Owns a GL context, so only the thread that made it may use it."""

    def __init__(self, task: str, image_size: int = IMAGE_SIZE) -> None:
        self.prompt = TASKS[task]
        self._env = metaworld.ALL_V3_ENVIRONMENTS[task]()
        # Meta-World's public interface cycles through 50 stored placements; these flags draw one per seed.
        self._env._set_task_called = self._env.seeded_rand_vec = True
        self._env._freeze_rand_vec = self._env._partially_observable = False
        del self._env.sawyer_observation_space  # cached with the goal hidden, which blinds the expert
        self._expert = metaworld.policies.ENV_POLICY_MAP[task]()
        self._truth: NDArray[np.float64] = np.zeros(39)

        # The stock scene camera hangs upside down and takes in mostly floor.
        scene = self._env.model.camera(CAMERAS["scene"])
        mujoco.mju_mulQuat(scene.quat, scene.quat.copy(), np.array([0.0, 0.0, 0.0, 1.0]))
        scene.fovy = 44

        # Software rendering spends nine tenths of its time on these effects.
        self._env.model.vis.quality.offsamples = 0
        self._env.model.vis.quality.shadowsize = 0
        try:
            with _GL:
                self._renderer = mujoco.Renderer(self._env.model, image_size, image_size)
        except Exception as error:  # each GL back end has its own types
            raise SetupError(_NO_GL.format(error)) from error
        for effect in ("SHADOW", "REFLECTION", "SKYBOX"):
            self._renderer.scene.flags[getattr(mujoco.mjtRndFlag, f"mjRND_{effect}")] = False
        self._culler = Culler(self._env.model, self._env.data)

    def reset(self, seed: int) -> None:
        self._env.seed(seed)
        self._truth, _ = self._env.reset()

    def step(self, action: Floats) -> bool:
        """Moves the arm for one control tick, and says whether the task is done."""
        self._truth, _, _, _, info = self._env.step(action)
        return self._is_done(info)

    def observe(self) -> Frame:
        return Frame({name: self.render(name) for name in CAMERAS}, self._truth[:4].astype(np.float32))

    def render(self, camera: str) -> Pixels:
        self._culler.aim(CAMERAS[camera])
        self._renderer.update_scene(self._env.data, CAMERAS[camera])
        with _GL:
            return np.asarray(self._renderer.render())

    @property
    def hand(self) -> Floats:
        return self._truth[:3].astype(np.float32)

    def landmarks(self) -> Floats:
        """The object and the goal, as offsets from the hand. A training target, which no robot senses."""
        hand = self._truth[:3]
        return np.concatenate([self._truth[4:7] - hand, self._truth[-3:] - hand]).astype(np.float32)

    def expert_action(self) -> Floats:
        with warnings.catch_warnings(action="ignore"):  # the scripts warn that their output will be clipped
            return np.asarray(np.clip(self._expert.get_action(self._truth.copy()), -1, 1), dtype=np.float32)

    def close(self) -> None:
        with _GL:
            self._renderer.close()

    def _is_done(self, info: dict[str, Any]) -> bool:
        return bool(info["success"])
