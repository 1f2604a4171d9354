"""Finds the images, the state and the prompt in a message, under the keys that are declared or usual."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from baton_client.errors import Refusal, describe
from baton_client.messages import PolicySpec
from baton_client.observation import read_prompt, read_vector, unwrapped
from baton_client.wire import Floats
from baton_service.mapping import MAX_KEY_LENGTH, CameraMapping, KeyMapping

_IMAGE_PREFIXES = ("images.", "image.", "video.", "pixels.", "")
_AS_IT_IS = CameraMapping()

type FrameKey = tuple[int, str]  # (tick offset, camera)


class Sent(NamedTuple):
    field: str
    """As the robot spelt it."""
    value: Any


class _Names(NamedTuple):
    """A message's key is a path, whether it is nested or has dots or slashes."""

    preferred: tuple[str, ...]
    """The first of these that is there counts."""
    usual: tuple[str, ...]
    """Or else the only one of these."""


def _path(key: str) -> str:
    return key.replace("/", ".")


class Dialect:
    def __init__(self, spec: PolicySpec, mapping: KeyMapping) -> None:
        """Raises SetupError if the mapping does not fit the policy."""
        self.mapping = mapping = mapping.resolved(spec.cameras, spec.optional_cameras)
        self._spec, self._rules = spec, {camera: mapping.cameras.get(camera, _AS_IT_IS) for camera in spec.cameras}
        declared = {
            _path(key) for key in (*(r.key for r in self._rules.values()), *mapping.state, mapping.prompt) if key
        }

        def names(key: str | None, clean: str, *others: str) -> _Names:
            usual = [_path(outer + name) for name in (clean, *others) for outer in ("", "observation.")]
            own = [_path(key)] if key else []
            first, *rest = usual
            return _Names((*own, *[first] * (first not in declared)), tuple(p for p in rest if p not in declared))

        self._cameras = {
            camera: names(rule.key, *(prefix + camera for prefix in _IMAGE_PREFIXES))
            for camera, rule in self._rules.items()
        }
        self._prompt, self._state = names(mapping.prompt, "prompt", "task"), names(None, "state")
        self._declared_parts = {key: (_Names((_path(key),), ()), None) for key in mapping.state}
        own_parts = spec.state_parts or dict.fromkeys(spec.state_names or (), 1)
        self._own_parts = {f"state.{p}": (names(None, f"state.{p}", p), size) for p, size in own_parts.items()}
        parts = [part for part, _ in (*self._declared_parts.values(), *self._own_parts.values())]
        every = [*self._cameras.values(), self._prompt, self._state, *parts]
        self._paths = {path for each in every for path in (*each.preferred, *each.usual)}
        self._branches = {path[:at] for path in self._paths for at, letter in enumerate(path) if letter == "."}

    def read(self, message: Mapping[Any, Any]) -> tuple[dict[FrameKey, tuple[Sent, CameraMapping]], Floats, Sent]:
        """The images as they came, each with what to do to it; the state; and the prompt."""
        found: dict[str, list[Sent]] = {}
        self._collect(message, "", found)
        images: dict[FrameKey, tuple[Sent, CameraMapping]] = {}
        for camera, names in self._cameras.items():
            if sent := _choose(found, names):
                rule = self._rules[camera]
                if rule.key is not None and _path(rule.key) != _path(sent.field):
                    rule = _AS_IT_IS
                frames = _split_time_axis(sent, self._spec.frame_offsets, "frames", step_ndim=3)
                images |= {(offset, camera): (frame, rule) for offset, frame in frames.items()}
            elif camera not in self._spec.optional_cameras:
                required = [r.key or name for name, r in self._rules.items() if name not in self._spec.optional_cameras]
                raise Refusal.invalid("images", f"the cameras {required}", _cameras_in(message))
        prompt = _choose(found, self._prompt) or Sent(self.mapping.prompt or "prompt", self.mapping.default_prompt)
        self._check_prompts_agree(found)
        return images, self._read_state(found, message), prompt._replace(value=read_prompt(prompt.value, prompt.field))

    def _check_prompts_agree(self, found: Mapping[str, list[Sent]]) -> None:
        if self.mapping.prompt is not None:  # the operator has said which key counts
            return
        candidates = [sent for path in (*self._prompt.preferred, *self._prompt.usual) for sent in found.get(path, ())]
        texts = [sent for sent in candidates if isinstance(sent.value, str | bytes) and sent.value.strip()]
        for other in texts[1:]:
            if read_prompt(other.value, other.field) != read_prompt(texts[0].value, texts[0].field):
                expected = f"the same text as {texts[0].field}, {describe(texts[0].value)}"
                raise Refusal.invalid(other.field, expected, describe(other.value))

    def _collect(self, fields: Mapping[Any, Any], within: str, found: dict[str, list[Sent]]) -> None:
        for key, value in fields.items():
            if len(key) <= MAX_KEY_LENGTH and value is not None:
                field = within + (key if isinstance(key, str) else key.decode(errors="replace"))
                if not isinstance(value, dict):
                    if _path(field) in self._paths:
                        found.setdefault(_path(field), []).append(Sent(field, value))
                elif _path(field) in self._branches:
                    self._collect(value, field + ".", found)

    def _read_state(self, found: dict[str, list[Sent]], message: Mapping[Any, Any]) -> Floats:
        size, parts = self._spec.state_dim, self._declared_parts
        if not any(_choose(found, names) for names, _ in parts.values()):
            if whole := _choose(found, self._state):
                return self._read_vectors(whole, size)
            if any(_choose(found, names) for names, _ in self._own_parts.values()) or not parts:
                return self._joined(found, self._own_parts, message)
        return self._joined(found, parts, message)

    def _joined(
        self, found: dict[str, list[Sent]], parts: Mapping[str, tuple[_Names, int | None]], message: Mapping[Any, Any]
    ) -> Floats:
        size, sent = self._spec.state_dim, {key: _choose(found, names) for key, (names, _) in parts.items()}
        if parts is self._own_parts and not any(sent.values()):
            raise Refusal.invalid("state", f"{size} finite numbers", describe(message.get("state")))
        named = [(sent[key] or Sent(key, None), length) for key, (_, length) in parts.items()]
        vectors = [self._read_vectors(part, length) for part, length in named]
        if sum(vector.shape[-1] for vector in vectors) != size:
            lengths = " + ".join(str(vector.shape[-1]) for vector in vectors)
            raise Refusal.invalid(" + ".join(parts), f"{size} numbers in all", lengths)
        return np.concatenate(vectors, axis=-1)

    def _read_vectors(self, sent: Sent, size: int | None) -> Floats:
        """(size,), or (len(state_offsets), size) for a policy with state history."""
        vectors = []
        for step in _split_time_axis(sent, self._spec.state_offsets, "states", step_ndim=1).values():
            vectors.append(read_vector(step.field, step.value, size))
            size = len(vectors[0])
        return np.stack(vectors) if len(vectors) > 1 else vectors[0]


def _split_time_axis(sent: Sent, offsets: Sequence[int], noun: str, step_ndim: int) -> dict[int, Sent]:
    """By offset, the items of a list or the rows of an array with more than `step_ndim` axes, after any of size 1."""
    if len(offsets) == 1:
        return {0: sent}
    steps: Any = unwrapped(sent.value)
    if isinstance(steps, np.ndarray):
        while steps.ndim > step_ndim + 1 and len(steps) == 1:
            steps = steps[0]
        has_time_axis = steps.ndim > step_ndim
    else:
        has_time_axis = isinstance(steps, list) and not any(isinstance(step, int | float) for step in steps)
    if not has_time_axis or len(steps) != len(offsets):
        expected = f"{len(offsets)} {noun}, for the tick offsets {list(offsets)}"
        remedy = "This policy reads observation history; upgrade baton-client if it sent this call"
        raise Refusal.invalid(sent.field, expected, f"{describe(sent.value)}. {remedy}")
    return {offset: Sent(f"{sent.field}.{index}", steps[index]) for index, offset in enumerate(offsets)}


def _choose(found: Mapping[str, list[Sent]], names: _Names) -> Sent | None:
    matches = next((found[path] for path in names.preferred if path in found), None)
    matches = matches or [sent for path in names.usual for sent in found.get(path, ())]
    if len(matches) > 1:
        raise Refusal.invalid(matches[0].field, "it under one key", f"{matches[1].field} too")
    return matches[0] if matches else None


def _cameras_in(message: Mapping[Any, Any]) -> str:
    """The keys where the cameras seem to be."""
    for name in ("observation", "images", "image", "video", "pixels"):
        if isinstance(inner := message.get(name), dict):
            message = inner
    return describe(list(message))
