"""The boundary: from a decoded message to values that the engine can trust."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pydantic_core

from baton_client.errors import Refusal, describe
from baton_client.messages import CallOptions, PolicySpec
from baton_client.observation import read_fields, read_prompt, read_vector
from baton_client.state_checks import describe_unit_error
from baton_client.wire import MAX_VALUES, Floats, Pixels
from baton_service.api.dialect import Dialect, Sent
from baton_service.api.images import read_frames
from baton_service.engine.backend import Served
from baton_service.engine.request import Request
from baton_service.errors import SetupError
from baton_service.mapping import KeyMapping
from baton_service.validation import validated

MSGPACK = "application/msgpack"


@dataclass(frozen=True)
class Observation:
    images: list[Pixels | None]
    state: Floats
    prompt: str
    options: CallOptions
    ahead: Floats | None
    committed: int
    warning: str
    """Empty unless the state is far from any in training."""

    def request(self, guidance: float) -> Request:
        return Request(self.images, self.state, self.prompt, guidance, self.options.seed, self.ahead, self.committed)


def from_json(body: bytes) -> Any:
    if (values := sum(map(body.count, (b",", b"[", b"{")))) > MAX_VALUES:
        raise Refusal.invalid("body", f"at most {MAX_VALUES} values, with images in base64", f"about {values}")
    try:
        return pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise Refusal.invalid("body", f"JSON, or msgpack sent as {MSGPACK}", f"an error: {error}") from error


class Reader:
    """Reads the observations for one policy, of robots that share one mapping."""

    def __init__(self, policy: Served, mapping: KeyMapping | None = None) -> None:
        """Raises SetupError if the mapping does not fit the policy."""
        self._policy, self._dialect = policy, Dialect(policy.spec, mapping or KeyMapping())
        self.mapping = mapping = self._dialect.mapping
        if (mapping.reply_steps or 0) > policy.spec.horizon:
            raise SetupError(f"mapping.reply_steps: expected at most {policy.spec.horizon}, got {mapping.reply_steps}")
        if mapping.default_prompt:
            try:
                field = "mapping.default_prompt"
                self._within_limits(Sent(field, read_prompt(mapping.default_prompt, field)))
            except Refusal as refusal:
                raise SetupError(refusal.detail) from refusal

    async def read(self, message: Any) -> Observation:
        fields, spec = read_fields(message), self._policy.spec
        options = validated(CallOptions, {} if fields.get("baton") is None else fields["baton"], "baton")
        if options.guidance is not None and options.guidance > spec.max_guidance:
            expected = f"at most {spec.max_guidance:g}" if spec.max_guidance else "0, as this policy has no ACG"
            raise Refusal.invalid("baton.guidance", expected, f"{options.guidance:g}")
        sent, state, said = self._dialect.read(fields)
        committed = _actions("baton.committed", options.committed, spec, spec.horizon - 1)
        ahead = committed + _actions("baton.planned", options.planned, spec, spec.horizon - len(committed))
        prompt, frames = self._within_limits(said), await read_frames(sent, spec)
        images = [frames.get((offset, camera)) for offset in spec.frame_offsets for camera in spec.cameras]
        for (offset, camera), frame in frames.items():
            if frame.shape != (current := frames[0, camera]).shape:
                received = f"{describe(frame)} and {describe(current)}"
                raise Refusal.invalid(sent[offset, camera][0].field, "the size of the current frame", received)
        continued = np.stack(ahead) if ahead else None
        warning = describe_unit_error(state if state.ndim == 1 else state[-1], spec)
        return Observation(images, state, prompt, options, continued, len(committed), warning)

    def _within_limits(self, sent: Sent) -> str:
        prompt: str = sent.value
        # LeRobot would cut it short without a word, and the robot would then follow half an instruction.
        if (limit := self._policy.max_tokens) and (count := self._policy.count_tokens(prompt)) > limit:
            raise Refusal.invalid(sent.field, f"at most {limit} tokens", str(count))
        return prompt


def _actions(field: str, value: Any, spec: PolicySpec, most: int) -> list[Floats]:
    if value is None:
        return []
    if not (isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)) or len(value) > most:
        raise Refusal.invalid(field, f"at most {most} actions, each of {spec.action_dim} numbers", describe(value))
    if len(value) and not spec.continuity:
        raise Refusal.invalid(field, "nothing, as this policy cannot continue actions", describe(value))
    return [read_vector(f"{field}.{step}", action, spec.action_dim) for step, action in enumerate(value)]
