"""LeRobot's remote inference messages: the contract that a robot must match, and its observations as calls of ours."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from lerobot.transport.protocol import Envelope, ErrorCode, ProtocolError

from baton_client.arrays import array_from
from baton_client.errors import Refusal, describe
from baton_client.messages import PolicySpec
from baton_client.observation import MAX_PROMPT_CHARACTERS
from baton_client.wire import Floats, unpack
from baton_service.bridges.settings import LeRobotBridgeSettings

_RTC = "rtc_guided"
_ECHOED = (
    "artifact_identity",
    "observation_id",
    "capture_time",
    "task",
    "task_version",
    "observation_cursor",
    "cursor",
)
_CODES = {"invalid": ErrorCode.MALFORMED, "late": ErrorCode.TIMEOUT, "conflict": ErrorCode.INCOMPATIBLE}


def read_envelope(data: bytes) -> Envelope | None:
    """None if there is nothing to reply to. LeRobot's own reader would decode each JPEG, which is best passed on."""
    try:
        return Envelope(**unpack(data, _decode))
    except (Refusal, ProtocolError, TypeError):
        return None


def _decode(fields: dict[Any, Any]) -> object:
    if "__lerobot_type__" not in fields:
        return fields
    if fields.get("encoding") == "jpeg":
        return fields["data"]
    array = array_from(fields["dtype"], fields["shape"], fields["data"])
    return array.byteswap() if fields.get("endianness") == "big" and isinstance(array, np.ndarray) else array


def refused(request: Envelope, refusal: Refusal) -> Envelope:
    """Not as BUSY, whose text the client replaces with its own."""
    return request.error(_CODES.get(refusal.code, ErrorCode.EXECUTION), f"{refusal.code}: {refusal.detail}")


class Contract:
    """A robot compares this with its own features, and refuses to move unless they are the same."""

    def __init__(self, spec: PolicySpec, settings: LeRobotBridgeSettings) -> None:
        if not (spec.control_hz and spec.joint_names and spec.state_names):
            raise Refusal("conflict", f"the policy {spec.name!r} must declare control_hz, joint_names and state_names")
        if spec.past_offsets:
            raise Refusal(
                "conflict",
                f"the policy {spec.name!r} reads the observations at the tick offsets {spec.past_offsets}, which "
                "LeRobot's client does not send; use baton_client.Robot",
            )
        if unknown := sorted(settings.cameras.keys() - spec.cameras.keys()):
            raise Refusal("conflict", f"bridges.lerobot.cameras: expected some of {list(spec.cameras)}, got {unknown}")
        self.spec, self.artifact, self._settings = spec, f"sha256:{spec.fingerprint}", settings
        self._steps = min(settings.reply_steps or spec.executed_steps, spec.horizon)
        required = {camera: size for camera, size in spec.cameras.items() if camera not in spec.optional_cameras}

        def feature(name: str, shape: list[int], names: list[str] | None = None) -> dict[str, Any]:
            kind = {"dtype": "float32", "kind": "tensor"} if names else {"dtype": "uint8", "kind": "rgb"}
            return {"name": name, "shape": shape, **kind, "names": names or [], "semantics": settings.semantics}

        cameras = [feature(f"observation.images.{c}", [*size, 3]) for c, size in (required | settings.cameras).items()]
        self.capabilities: dict[str, Any] = {
            "modes": ["chunk", *[_RTC] * spec.continuity],
            "prediction_steps": spec.horizon,
            "execution_steps": self._steps,
            "action_interval": 1 / spec.control_hz,
            "features": [feature("observation.state", [spec.state_dim], spec.state_names), *cameras],
            "action_feature": feature("action", [spec.action_dim], spec.joint_names),
            "rtc_horizon": spec.executed_steps,
            "retains_session_state": False,
        }

    def descriptor(self, deployment: str, instance: str) -> dict[str, Any]:
        return {
            "deployment": deployment,
            "instance_id": instance,
            "artifact_identity": self.artifact,
            "software": {"server": "Baton"},
            "semantics": self._settings.semantics,
            "capabilities": self.capabilities,
            "execution_contracts": ["chunk_alignment_v2"],
            "ready": True,
            "limits": {"max_input_chars": MAX_PROMPT_CHARACTERS, "action_deadline_s": self._settings.timeout_s},
        }

    def require(self, opening: Mapping[str, Any]) -> None:
        """The policy may have been replaced since the robot compared."""
        ours = {name: self.capabilities[name] for name in ("features", "action_feature")}
        for name, value in {**ours, "expected_artifact": self.artifact, "semantics": self._settings.semantics}.items():
            if repr(opening.get(name)) != repr(value):
                raise Refusal("conflict", f"{name}: expected {value}, got {describe(opening.get(name))}")
        if (mode := opening.get("mode")) not in self.capabilities["modes"]:
            raise Refusal("conflict", f"mode: expected one of {self.capabilities['modes']}, got {describe(mode)}")

    def call_for(self, body: Mapping[str, Any], mode: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """The observation and its options."""
        if not isinstance(features := body.get("features"), dict):
            raise Refusal.invalid("features", "a map", describe(features))
        options: dict[str, Any] = {"seed": self._settings.seed, "predicts": False}
        left, delay = body.get("canonical_continuation"), body.get("delay")
        if isinstance(left, np.ndarray) and left.ndim == 2 and len(left):
            options["due_ms"] = 1000 * len(left) * self.capabilities["action_interval"]
            if mode == _RTC and isinstance(delay, int):
                fixed = min(max(delay, 0), len(left), self.spec.horizon - 1)
                options |= {"committed": left[:fixed], "planned": left[fixed : self.spec.executed_steps]}
        return {**features, "task": body.get("task")}, options

    def reply_for(self, body: Mapping[str, Any], mode: str, actions: Floats) -> dict[str, Any]:
        """Baton continues a chunk from actions in the robot's units, so those stand for the model's too."""
        chunk = actions if mode == _RTC else actions[: self._steps]
        return {
            **{key: body[key] for key in _ECHOED if key in body},
            "canonical_actions": chunk,
            "model_actions": chunk,
            "execution_steps": len(chunk),
        }
