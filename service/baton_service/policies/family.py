"""What a model family's file declares."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from baton_service.policies.layers import Compute
from baton_service.policies.processing import Processing

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Family:
    model: Callable[[Any, Any, Compute], Any]
    """From LeRobot's module and the `processing` to a `FlowModel`. Raises Untuned for a variant that it lacks."""
    guidance: float
    """The default λ."""
    processing: type[Processing] = Processing
    policy_class: Any = None
    """Builds LeRobot's module from its config, where LeRobot's own class would load weights too."""
    rename: Callable[[Any, Weights], Weights] = lambda policy, weights: weights
    """Gives weights that were saved by other tools LeRobot's names."""
