"""Hides the meshes that a camera cannot see. MuJoCo draws them all, and software GL spends its time on vertices."""

from typing import Any

import mujoco
import numpy as np

_HIDDEN_GROUP = 5


class Culler:
    """For square images."""

    def __init__(self, model: Any, data: Any) -> None:
        self._model, self._data = model, data
        self._meshes = np.flatnonzero(model.geom_type == mujoco.mjtGeom.mjGEOM_MESH)
        self._groups = model.geom_group[self._meshes]
        self._centres, self._halves = np.split(model.geom_aabb[self._meshes, None], 2, axis=2)

    def aim(self, camera: str) -> None:
        """A mesh is out of sight if its whole box is beyond one side of the view."""
        eye, slope = self._data.camera(camera), np.tan(np.radians(self._model.camera(camera).fovy[0]) / 2)
        outward = np.array([[1, 0, slope], [-1, 0, slope], [0, 1, slope], [0, -1, slope]]) @ eye.xmat.reshape(3, 3).T
        own = outward @ self._data.geom_xmat[self._meshes].reshape(-1, 3, 3)  # (mesh, side, 3), in each mesh's frame
        offsets = (self._data.geom_xpos[self._meshes] - eye.xpos) @ outward.T
        nearest = offsets + (own * self._centres - abs(own) * self._halves).sum(2)
        self._model.geom_group[self._meshes] = np.where((nearest > 0).any(1), _HIDDEN_GROUP, self._groups)
