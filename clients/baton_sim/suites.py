"""Sets of tasks for the demo policy. A task is Meta-World's name, then a colon and a twist if it has one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton_client.wire import Floats
from baton_sim.world import IMAGE_SIZE, TASKS, World


@dataclass(frozen=True)
class Twist:
    reach: tuple[float, float] = (0, 1)
    """How far to either side things are placed, as a share of the way from the middle of Meta-World's range."""
    speed: float = 0
    """Metres a tick, at which the fixture slides from side to side over that range."""
    tolerance: float | None = None
    """Metres from the goal that count as done, in place of Meta-World's 0.07."""


_MIDDLE = (0, 1 / 3)
TWISTS = {
    "middle": Twist(_MIDDLE),
    "outer": Twist((1 / 3, 1)),
    "fine": Twist(_MIDDLE, tolerance=0.04),
    "drifting": Twist(_MIDDLE, speed=0.001),
    "moving": Twist(speed=0.003),
}
_FIXTURES = {
    "button-press-v3": "box",
    "door-open-v3": "door",
    "drawer-open-v3": "drawer",
    "faucet-open-v3": "faucetBase",
    "handle-press-v3": "box",
    "plate-slide-v3": "puck_goal",
    "window-open-v3": "window",
}
SUITES = {
    "demo": list(TASKS),
    "middle": [f"{task}:middle" for task in TASKS],
    "hard": [
        *(f"{task}-v3:outer" for task in ("drawer-open", "pick-place", "plate-slide", "window-open")),
        *(f"{task}-v3:drifting" for task in ("button-press", "drawer-open", "plate-slide")),
        "pick-place-v3:fine",
    ],
    "moving": [f"{task}:moving" for task in _FIXTURES],
}


def make_world(name: str, image_size: int = IMAGE_SIZE) -> World:
    task, _, twist = name.partition(":")
    return _Twisted(task, TWISTS[twist], image_size) if twist else World(task, image_size)


class _Twisted(World):
    def __init__(self, task: str, twist: Twist, image_size: int) -> None:
        super().__init__(task, image_size)
        self._twist, self._env._get_state_rand_vec = twist, self._place
        self._fixture = self._env.model.body(_FIXTURES[task]) if twist.speed else None
        sites = map(self._env.model.site, range(self._env.model.nsite))
        self._markers = [site for site in sites if site.name in ("goal", "goal_open") and not site.bodyid]
        self._velocity = 0.0

    def reset(self, seed: int) -> None:
        super().reset(seed)
        self._velocity = self._twist.speed * self._env.np_random.choice((-1, 1))

    def step(self, action: Floats) -> bool:
        if self._fixture:
            space = self._env._random_reset_space
            if not space.low[-3] <= self._fixture.pos[0] + self._velocity <= space.high[-3]:
                self._velocity *= -1
            for moved in (self._fixture, *self._markers):
                moved.pos[0] += self._velocity
            self._env._target_pos = self._env._target_pos + np.array([self._velocity, 0, 0])
        return super().step(action)

    def _is_done(self, info: dict[str, Any]) -> bool:
        return bool(info["obj_to_target"] <= self._twist.tolerance) if self._twist.tolerance else super()._is_done(info)

    def _place(self) -> NDArray[np.float64]:
        """Meta-World's draw is the (x, y, z) of one thing or two, and x is to the side."""
        space, rng = self._env._random_reset_space, self._env.np_random
        shares = rng.uniform(-1, 1, space.shape)
        shares[::3] = np.copysign(np.interp(abs(shares[::3]), (0, 1), self._twist.reach), shares[::3])
        return np.asarray(space.low + (space.high - space.low) * (shares + 1) / 2)
