"""Baton's robot client. It needs neither torch nor Ray."""

import importlib
from typing import TYPE_CHECKING

from baton_client.errors import BatonError, PredictorError, Refusal, RobotStop

if TYPE_CHECKING:
    from baton_client.control import Episode
    from baton_client.limits import Limits
    from baton_client.messages import PolicySpec
    from baton_client.planner import Decision
    from baton_client.predictor import Predictor
    from baton_client.recording import Recorder
    from baton_client.robot import Robot
    from baton_client.schedule import Schedule
else:

    def __getattr__(name):
        """The commands that steer a service need only its address and errors, and should not wait for NumPy."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


_MODULES = {
    "Decision": "planner",
    "Episode": "control",
    "Limits": "limits",
    "PolicySpec": "messages",
    "Predictor": "predictor",
    "Recorder": "recording",
    "Robot": "robot",
    "Schedule": "schedule",
}
__all__ = [
    "BatonError",
    "Decision",
    "Episode",
    "Limits",
    "PolicySpec",
    "Predictor",
    "PredictorError",
    "Recorder",
    "Refusal",
    "Robot",
    "RobotStop",
    "Schedule",
]
