"""NumPy arrays inside msgpack, as openpi and msgpack-numpy write them. Nothing is ever unpickled."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

_NUMERIC_KINDS = "biuf"
_NUMERIC = re.compile(r"[<>|=]?(?:[biuf?]|u?int|float|bool)[0-9]{0,2}")  # NumPy would parse, and evaluate, far more
_MOST_TEXTS = 64
_TEXT = re.compile(r"[<>|=]?[US][1-9][0-9]{0,5}")


@dataclass(frozen=True, repr=False)
class Unreadable:
    """Stands for an array that is not read, so that the field which holds it can be named, or ignored."""

    dtype: str

    def __repr__(self) -> str:
        return "an object array" if self.dtype in ("O", "|O", "object") else f"an array of dtype {self.dtype!r}"


def encode_array(value: object) -> dict[bytes, object]:
    if isinstance(value, Unreadable):
        return {b"__ndarray__": True, b"data": b"", b"dtype": value.dtype, b"shape": (0,)}
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in _NUMERIC_KINDS:
        if isinstance(value, np.generic):
            return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
        return {b"__ndarray__": True, b"data": bytes_of(value), b"dtype": value.dtype.str, b"shape": value.shape}
    raise TypeError(f"cannot send a {type(value).__name__}: expected plain values or numeric NumPy arrays")


def bytes_of(array: np.ndarray[Any, Any]) -> memoryview:
    """In C order, and without a copy where it is in that order already."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def decode_array(fields: dict[Any, Any]) -> object:
    """Gives back any other map as it is."""
    if b"__npgeneric__" in fields:
        return fields[b"data"]
    if b"__ndarray__" in fields:
        return array_from(fields[b"dtype"], fields[b"shape"], fields[b"data"])
    if b"nd" in fields:
        dtype = "O" if fields.get(b"kind") == b"O" else fields[b"type"]
        return array_from(dtype, fields.get(b"shape", ()), fields[b"data"])
    return fields


def array_from(name: object, shape: Any, data: bytes | memoryview) -> object:
    """A read-only view of `data`, or lists for an array of text. Raises ValueError if the parts do not agree."""
    if not (isinstance(name, str) and (_NUMERIC.fullmatch(name) or _TEXT.fullmatch(name))):
        return Unreadable(name[:40] if isinstance(name, str) else "V")
    dtype = np.dtype(name)
    if (
        len(shape) > 32
        or not all(isinstance(size, int) for size in shape)
        or math.prod(shape) * dtype.itemsize != len(data)
    ):
        raise ValueError(f"an array whose {len(data)} bytes do not make shape {shape} of {dtype}")
    array = np.frombuffer(data, dtype).reshape(shape)
    if dtype.kind in _NUMERIC_KINDS:
        return array
    if not 0 < array.size <= _MOST_TEXTS:
        return Unreadable(name)
    if dtype.kind == "U":
        str(data, "utf-32-be" if name[0] == ">" else "utf-32-le")  # NumPy would make broken strings of bad code points
    return array.tolist()
