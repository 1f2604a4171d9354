"""From an image as it was sent to upright RGB pixels."""

import asyncio
import base64
import io
from collections.abc import Callable, Mapping
from typing import Any

import cv2
import numpy as np
from PIL import Image

from baton_client.errors import Refusal, describe
from baton_client.messages import PolicySpec
from baton_client.observation import check_size, read_pixels, unwrapped
from baton_client.wire import Pixels
from baton_service.api.dialect import FrameKey, Sent
from baton_service.mapping import CameraMapping

_WORTH_A_THREAD_BYTES = 32_000
_QUICK_ARRAY_BYTES = 200_000
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_PNG_CHUNK_OVERHEAD = 12  # its length, type and CRC
_MAX_PNG_CHUNKS = 16_384
_JPEG_START_OF_SCAN = b"\xff\xda"
_MAX_JPEG_SCANS = 64  # each is a pass over the whole image; encoders write about 10
_CONVERSIONS = {"bgr": cv2.COLOR_BGR2RGB, "rgba": cv2.COLOR_RGBA2RGB, "bgra": cv2.COLOR_BGRA2RGB}
_TURNS = {90: cv2.ROTATE_90_CLOCKWISE, 180: cv2.ROTATE_180, 270: cv2.ROTATE_90_COUNTERCLOCKWISE}


async def read_frames(sent: Mapping[FrameKey, tuple[Sent, CameraMapping]], spec: PolicySpec) -> dict[FrameKey, Pixels]:
    """Works off the event loop: on large images side by side, and on small ones in one thread."""

    def read(*keys: FrameKey) -> dict[FrameKey, Pixels]:
        return {(offset, camera): _read(camera, *sent[offset, camera], spec) for offset, camera in keys}

    work = max(_work(image.value, rule) for image, rule in sent.values())
    if not work:
        return read(*sent)
    if work < _WORTH_A_THREAD_BYTES:
        return await asyncio.to_thread(read, *sent)
    parts = await asyncio.gather(*(asyncio.to_thread(read, key) for key in sent))
    return {key: frame for part in parts for key, frame in part.items()}


def read_frame(camera: str, value: Any, spec: PolicySpec) -> Pixels:
    return _read(camera, Sent(f"images.{camera}", value), CameraMapping(), spec)


def _work(value: Any, rule: CameraMapping) -> int:
    """In bytes to convert. 0 is less than handing it to a thread would take."""
    if not isinstance(value, np.ndarray):
        return len(value) if isinstance(value, bytes | str) else 1
    is_clean = value.dtype == np.uint8 and value.shape[-1:] == (3,)
    stays = is_clean and rule.colour_order == "rgb" and not (rule.rotate or rule.mirror)
    return 0 if stays or (value.ndim >= 3 and value.nbytes < _QUICK_ARRAY_BYTES) else value.nbytes


def _read(camera: str, sent: Sent, rule: CameraMapping, spec: PolicySpec) -> Pixels:
    def check(height: int, width: int) -> None:
        check_size(sent.field, (width, height) if rule.rotate % 180 else (height, width), camera, spec)

    value = unwrapped(sent.value)
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.shape in ((value.size,), (value.size, 1)):
        value = value.tobytes()  # a file, as cv2.imencode gives it
    if isinstance(value, bytes | str):
        frame = _decode(sent.field, value, check, alpha=len(rule.colour_order) == 4)
    else:
        frame = read_pixels(sent.field, value, len(rule.colour_order))
        check(*frame.shape[:2])
        if not frame.flags.c_contiguous:  # it came channels first. NumPy is many times slower at this
            frame = cv2.merge([frame[..., channel] for channel in range(frame.shape[2])])
        if rule.colour_order in _CONVERSIONS:
            frame = cv2.cvtColor(frame, _CONVERSIONS[rule.colour_order])
    if rule.rotate:
        frame = cv2.rotate(frame, _TURNS[rule.rotate])
    return np.asarray(cv2.flip(frame, 1) if rule.mirror else frame)


def _decode(field: str, value: bytes | str, check: Callable[[int, int], None], *, alpha: bool) -> Any:
    try:
        # This takes either alphabet, and the padding makes up for any that is missing. A comma ends a data URL's head.
        data = base64.urlsafe_b64decode(value.rpartition(",")[2] + "==") if isinstance(value, str) else value
        if data.startswith(_PNG_SIGNATURE):
            data = _strip_png_metadata(data)
        image = Image.open(io.BytesIO(data), formats=["JPEG", "PNG"])
        check(image.height, image.width)  # before any pixel is decoded
        if image.mode not in ("RGB", "L", "P", *["RGBA"] * alpha):
            hint = "; declare a colour_order for four channels" * (image.mode == "RGBA")
            raise Refusal.invalid(field, "an RGB or 8-bit grey image", f"mode {image.mode}{hint}")
        if image.info.get("progressive") and (scan_count := data.count(_JPEG_START_OF_SCAN)) > _MAX_JPEG_SCANS:
            raise Refusal.invalid(field, f"a JPEG of at most {_MAX_JPEG_SCANS} scans", str(scan_count))
        # Pillow needs the GIL many times for one image, and halves what a busy GPU can serve. OpenCV needs it once.
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
        if pixels is None:
            raise ValueError("it is cut short or corrupt")
        return pixels
    except (OSError, ValueError, SyntaxError, cv2.error, Image.DecompressionBombError) as error:
        expected = "a whole JPEG or PNG" + (", in base64" if isinstance(value, str) else "")
        raise Refusal.invalid(field, expected, describe(value)) from error


def _strip_png_metadata(data: bytes) -> bytes:
    """Decoders inflate text and profile chunks, which can cost a thousand times what the pixels do."""
    parts, offset = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    for _ in range(_MAX_PNG_CHUNKS):
        chunk_type = data[offset + 4 : offset + 8]
        end = offset + _PNG_CHUNK_OVERHEAD + int.from_bytes(data[offset : offset + 4])
        if chunk_type in _PNG_PIXEL_CHUNKS:
            parts.append(data[offset:end])
        if chunk_type == b"IEND" or end >= len(data):
            return b"".join(parts)
        offset = end
    raise ValueError(f"expected at most {_MAX_PNG_CHUNKS} chunks")
