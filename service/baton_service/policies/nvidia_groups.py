"""Converts states and actions between robot units and model units, by joint group, as NVIDIA's processor does."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

Array = NDArray[np.float64]
POSE_SIZES = {"XYZ_ROT6D": 9, "XYZ_ROTVEC": 6}


class Scaling(NamedTuple):
    """value = center + scale × normalized. Both are (size,), or (steps, size) for per-step statistics."""

    center: Array
    scale: Array
    is_constant: NDArray[np.bool_]
    """Where the normalized value is 0, whatever the value."""
    is_bounded: bool
    """Whether normalized values lie in -1..1."""

    @classmethod
    def from_interval(cls, low: Array, high: Array) -> "Scaling":
        return cls((low + high) / 2, (high - low) / 2, np.isclose(high, low), is_bounded=True)

    @classmethod
    def from_mean_std(cls, mean: Array, std: Array) -> "Scaling":
        """A value whose `std` is 0 is not scaled or shifted."""
        is_varying = std != 0
        return cls(np.where(is_varying, mean, 0), np.where(is_varying, std, 1), np.zeros_like(is_varying), False)

    def normalize(self, values: Array) -> Array:
        """`values` is (B, size) or (B, steps, size)."""
        center, scale, is_constant = self._get_rows(values)
        return np.where(is_constant, 0, (values - center) / np.where(is_constant, 1, scale))

    def unnormalize(self, values: Array) -> Array:
        center, scale, _ = self._get_rows(values)
        return np.asarray(center + scale * (values.clip(-1, 1) if self.is_bounded else values))

    def _get_rows(self, values: Array) -> list[Any]:
        arrays = (self.center, self.scale, self.is_constant)
        return [array[: values.shape[1]] if array.ndim == 2 else array for array in arrays]


@dataclass(frozen=True)
class JointGroup:
    name: str
    columns: slice
    """Within the robot's state or action vector."""
    low: Array
    """The training minimum in robot units."""
    high: Array
    scaling: Scaling | None
    """None for a state group that the model reads as sines and cosines."""
    reference_columns: slice | None = None
    """For a relative action group, the state columns that it is relative to."""
    pose_format: str | None = None
    """For a relative end-effector pose, a key of POSE_SIZES."""


@dataclass(frozen=True)
class GroupCodec:
    """States are (B, state_dim), and actions are (B, steps, action_dim)."""

    state_groups: list[JointGroup]
    action_groups: list[JointGroup]
    clip_outliers: bool
    exclude_state: bool

    def normalize_state(self, state: Array) -> Array:
        """Return the normalized state. Sine and cosine groups remain angles."""
        if self.exclude_state:
            return np.zeros_like(state)
        parts = []
        for group in self.state_groups:
            values = state[:, group.columns]
            # The model has only seen one value of a constant, and a tiny std would amplify its sensor noise.
            values = np.where(np.isclose(group.high, group.low), values.clip(group.low, group.high), values)
            if group.scaling:
                values = group.scaling.normalize(values)
                if self.clip_outliers and group.scaling.is_bounded:
                    values = values.clip(-1, 1)
            parts.append(values)
        return np.concatenate(parts, -1)

    def normalize_actions(self, actions: Array, state: Array) -> Array:
        """Return the training target for `actions`, given the robot's `state`."""
        parts = []
        for group in self.action_groups:
            values = actions[..., group.columns]
            if group.reference_columns:
                reference = state[:, None, group.reference_columns]
                if group.pose_format:
                    values = _compose_poses(reference, values, group.pose_format, invert_reference=True)
                else:
                    values = values - reference
            parts.append(group.scaling.normalize(values) if group.scaling else values)
        # A row's padding is all zeros, which is no rotation.
        normalized = np.nan_to_num(np.concatenate(parts, -1))
        return normalized.clip(-1, 1) if self.clip_outliers else normalized

    def unnormalize_actions(self, actions: Array, state: Array) -> Array:
        """Return absolute actions in robot units. They are NaN if a reference pose in `state` has no valid rotation."""
        parts = []
        for group in self.action_groups:
            values = actions[..., group.columns]
            if group.scaling:
                values = group.scaling.unnormalize(values)
            if group.reference_columns:
                reference = state[:, None, group.reference_columns]
                values = (
                    _compose_poses(reference, values, group.pose_format) if group.pose_format else values + reference
                )
            parts.append(values)
        return np.concatenate(parts, -1)


def _compose_poses(reference: Array, poses: Array, pose_format: str, *, invert_reference: bool = False) -> Array:
    """Return the rigid transform reference · pose, or reference⁻¹ · pose, for each pose."""
    rotation, origin = _get_rotation_matrices(reference, pose_format), reference[..., :3]
    if invert_reference:
        rotation = rotation.swapaxes(-1, -2)
        origin = -np.einsum("...ij,...j->...i", rotation, origin)
    positions = origin + np.einsum("...ij,...j->...i", rotation, poses[..., :3])
    matrices = rotation @ _get_rotation_matrices(poses, pose_format)
    if pose_format == "XYZ_ROT6D":
        return np.concatenate([positions, matrices[..., 0, :], matrices[..., 1, :]], -1)
    is_finite = np.isfinite(matrices).all((-1, -2))  # SciPy would fail the whole batch for one NaN
    vectors = np.full(positions.shape, np.nan)
    vectors[is_finite] = Rotation.from_matrix(matrices[is_finite]).as_rotvec()
    return np.concatenate([positions, vectors], -1)


def _get_rotation_matrices(poses: Array, pose_format: str) -> Array:
    if pose_format == "XYZ_ROTVEC":
        return np.reshape(Rotation.from_rotvec(poses[..., 3:].reshape(-1, 3)).as_matrix(), (*poses.shape[:-1], 3, 3))
    # The six values are the first two rows of the matrix, which Gram-Schmidt makes orthonormal.
    with np.errstate(invalid="ignore"):
        first = poses[..., 3:6] / np.linalg.norm(poses[..., 3:6], axis=-1, keepdims=True)
        second = poses[..., 6:] - np.sum(first * poses[..., 6:], -1, keepdims=True) * first
        second /= np.linalg.norm(second, axis=-1, keepdims=True)
    return np.stack([first, second, np.cross(first, second)], -2)
