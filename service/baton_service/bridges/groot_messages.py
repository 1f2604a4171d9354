"""GR00T's messages: its two safe encodings of arrays, its batches, and its named parts."""

import io
import re
from collections.abc import Iterable, Mapping
from typing import Any

import msgpack
import numpy as np

from baton_client.arrays import Unreadable, array_from, bytes_of, decode_array
from baton_client.errors import Refusal, describe
from baton_client.messages import PolicySpec
from baton_client.observation import read_vector
from baton_client.wire import Floats, unpack

MAX_ROWS = 64
_DEFAULT_LANGUAGE_KEY = "annotation.human.task_description"
# NumPy reads this header by evaluating it, which a forged one can make slow.
_NPY = re.compile(
    rb"\x93NUMPY\x01\x00(..)\{'descr': '([^']{1,12})', 'fortran_order': (True|False), 'shape': \(([0-9, ]{0,200})\)",
    re.DOTALL,
)


class Exchange:
    """One request, and its reply in the same encoding."""

    def __init__(self) -> None:
        self._as_npy = False

    def read(self, data: bytes) -> dict[Any, Any]:
        if not isinstance(request := unpack(data, self._decode), dict):
            raise Refusal.invalid("request", "a map with an endpoint", describe(request))
        return request

    def write(self, reply: object) -> bytes:
        packed: bytes = msgpack.packb(reply, default=self._encode)
        return packed

    def _decode(self, fields: dict[Any, Any]) -> object:
        if "__ndarray_class__" not in fields:
            return decode_array(fields)
        self._as_npy, file = True, fields["as_npy"]
        if not (header := _NPY.match(file)):
            return Unreadable("V")
        shape, in_columns = [int(size) for size in header[4].replace(b",", b" ").split()], header[3] == b"True"
        data = memoryview(file)[10 + int.from_bytes(header[1], "little") :]
        array = array_from(header[2].decode(), shape[::-1] if in_columns else shape, data)
        return array.T if in_columns and isinstance(array, np.ndarray) else array

    def _encode(self, array: Floats) -> dict[Any, Any]:
        if self._as_npy:
            np.save(file := io.BytesIO(), array, allow_pickle=False)
            return {"__ndarray_class__": True, "as_npy": file.getvalue()}
        return {b"nd": True, b"type": array.dtype.str, b"kind": b"", b"shape": array.shape, b"data": bytes_of(array)}


class Batch:
    """An observation of one robot or of several simulated ones, nested or flat, as calls of ours."""

    def __init__(self, observation: object, spec: PolicySpec) -> None:
        if not isinstance(observation, dict):
            raise Refusal.invalid("data.observation", "a map of video, state and language", describe(observation))
        self._spec, self._is_flat = spec, not isinstance(observation.get("video"), dict)
        fields = _flat(observation)
        wanted = [f"video.{camera}" for camera in spec.cameras]
        if missing := [
            f"video.{c}" for c in spec.cameras if f"video.{c}" not in fields and c not in spec.optional_cameras
        ]:
            raise Refusal.invalid(
                missing[0], "a video", f"only {describe([k for k in fields if k.startswith('video.')])}"
            )
        sent = {key: value for key, value in fields.items() if key in wanted or key.partition(".")[0] == "state"}
        if "state.state" in sent and "state" not in spec.state_parts:
            sent["state"] = sent.pop("state.state")
        video = next(sent[key] for key in wanted if key in sent)
        count = len(video) if isinstance(video, np.ndarray) and video.ndim == 5 else 1
        if not 0 < count <= MAX_ROWS:
            raise Refusal.invalid("video", f"a batch of 1 to {MAX_ROWS}", describe(video))
        sent["prompt"] = _prompt_in(fields)
        self.rows = [{key: _row(key, value, row, count) for key, value in sent.items()} for row in range(count)]

    def actions(self, chunks: list[Floats]) -> dict[str, Floats]:
        """Each part as (batch, horizon, size), in the units of the training data."""
        parts, actions = action_parts(self._spec), np.stack(chunks)
        if (index := self._spec.signed_gripper_index) is not None:  # GR00T's LIBERO client applies -sign(2g - 1)
            actions[..., index] = (1 - actions[..., index]) / 2
        pieces = np.split(actions, np.cumsum(list(parts.values()))[:-1], axis=2)
        return {"action." * self._is_flat + part: piece for part, piece in zip(parts, pieces, strict=True)}


def convert_options(options: dict[str, Any], spec: PolicySpec) -> dict[str, Any]:
    """Convert the gripper of `committed` and `planned` from the bridge's units to the service's."""
    converted, index = dict(options), spec.signed_gripper_index
    for name in ("committed", "planned"):
        value: Any = options.get(name)
        is_sequence = isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)
        if index is not None and is_sequence and 0 < len(value) <= spec.horizon:  # the service rejects other values
            actions = np.stack([read_vector(f"baton.{name}.{i}", a, spec.action_dim) for i, a in enumerate(value)])
            actions[:, index] = -np.sign(2 * actions[:, index] - 1)
            converted[name] = actions
    return converted


def action_parts(spec: PolicySpec) -> dict[str, int]:
    return spec.action_parts or {"action": spec.action_dim}


def modality_config(spec: PolicySpec, language_key: str | None) -> dict[str, Any]:
    def modality(keys: list[str], offsets: Iterable[int]) -> dict[str, Any]:
        """A request for it holds no array, so it is marked for clients of either encoding."""
        described = {"delta_indices": list(offsets), "modality_keys": keys}
        return {"__ModalityConfig__": True, "__ModalityConfig_class__": True, "as_json": described}

    return {
        "video": modality(
            [camera for camera in spec.cameras if camera not in spec.optional_cameras], spec.frame_offsets
        ),
        "state": modality(list(spec.state_parts) or ["state"], spec.state_offsets),
        "action": modality(list(action_parts(spec)), range(spec.horizon)),
        "language": modality([language_key or spec.language_key or _DEFAULT_LANGUAGE_KEY], [0]),
    }


def _flat(observation: Mapping[Any, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in observation.items():
        if key in ("video", "state", "language") and isinstance(value, dict):
            fields |= {f"{key}.{inner}": held for inner, held in value.items()}
        elif isinstance(key, str):
            fields[key] = value
    return fields


def _prompt_in(fields: Mapping[str, Any]) -> Any:
    said = {key: value for key, value in fields.items() if key.partition(".")[0] in ("language", "annotation", "task")}
    if len({repr(value) for value in said.values()}) != 1:
        raise Refusal.invalid("language", "one instruction", f"the keys {describe(list(said))}" if said else "nothing")
    return next(iter(said.values()))


def _row(key: str, value: Any, row: int, count: int) -> Any:
    if count == 1:
        return value
    if not (isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim)) or len(value) != count:
        raise Refusal.invalid(key, f"a batch of {count}, as the video has", describe(value))
    return value[row]
