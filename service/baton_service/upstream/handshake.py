"""Derives from an upstream server's first message which keys it reads, and whether it normalizes.

SGLang and vLLM-Omni replace a camera that is under an unknown key with a masked image, and some of their models
work on normalized values. Neither reports an error, so both are checked before any robot's call.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ValidationError

from baton_client.errors import describe
from baton_service.errors import SetupError
from baton_service.mapping import PRESETS
from baton_service.upstream.settings import UpstreamSettings
from baton_service.upstream.statistics import CheckpointStatistics

_IMAGE_PLACEHOLDER = "$images."
_FEATURE_PREFIX = "observation.images."


@dataclass(frozen=True)
class ServerProfile:
    template: dict[str, Any]
    """The message to send, with placeholders."""
    channels_first: bool
    statistics: CheckpointStatistics | None
    """The statistics that Baton applies. None if the server works in the robot's units."""
    has_sessions: bool = False
    hides_image_keys: bool = False
    """Whether it masks unknown cameras and does not list the keys that it reads."""


class _SglangInput(BaseModel):
    image_keys: list[str]
    camera_aliases: dict[str, str] = {}
    state_dim: int


class _SglangHandshake(BaseModel):
    policy_family: str
    input: _SglangInput


def build_profile(handshake: Any, upstream: UpstreamSettings, statistics: CheckpointStatistics | None) -> ServerProfile:
    """Raises SetupError if the server would ignore an input, or if the units of its actions are unknown."""
    fields = handshake if isinstance(handshake, dict) else {}
    if fields.get("object") == "action.metadata":
        return _build_sglang_profile(fields, upstream, statistics)
    is_vllm_omni = "needs_session_id" in fields or "/v1/realtime/robot/openpi" in upstream.url
    if is_vllm_omni:
        # GR00T always applies statistics. π0.5 loads the checkpoint's, and π0 only those in its deploy config.
        applies_statistics = "embodiment_tag" in fields or bool(statistics and statistics.policy_type == "pi05")
        statistics = _select_statistics(upstream, statistics, "vLLM-Omni", "server" if applies_statistics else None)
    else:
        statistics = _select_statistics(upstream, statistics, "the server", "server")

    if is_vllm_omni and "max_cameras" in fields:  # π0 and π0.5
        keys = {camera: _FEATURE_PREFIX + camera for camera in upstream.cameras} | upstream.image_keys
        template = _build_flat_template(upstream, keys) | {"seed": "$seed"}
        _require_state(template, ["state"])
        return ServerProfile(template, bool(upstream.channels_first), statistics, True, hides_image_keys=True)
    preset = PRESETS.get(upstream.like or "")
    if preset:
        template = preset.template(upstream.cameras) | upstream.message
    else:
        template = _build_flat_template(upstream, {camera: camera for camera in upstream.cameras} | upstream.image_keys)
    channels_first = bool(preset and preset.channels_first)
    if upstream.channels_first is not None:
        channels_first = upstream.channels_first
    return ServerProfile(template, channels_first, statistics, is_vllm_omni)


def _build_sglang_profile(
    fields: dict[str, Any], upstream: UpstreamSettings, statistics: CheckpointStatistics | None
) -> ServerProfile:
    try:
        handshake = _SglangHandshake.model_validate(fields)
    except ValidationError:
        expected = "policy_family, input.image_keys and input.state_dim in SGLang's handshake"
        raise SetupError(f"upstream.url: expected {expected}, got {describe(fields.get('input'))}") from None
    inputs = handshake.input
    keys = {camera: _match_image_key(camera, inputs, upstream) for camera in upstream.cameras} | upstream.image_keys
    template = {"seed": "$seed"} | _build_flat_template(upstream, keys)
    _check_sglang_template(template, inputs, upstream)
    if upstream.state_dim > inputs.state_dim:
        expected = f"at most the server's {inputs.state_dim}"
        raise SetupError(f"upstream.state_dim: expected {expected}, got {upstream.state_dim}")
    default = {"pi05": "baton", "flux3_action": "server"}.get(handshake.policy_family)
    statistics = _select_statistics(upstream, statistics, f"SGLang's {handshake.policy_family}", default)
    return ServerProfile(template, bool(upstream.channels_first), statistics)


def _match_image_key(camera: str, inputs: _SglangInput, upstream: UpstreamSettings) -> str:
    preset = PRESETS.get(upstream.like or "")
    synonyms = preset.cameras.get(preset.key_of(camera) or "", ()) if preset else ()
    candidates = [camera, inputs.camera_aliases.get(camera, camera), *synonyms]
    return next((key for key in candidates if key in inputs.image_keys), camera)


def _build_flat_template(upstream: UpstreamSettings, image_keys: dict[str, str]) -> dict[str, Any]:
    """`images`, `state` and `prompt`, unless `upstream.message` places the cameras itself."""
    if _IMAGE_PLACEHOLDER in str(upstream.message):
        return dict(upstream.message)
    images = {key: _IMAGE_PLACEHOLDER + camera for camera, key in image_keys.items()}
    if len(images) < len(image_keys):
        raise SetupError(f"upstream.image_keys: expected a different key for each camera, got {image_keys}")
    return {"images": images, "state": "$state", "prompt": "$prompt"} | upstream.message


def _check_sglang_template(template: dict[str, Any], inputs: _SglangInput, upstream: UpstreamSettings) -> None:
    observation = template
    if isinstance(envelope := template.get("input"), dict):  # the form of SGLang's HTTP requests
        observation = envelope.get("observation", {}) | envelope
    entries = observation | observation["images"] if isinstance(observation.get("images"), dict) else observation
    placeholders = {key: entries.get(key) or entries.get(_FEATURE_PREFIX + key) for key in inputs.image_keys}
    for camera in upstream.cameras:
        if _IMAGE_PLACEHOLDER + camera not in placeholders.values():
            expected = f"one of the server's image_keys, {inputs.image_keys}"
            raise SetupError(f"upstream.image_keys.{camera}: expected {expected}, got none of them")
    for key, placeholder in placeholders.items():
        if not (placeholder or key.startswith("empty_camera_") or key in upstream.unused_image_keys):
            raise SetupError(
                f"upstream.cameras: expected a camera for the server's image key {key!r}, got "
                f"{list(upstream.cameras)}. If the policy was trained without it, add it to upstream.unused_image_keys"
            )
    _require_state(observation, ["state", "observation.state"])


def _require_state(template: dict[str, Any], keys: Collection[str]) -> None:
    if not any(str(template.get(key)).startswith("$state") for key in keys):
        raise SetupError(f"upstream.message: expected $state under one of {list(keys)}, got the keys {list(template)}")


def _select_statistics(
    upstream: UpstreamSettings, statistics: CheckpointStatistics | None, server_name: str, default: str | None
) -> CheckpointStatistics | None:
    """Return the statistics that Baton must apply. `default` is the side that normalizes, if that is known."""
    normalization = upstream.normalization or default
    if normalization is None:
        raise SetupError(
            f"upstream.normalization: expected server or baton, got nothing, and the handshake of {server_name} does "
            "not say whether its actions are normalized. Use server only if it loads the checkpoint's statistics; "
            "otherwise use baton, with upstream.checkpoint"
        )
    if normalization == "server":
        return None
    if statistics is None:
        raise SetupError(
            "upstream.checkpoint: expected the directory or hub id of the LeRobot checkpoint that the server runs, "
            f"got nothing. Baton needs its statistics, because {server_name} takes and returns normalized values"
        )
    if statistics.unsupported_steps:
        raise SetupError(
            f"upstream.checkpoint: expected processors that only normalize, got {statistics.unsupported_steps}, which "
            f"{server_name} does not apply. Serve this checkpoint with Baton's own engine"
        )
    return statistics
