"""What goes to an upstream server, and the several shapes of what comes back."""

import dataclasses
import logging
import re
import uuid
from typing import Any

import numpy as np

from baton_client.errors import Refusal, describe
from baton_client.messages import PolicySpec
from baton_client.wire import Floats, pack, unpack
from baton_service.engine.request import Request
from baton_service.errors import SetupError
from baton_service.upstream.handshake import ServerProfile
from baton_service.upstream.settings import UpstreamSettings

logger = logging.getLogger(__name__)

_PLACEHOLDER = re.compile(r"\$(?:prompt|seed|images\.(?P<camera>.+)|state(?:\[(?P<start>\d*):(?P<end>\d*)\])?)")


class Messages:
    def __init__(self, upstream: UpstreamSettings, spec: PolicySpec, profile: ServerProfile) -> None:
        self._upstream = upstream
        self._spec = spec
        self.profile = profile

    def write(self, request: Request) -> bytes:
        """Raises SetupError if the operator's template names something unknown."""
        if statistics := self.profile.statistics:
            request = dataclasses.replace(request, state=statistics.state.normalize(request.state))
        message = self._filled(self.profile.template, request)
        if self.profile.has_sessions:
            # Robots and replicas share the server, so no call may continue another call's session.
            message |= {"endpoint": "infer", "session_id": uuid.uuid4().hex}
        return pack(message)

    def read(self, frame: str | bytes) -> Floats:
        """Raises Refusal unless it holds a whole chunk of the declared shape."""
        spec, reply = self._spec, _without_error(frame)
        actions = reply.get("actions", reply) if isinstance(reply, dict) else reply  # vLLM-Omni sends them bare
        try:
            if not isinstance(actions, dict):
                chunk = _steps(actions, self._upstream.padded_action_dim or spec.action_dim)
            elif spec.action_parts and spec.action_parts.keys() <= actions.keys():
                chunk = np.concatenate([_steps(actions[part], size) for part, size in spec.action_parts.items()], 1)
            else:
                raise ValueError(f"a map of {describe(list(actions))}; see action_parts")
            if len(chunk) < spec.horizon:
                raise ValueError(f"{len(chunk)} steps")
        except (ValueError, TypeError) as error:
            expected = f"{spec.horizon} or more steps of {spec.action_dim} numbers"
            raise Refusal("failed", f"expected {expected} from the upstream server, got {error}") from None
        chunk = chunk[: spec.horizon, : spec.action_dim]
        return self.profile.statistics.action.unnormalize(chunk) if self.profile.statistics else chunk

    def _filled(self, template: Any, request: Request) -> Any:
        if isinstance(template, dict):
            filled = {key: self._filled(value, request) for key, value in template.items()}
            return {key: value for key, value in filled.items() if value is not None}
        if isinstance(template, list):
            return [self._filled(value, request) for value in template]
        if not (isinstance(template, str) and template.startswith("$")):
            return template
        cameras, leading = list(self._spec.cameras), (None,) * self._upstream.leading_axes
        if not (named := _PLACEHOLDER.fullmatch(template)) or named["camera"] not in (None, *cameras):
            expected = ", ".join(["$prompt", "$seed", "$state", "$state[0:3]", *(f"$images.{c}" for c in cameras)])
            raise SetupError(f"upstream.message: expected one of {expected}, got {template!r}")
        if named["camera"]:
            frames = request.images[cameras.index(named["camera"]) :: len(cameras)]
            image = np.asarray(frames if len(frames) > 1 else frames[0])
            return (np.moveaxis(image, -1, -3) if self.profile.channels_first else image)[leading]
        if template.startswith("$state"):
            return request.state[..., int(named["start"] or 0) : int(named["end"] or self._spec.state_dim)][leading]
        return request.prompt if template == "$prompt" else request.seed


def _without_error(frame: str | bytes) -> Any:
    try:
        reply = frame if isinstance(frame, str) else unpack(frame)
    except Refusal:
        raise Refusal("failed", "the upstream server's reply is not msgpack") from None
    match reply:  # openpi's traceback, SGLang's error, vLLM-Omni's
        case str(error) | {"error": str(error)} | {"type": "error", "message": str(error)}:
            logger.warning("The upstream server failed: %.4000s", error)
            raise Refusal("failed", f"the upstream server said: {error.strip().rpartition('\n')[2]:.300}")
    return reply


def _steps(value: object, width: int) -> Floats:
    if not isinstance(value, np.ndarray | list):
        raise ValueError(describe(value))
    steps = np.asarray(value, np.float32)
    if steps.ndim < 2 or steps.shape[-1] != width or steps.size != steps.shape[-2] * width:
        raise ValueError(describe(steps))
    return steps.reshape(-1, width)
