"""What a predictor reads and predicts, and how that fits a policy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from baton_client.bundle import Manifest
from baton_client.messages import PolicySpec, Size
from baton_ulap.errors import TrainingError

_SPARE_STEPS = 8


@dataclass(frozen=True)
class Variant:
    cameras: Sequence[str] | None = None
    """None is all of the policy's that the data has."""
    image_size: Size | None = None
    """What frames are stretched to. None is the encoder's `image_size`, or else that of the first frames."""
    horizon: int | None = None
    """None is the executed steps and up to 8 more, which a real-time robot executes while it waits for a call."""
    previous_frames: bool = False
    relative_joints: Sequence[int] = ()
    """The actions, by index, that are predicted as offsets from the state of the same name, or else the same index."""
    instructions: Mapping[str, ArrayLike] | None = None
    """An embedding of each prompt, in place of a learnt one for each task."""

    def manifest(self, policy: PolicySpec, tasks: list[str], cameras: Mapping[str, Size]) -> Manifest:
        steps = policy.executed_steps
        if self.horizon is not None and self.horizon < steps:
            raise TrainingError(f"horizon: expected at least the policy's {steps} executed steps, got {self.horizon}")
        return Manifest(
            policy_fingerprint=policy.fingerprint,
            tasks=tasks,
            cameras=dict(cameras),
            state_dim=policy.state_dim,
            action_dim=policy.action_dim,
            steps=steps,
            horizon=self.horizon or steps + min(steps, _SPARE_STEPS),
            previous_frames=self.previous_frames,
        )

    def anchors(self, policy: PolicySpec) -> Tensor:
        """For each action, the index of the state value that it is relative to, or -1."""
        anchors = torch.full([policy.action_dim], -1)
        if self.relative_joints and policy.action_type in ("delta", "velocity"):
            raise TrainingError(f"relative: expected a policy of absolute actions, got one of {policy.action_type}")
        for joint in self.relative_joints:
            if policy.joint_names and policy.state_names and policy.joint_names[joint] in policy.state_names:
                anchors[joint] = policy.state_names.index(policy.joint_names[joint])
            elif not policy.state_names and policy.state_dim == policy.action_dim:
                anchors[joint] = joint
            else:
                name = policy.joint_names[joint] if policy.joint_names else joint
                raise TrainingError(f"relative: expected a state value for the action {name!r}, got none of that name")
        return anchors

    def instruction_table(self, tasks: Sequence[str]) -> Tensor | None:
        if self.instructions is None:
            return None
        if missing := [task for task in tasks if task not in self.instructions]:
            raise TrainingError(f"instructions: expected an embedding of every prompt, got none for {missing[:5]}")
        try:
            table = torch.stack([torch.as_tensor(self.instructions[task], dtype=torch.float32) for task in tasks])
            if table.ndim != 2 or table.shape[1] < 2 or not table.isfinite().all():
                raise ValueError(f"their shape is {tuple(table.shape)}, or a value is not finite")
        except (RuntimeError, TypeError, ValueError) as error:
            raise TrainingError(f"instructions: expected finite vectors of one length, but {error}") from error
        return table
