"""Losslessly encodes in-memory images as image files."""

import io
from typing import Any

import numpy as np
from PIL import Image, ImageFile

from ...actors.engine.images import decoding
from ...params import media
from ...params.errors import InputError

# Compressing takes far longer than copying, so it pays only where the raw pixels would crowd the queues.
MAX_RAW_PIXELS = 4_000_000


def encode(image: Image.Image) -> bytes:
    """Encode a PIL image's current frame losslessly as the bytes of an image file, without changing the image."""
    decoding.check_size(*image.size)
    if isinstance(image, ImageFile.ImageFile) and image.tile and image.fp is None:
        raise InputError("the image's file was closed before the image was loaded")
    with decoding.naming_damage():
        if (original := _original_file(image)) is not None:
            return original
        picture, file = decoding.upright_rgb(image), io.BytesIO()
        is_small = picture.width * picture.height <= MAX_RAW_PIXELS
        picture.save(file, "BMP" if is_small else "PNG", compress_level=1)
    return file.getvalue()


def from_array(pixels: Any) -> Image.Image:
    """Convert a uint8 numpy array or torch tensor, with channels last or first, to a PIL image."""
    array = np.asarray(pixels)
    if array.ndim == 3 and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InputError(f"an image array must be uint8 with 1, 3 or 4 channels, got {array.dtype} {pixels.shape}")
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


def _original_file(image: Image.Image) -> bytes | None:
    """Return the original bytes of an image that was opened but not loaded or changed, or else None.

    Loading a list of such images would keep all their pixels in memory.
    """
    if not isinstance(image, ImageFile.ImageFile) or not image.tile or image.fp is None or image.tell():
        return None
    if image.format not in (*decoding.FORMATS, "MPO") or (
        image.format == "TIFF" and getattr(image, "is_animated", False)
    ):
        return None
    position = image.fp.tell()
    image.fp.seek(0)
    data = image.fp.read(media.MAX_FILE_BYTES + 1)
    image.fp.seek(position)
    with Image.open(io.BytesIO(data), formats=decoding.FORMATS) as original:
        return data if _header(original) == _header(image) else None


def _header(image: Image.Image) -> tuple[object, ...]:
    """Return the properties of an image that a caller can change without loading its pixels."""
    return image.size, image.mode, image.info.get("transparency"), decoding.orientation(image)
