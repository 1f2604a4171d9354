"""Camera frames on their way to the service, to a predictor or to disk."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image

from baton_client.messages import Resize, Size
from baton_client.wire import Pixels

JPEG_QUALITY = 95
# Pillow has no area filter. On photographs its Hamming is within half a grey level of OpenCV's, and its box is not.
_FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "area": Image.Resampling.HAMMING,
}


def snapshot(frame: Pixels) -> Pixels:
    """A copy that the camera's driver cannot overwrite. NumPy copies reversed channels many times more slowly."""
    return frame[..., ::-1].copy("K")[..., ::-1] if frame.strides[2] < 0 else frame.copy("K")


def encode(frame: Pixels, rule: Resize | None, quality: int | None) -> bytes | Pixels:
    """Shrinks the frame as the policy would, and gives it as a JPEG, or as it is if `quality` is None."""
    image = _shrink(_image(frame), rule) if rule else _image(frame)
    if quality is None:
        return np.asarray(image)
    file = io.BytesIO()
    image.save(file, "JPEG", quality=quality, subsampling="4:4:4")
    return file.getvalue()


def stretch(frame: Pixels, size: Size) -> Pixels:
    """How a predictor sees a frame, in training and on the robot."""
    if frame.shape[:2] == size:
        return frame
    return np.asarray(_image(frame).resize(size[::-1], Image.Resampling.BILINEAR))


def _image(frame: Pixels) -> Image.Image:
    return Image.fromarray(np.ascontiguousarray(frame))  # NumPy lets go of the GIL for this copy, and Pillow does not


def _shrink(image: Image.Image, rule: Resize) -> Image.Image:
    height, width = rule.size
    if rule.keep_aspect:
        ratio = max(image.width / width, image.height / height)
        height, width = int(image.height / ratio), int(image.width / ratio)
    if height * width >= image.height * image.width:
        return image
    if rule.filter == "point-bilinear":
        return image.transform((width, height), Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR)
    return image.resize((width, height), _FILTERS[rule.filter])
