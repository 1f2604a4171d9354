"""The bundled demo policy, its predictor and a recording. `python -m baton_sim.recipe` rebuilds them."""

from pathlib import Path
from typing import Any

from baton_service.settings import PolicySettings

POLICY = Path(__file__).parent / "policy"
PREDICTOR = Path(__file__).parent / "predictor.ulap"
RECORDING = Path(__file__).parent / "decisions.episode"
"""One tick of each decision of two episodes, for `baton capacity` to replay."""

_NAMES = ["x", "y", "z", "gripper"]
_DECLARED = {"name": "demo", "control_hz": 80, "joint_names": _NAMES, "state_names": _NAMES, "action_type": "delta"}


def policy_fields(given: dict[str, Any]) -> dict[str, Any]:
    """Fills in the settings of a checkpoint as users name it, where `demo` is the bundled one."""
    return {**_DECLARED, **given, "checkpoint": str(POLICY)} if given.get("checkpoint") == "demo" else given


def policy_settings(checkpoint: str, **given: Any) -> PolicySettings:
    return PolicySettings(**policy_fields({"checkpoint": checkpoint, **given}))
