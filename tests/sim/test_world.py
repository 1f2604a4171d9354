import contextlib

import numpy as np
import pytest

from baton_sim.world import CAMERAS, World


@pytest.mark.parametrize("task", ["door-open-v3", "pick-place-v3"])
def test_culling_changes_no_pixel(task):
    with contextlib.closing(World(task)) as world:
        groups, hidden = world._env.model.geom_group.copy(), 0
        world.reset(0)
        for tick in range(90):
            world.step(world.expert_action())
            for camera in CAMERAS if tick % 9 == 0 else ():
                culled = world.render(camera)
                hidden += (world._env.model.geom_group != groups).sum()
                world._env.model.geom_group = groups
                world._renderer.update_scene(world._env.data, CAMERAS[camera])
                np.testing.assert_array_equal(culled, world._renderer.render())
        assert hidden > 50
