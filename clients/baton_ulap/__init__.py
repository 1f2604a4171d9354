"""ULAP in torch: trains a predictor on a policy's successful episodes, and exports it for the robot."""

from baton_ulap.build import build_bundle
from baton_ulap.data import Trajectory
from baton_ulap.encoders import load_encoder
from baton_ulap.errors import TrainingError
from baton_ulap.model import Sizes
from baton_ulap.training import Recipe
from baton_ulap.variant import Variant

__all__ = ["Recipe", "Sizes", "TrainingError", "Trajectory", "Variant", "build_bundle", "load_encoder"]
