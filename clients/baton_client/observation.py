"""Checks on an observation that the service and the robot both make."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Collection, Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from baton_client.errors import Refusal, describe
from baton_client.messages import PolicySpec, Size
from baton_client.wire import Floats, Pixels

MIN_SIDE, MAX_SIDE, MAX_ASPECT = 8, 4096, 8
MAX_PROMPT_CHARACTERS = 2048
_SPACE, _UNSEEN = re.compile(r"\s"), re.compile("[\0\u200b\ufeff]")
_ASPECT_TOLERANCE = 0.02  # what rounding the sides of a small frame can change
_OVERSHOOT = 0.001  # of rounding in a resize, and less than half a grey level
_LONGEST_VECTOR = 4096
_LARGEST = float(np.finfo(np.float32).max)


def read_fields(observation: object) -> Mapping[str, Any]:
    if not isinstance(observation, Mapping):
        raise Refusal.invalid("observation", "a map with images and state", describe(observation))
    return observation


def read_prompt(value: object, field: str = "prompt") -> str:
    text = unwrapped(value)
    if isinstance(text, bytes):
        try:
            text = text.decode()
        except UnicodeDecodeError:
            raise Refusal.invalid(field, "the task, in UTF-8", describe(text)) from None
    if isinstance(text, str) and len(text) > MAX_PROMPT_CHARACTERS:
        raise Refusal.invalid(field, f"at most {MAX_PROMPT_CHARACTERS} characters", str(len(text)))
    if not isinstance(text, str) or not (prompt := tidy(text)):
        raise Refusal.invalid(field, "the task, as text", describe(text))
    return prompt


def tidy(prompt: str) -> str:
    """Prompts that look the same become the same, for a tokenizer would tell them apart."""
    return _SPACE.sub(" ", unicodedata.normalize("NFC", _UNSEEN.sub("", prompt))).strip()


def read_state(observation: Mapping[str, Any], size: int) -> Floats:
    return read_vector("state", observation.get("state"), size)


def read_vector(field: str, value: object, size: int | None) -> Floats:
    """Takes a list, a scalar or an array, with any leading axes of size 1. A `size` of None takes any length."""
    expected, numbers = f"{size or 'some'} finite numbers", _as_array(value)
    if numbers is None or numbers.size != (size or numbers.size) or math.prod(numbers.shape[:-1]) != 1:
        raise Refusal.invalid(field, expected, describe(value))
    if numbers.size > _LONGEST_VECTOR:
        raise Refusal.invalid(field, f"at most {_LONGEST_VECTOR} numbers", describe(value))
    listed = (numbers := numbers.reshape(-1)).tolist()
    if not all(-_LARGEST <= number <= _LARGEST for number in listed):  # quicker than NumPy, for so few
        raise Refusal.invalid(field, expected, describe(listed))
    return numbers.astype(np.float32)


def unwrapped(value: object) -> object:
    """Without the one-item lists around it."""
    while isinstance(value, (list, tuple)) and len(value) == 1:
        value = value[0]
    return value


def _as_array(value: object) -> NDArray[Any] | None:
    first = value = unwrapped(value)
    while isinstance(first, (list, tuple)) and first:
        first = first[0]
    if not (isinstance(first, (Real, str)) or hasattr(first, "__array__")):
        return None
    try:
        # Left to choose, NumPy would pad every item to the longest string among them.
        array = np.asarray(value, np.float64 if isinstance(value, (list, tuple)) else None)
    except (ValueError, TypeError, OverflowError):
        return None
    if isinstance(first, int) and array.dtype.kind == "f" and (np.abs(array) < 2**31).all() and not (array % 1).any():
        return array.astype(np.int32)
    return array if array.dtype.kind in "biuf" else None


def read_cameras(
    observation: Mapping[str, Any], cameras: Collection[str], optional: Collection[str] = ()
) -> dict[str, Any]:
    """Each camera's image as it was sent, by name and never by position."""
    sent, required = observation.get("images"), [camera for camera in cameras if camera not in optional]
    if not isinstance(sent, Mapping) or not all(camera in sent for camera in required):
        received = list(sent) if isinstance(sent, Mapping) else sent
        raise Refusal.invalid("images", f"the cameras {required}", describe(received))
    return {camera: sent[camera] for camera in cameras if camera in required or sent.get(camera) is not None}


def read_pixels(field: str, value: object, channels: int = 3) -> Pixels:
    """(height, width, channels). Takes channels first, leading axes of size 1, and floats from 0 to 1."""
    expected, image = f"an image of shape (height, width, {channels}) or ({channels}, height, width)", _as_array(value)
    if image is None or image.dtype.kind == "b":
        raise Refusal.invalid(field, expected, describe(value))
    if image.ndim < 3 or math.prod(image.shape[:-3]) != 1 or not image.size:
        raise Refusal.invalid(field, expected, describe(image))
    first, _, last = shape = image.shape[-3:]
    if channels not in (first, last):
        hint = "; declare a colour_order for four channels" * (4 in (first, last))
        raise Refusal.invalid(field, expected, describe(image) + hint)
    if first == last:
        raise Refusal.invalid(field, expected, f"{describe(image)}, whose layout is ambiguous")
    pixels = _as_bytes(field, image.reshape(shape))
    return pixels if last == channels else pixels.transpose(1, 2, 0)


def _as_bytes(field: str, image: NDArray[Any]) -> Pixels:
    if image.dtype == np.uint8:
        return image
    low, high, are_floats = float(image.min()), float(image.max()), image.dtype.kind == "f"
    if not (low >= -_OVERSHOOT and high <= (1 + _OVERSHOOT if are_floats else 255)):
        received = "NaN" if math.isnan(low) else f"{'floats' if are_floats else 'integers'} from {low:g} to {high:g}"
        raise Refusal.invalid(field, "integers from 0 to 255, or floats from 0 to 1", received)
    if are_floats:
        image = np.multiply(image, 255, dtype=np.float32)
        image += 0.5
    return image.astype(np.uint8)


def check_size(field: str, size: Size, camera: str, policy: PolicySpec) -> None:
    short, long = sorted(size)
    if short < MIN_SIDE or long > min(MAX_SIDE, short * MAX_ASPECT):
        expected = f"sides of {MIN_SIDE} to {MAX_SIDE} pixels, within a ratio of {MAX_ASPECT}"
    elif policy.fixed_aspect and not same_aspect(size, policy.cameras[camera]):
        expected = "the aspect ratio of {} by {}, as in training".format(*policy.cameras[camera])
    else:
        return
    raise Refusal.invalid(field, expected, "{} by {}".format(*size))


def same_aspect(one: Size, other: Size) -> bool:
    return abs(one[1] * other[0] / (one[0] * other[1]) - 1) <= _ASPECT_TOLERANCE
