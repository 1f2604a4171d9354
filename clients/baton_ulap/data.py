"""From whole episodes to training examples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton_client.bundle import Manifest
from baton_client.wire import Floats, Pixels
from baton_ulap.errors import TrainingError

_VALIDATION, _TEST, _OF = 0, 5, 10


@dataclass(frozen=True)
class Trajectory:
    """One successful episode."""

    prompt: str
    actions: Floats  # (ticks, action_dim): what was executed
    ticks: Sequence[int]  # at which the frames below were taken, each before that tick's action
    images: Mapping[str, Pixels]  # camera to (frames, height, width, 3)
    states: Floats  # (frames, state_dim)
    local: NDArray[np.bool_] | None = None
    """(ticks,): the actions that a predictor chose. They are history, but never targets."""
    source: str | None = None
    """Changes whenever the frames do. With it, their features are cached."""

    def usable(self, manifest: Manifest) -> NDArray[np.intp]:
        """The frames that have a whole chunk before them, since an episode's first decision is never local."""
        ticks = np.asarray(self.ticks, int)
        usable = (ticks >= manifest.steps) & np.isin(ticks, np.flatnonzero(self.targets))
        return np.flatnonzero(usable & np.isin(ticks - manifest.steps * manifest.previous_frames, ticks))

    @property
    def targets(self) -> NDArray[np.bool_]:
        return np.ones(len(self.actions), bool) if self.local is None else ~self.local


class Examples(NamedTuple):
    views: Tensor  # (N, views, tokens, width), already encoded
    state: Tensor
    history: Tensor  # (N, steps, action_dim)
    task: Tensor
    target: Tensor  # (N, horizon, action_dim)
    known: Tensor  # (N, horizon): false past the episode's end, and where a predictor acted

    def rows(self, index: Tensor, device: torch.device | str = "cpu") -> "Examples":
        return Examples(*(column[index].to(device) for column in self))

    @classmethod
    def join(cls, parts: Sequence["Examples"]) -> "Examples":
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))


class Split(NamedTuple):
    training: list[Trajectory]
    validation: list[Trajectory]
    test: list[Trajectory]
    """Empty unless some task has six episodes."""


def split(trajectories: Sequence[Trajectory]) -> Split:
    """80/10/10 within each task, by whole episodes: frames of one episode are too alike to test each other."""
    parts = Split([], [], [])
    for prompt in sorted({trajectory.prompt for trajectory in trajectories}):
        own = [trajectory for trajectory in trajectories if trajectory.prompt == prompt]
        if len(own) < 2:
            raise TrainingError(f"episodes: expected at least 2 of {prompt!r}, so that one can be held out, got 1")
        for index, trajectory in enumerate(own):
            {_VALIDATION: parts.validation, _TEST: parts.test}.get(index % _OF, parts.training).append(trajectory)
    return parts


def _arrange_views(per_frame: Tensor, trajectory: Trajectory, manifest: Manifest) -> Tensor:
    """(frames, cameras, ...) to (examples, views, ...): each camera now, and then each a chunk ago if need be."""
    usable, ticks = trajectory.usable(manifest), np.asarray(trajectory.ticks)
    moments = [usable, np.searchsorted(ticks, ticks[usable] - manifest.steps)][: 1 + manifest.previous_frames]
    return torch.cat([per_frame[torch.from_numpy(frames)] for frames in moments], 1)


def make_examples(trajectory: Trajectory, features: Tensor, manifest: Manifest) -> Examples:
    """`features` is (frames, cameras, tokens, width)."""
    usable, actions = trajectory.usable(manifest), torch.tensor(trajectory.actions, dtype=torch.float32)
    ticks = torch.from_numpy(np.asarray(trajectory.ticks)[usable])[:, None]
    ahead = ticks + torch.arange(manifest.horizon)
    within = ahead.clamp_max(len(actions) - 1)
    return Examples(
        views=_arrange_views(features, trajectory, manifest),
        state=torch.tensor(trajectory.states[usable], dtype=torch.float32),
        history=actions[ticks + torch.arange(-manifest.steps, 0)],
        task=torch.full([len(ticks)], manifest.tasks.index(trajectory.prompt)),
        target=actions[within],
        known=(ahead < len(actions)) & torch.from_numpy(trajectory.targets)[within],
    )
