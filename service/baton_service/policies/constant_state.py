"""Keeps the normalizer from amplifying sensor noise in state values that were constant, or nearly so, in training."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from lerobot.configs import FeatureType
from lerobot.processor import TransitionKey
from lerobot.utils.constants import OBS_STATE

from baton_service.policies import statistics
from baton_service.state_bounds import StateBounds, compute_state_bounds
from baton_service.value_ranges import get_interval


@dataclass(frozen=True)
class ConstantStateStep:
    """A preprocessor step that runs directly before the normalizer, so relative actions use the measured state."""

    bounds: StateBounds

    @classmethod
    def from_normalizer(cls, normalizer: Any, state_dim: int) -> Self | None:
        """Return None if the state is not normalized, or if all of its values varied in training."""
        interval = statistics.get_normalization_interval(normalizer, OBS_STATE, FeatureType.STATE, state_dim)
        if interval is None:
            return None
        recorded = get_interval(normalizer.stats, OBS_STATE, ("min", "max"), state_dim)
        bounds = compute_state_bounds(interval, recorded)
        return None if bounds is None else cls(bounds)

    def get_indices(self) -> list[int]:
        """Return the indices of the state values that this step can change."""
        return [int(index) for index in np.flatnonzero(np.isfinite(self.bounds.low))]

    def __call__(self, transition: dict[Any, Any]) -> dict[Any, Any]:
        observation = transition[TransitionKey.OBSERVATION]
        measured = observation[OBS_STATE]
        state = torch.from_numpy(self.bounds.apply(measured.cpu().double().numpy())).to(measured)
        return {**transition, TransitionKey.OBSERVATION: {**observation, OBS_STATE: state}}
