"""Translates between what a robot senses and moves, and what its policy takes and gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from baton_client.errors import Refusal, describe
from baton_client.frames import snapshot
from baton_client.messages import PolicySpec
from baton_client.observation import check_size, read_cameras, read_fields, read_pixels, read_state
from baton_client.state_checks import find_position_indices
from baton_client.wire import Floats, Pixels

ColourOrder = Literal["rgb", "bgr"]


@dataclass(frozen=True)
class Sensed:
    """A valid observation, in RGB and in the policy's order."""

    images: dict[str, Pixels]
    state: Floats

    def copy(self) -> Sensed:
        return Sensed({camera: snapshot(frame) for camera, frame in self.images.items()}, self.state)


class Body:
    """Raises Refusal if what the robot declares does not fit the policy."""

    def __init__(
        self,
        policy: PolicySpec,
        cameras: Mapping[str, Sequence[int]] | None = None,
        joint_names: Sequence[str] | None = None,
        state_names: Sequence[str] | None = None,
        colour_order: ColourOrder = "rgb",
    ) -> None:
        if colour_order not in ("rgb", "bgr"):
            raise Refusal.invalid("colour_order", "'rgb' or 'bgr'", describe(colour_order))
        self.policy, self._channels = policy, np.s_[..., :: -1 if colour_order == "bgr" else 1]
        self._sizes = _declared_sizes(cameras, policy)
        self._joints = _positions("joint_names", joint_names, policy.joint_names, policy.action_dim)
        self._to_robot = np.argsort(self._joints)
        if state_names is None and (self._joints != np.arange(policy.action_dim)).any():
            state_names = joint_names  # a state left in the robot's order would be read as other joints
        self._state = _positions("state_names", state_names, policy.state_names, policy.state_dim)
        self._measured = find_position_indices(policy)

    def read(self, observation: Mapping[str, Any] | None) -> Sensed:
        """Its images are views of the caller's."""
        fields, policy, images = read_fields(observation), self.policy, {}
        for camera, sent in read_cameras(fields, policy.cameras, policy.optional_cameras).items():
            frame = read_pixels(f"images.{camera}", sent)
            size = (frame.shape[0], frame.shape[1])
            if camera not in self._sizes:
                check_size(f"images.{camera}", size, camera, policy)
            elif size != self._sizes[camera]:
                expected = "{} by {}, as declared".format(*self._sizes[camera])
                raise Refusal.invalid(f"images.{camera}", expected, "{} by {}".format(*size))
            images[camera] = frame[self._channels]
        return Sensed(images, read_state(fields, policy.state_dim)[self._state])

    def position(self, sensed: Sensed | None) -> Floats | None:
        """The action that would hold the arm where it is, if actions are positions that the state measures."""
        return None if self._measured is None or sensed is None else sensed.state[self._measured]

    def to_policy(self, actions: Floats) -> Floats:
        return actions[..., self._joints]

    def to_robot(self, actions: Floats) -> Floats:
        return actions[..., self._to_robot]


def _declared_sizes(cameras: Mapping[str, Sequence[int]] | None, policy: PolicySpec) -> dict[str, tuple[int, int]]:
    if cameras is None:
        return {}
    required = [camera for camera in policy.cameras if camera not in policy.optional_cameras]
    if not isinstance(cameras, Mapping) or not set(required) <= cameras.keys() <= policy.cameras.keys():
        optional = f", and any of {policy.optional_cameras}" * bool(policy.optional_cameras)
        raise Refusal.invalid("cameras", f"the sizes of {required}{optional}", describe(cameras))
    sizes = {}
    for camera, shape in cameras.items():
        match shape:
            case (int(height), int(width)) | (int(height), int(width), 3):
                sizes[camera] = (height, width)
                check_size(f"cameras.{camera}", (height, width), camera, policy)
            case _:
                raise Refusal.invalid(f"cameras.{camera}", "(height, width)", describe(shape))
    return sizes


def _positions(field: str, ours: Sequence[str] | None, theirs: list[str] | None, size: int) -> NDArray[np.intp]:
    """Where each of the policy's values lies among the robot's."""
    if ours is None:
        return np.arange(size)
    if theirs is None:
        option = "--" + field.replace("_", "-")
        raise Refusal("invalid", f"{field}: the policy has none to match the robot's with; serve it with {option}")
    if sorted(map(str, ours)) != sorted(theirs):
        raise Refusal.invalid(field, f"{theirs}, in any order", f"{ours!r:.500}")
    return np.array([list(ours).index(name) for name in theirs])
