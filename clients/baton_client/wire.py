"""Bytes on the wire: msgpack, with arrays written the way openpi writes them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from baton_client.arrays import decode_array, encode_array
from baton_client.errors import Refusal

Floats = NDArray[np.float32]
Pixels = NDArray[np.uint8]

SUBPROTOCOL = "baton.v1"
MAX_VALUES = 65_536
MAX_MESSAGE_BYTES = 64 * 2**20
_MAX_ITEMS = 4096


def pack(message: object) -> bytes:
    packed: bytes = msgpack.packb(message, default=encode_array)
    return packed


def unpack(data: bytes, decode: Callable[[dict[Any, Any]], object] = decode_array) -> Any:
    """Raises Refusal for anything that is not a well-formed message. Arrays come back read-only."""
    values = 0

    def counted(container: Any) -> Any:
        nonlocal values
        if (values := values + 1 + len(container)) > MAX_VALUES:  # or a few megabytes would take seconds to read
            raise ValueError(f"more than {MAX_VALUES} values")
        return decode(container) if isinstance(container, dict) else container

    try:
        return msgpack.unpackb(
            data,
            object_hook=counted,
            list_hook=counted,
            max_array_len=_MAX_ITEMS,
            max_map_len=_MAX_ITEMS,
            max_ext_len=0,
        )
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise Refusal.invalid("message", "well-formed msgpack", f"{error!r:.200}") from error
