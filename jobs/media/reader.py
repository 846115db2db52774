"""Loads an image, given as a path, URL, bytes, PIL image or array, as the bytes of an image file."""

import base64
import io
import itertools
import os
import re
import reprlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any
from urllib.parse import unquote_to_bytes

import numpy as np
import pyarrow as pa
from PIL import Image

from ...params import media
from ...params.config import EngineConfig
from ...params.errors import InputError
from ..documents.parsing import is_pdf, render_pages
from .files import AllowedFolders
from .pictures import encode, from_array

RECENT_BYTES = 32 * 2**20
RECENT_IMAGES = 256

# How JPEG, PNG, GIF, WebP, BMP, TIFF and PDF files start in base64. A path has a dot, or is shorter.
_BARE_BASE64 = re.compile(r"\s*([/_]9j[/_]|iVBORw0K|R0lGOD|UklGR|Qk.{6}AAAAA|SUkqA|TU0AK|JVBERi0)[\w+/=\s-]{32,}+")


class MediaReader:
    """A thread-safe image loader. It caches in-memory images and URLs, so use one for a single call or job."""

    def __init__(self, config: EngineConfig, base_folder: str | None = None) -> None:
        """Resolve relative paths against `base_folder`, the input's path or URI, or else the working directory."""
        self._arguments = config, base_folder
        self._max_images = config.max_images
        self._domains = config.allowed_media_domains
        self._folders = AllowedFolders(base_folder, config.allowed_local_media_path)
        self._recent = _Recent()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arguments

    def read(self, value: object) -> list[bytes]:
        """Load one image or a list of them as encoded bytes, with one image per PDF page. Raise InputError if bad."""
        images = listed(value)
        media.check_count(len(images), self._max_images)
        files, nbytes = [], 0
        for number, image in enumerate(images, start=1):
            try:
                media.check_file_size(len(file := self._read_one(image)))
                pages = render_pages(file, max_pages=self._max_images) if is_pdf(file) else [file]
            except ValueError as error:
                raise InputError(f"image {number} of {len(images)}: {error}" if images[1:] else str(error)) from None
            files += pages
            nbytes += sum(map(len, pages))
            media.check_request_size(nbytes)
        return files

    def _read_one(self, image: object) -> bytes:
        if isinstance(image, Mapping) and image.keys() & {"bytes", "path", "url"}:
            image = next((image[key] for key in ("bytes", "path", "url") if not _is_null(image.get(key))), None)
        if _is_null(image):
            raise InputError("the image is null")
        if isinstance(image, bytes | bytearray | memoryview):
            return bytes(image)
        if isinstance(image, io.BytesIO):
            return image.getvalue()
        if isinstance(image, str | os.PathLike):
            return self._read_location(os.fsdecode(image))
        if isinstance(image, Image.Image):
            return self._recent.get(id(image), image, encode)
        if _is_pixels(image):
            return self._recent.get(id(image), image, lambda pixels: encode(from_array(pixels)))
        raise InputError(f"an image must be bytes, a path, a URL or a PIL image, got {reprlib.repr(image)}")

    def _read_location(self, location: str) -> bytes:
        if not location.strip():
            raise InputError("the image is empty")
        if re.match(r"\s*data:", location, re.IGNORECASE):
            return _read_data_url(location)
        if _BARE_BASE64.fullmatch(location):
            return _read_data_url(f"data:;base64,{location}")
        if re.match(r"\s*https?:/", location, re.IGNORECASE):
            from .fetching import fetch  # aiohttp is slow to import, and most jobs fetch nothing.

            return self._recent.get(location, location.strip(), lambda url: fetch(url, self._domains))
        return self._folders.read(location)


def listed(value: Any) -> list[Any]:
    """Return a value that holds one image or many as a list of images, without loading them."""
    if isinstance(value, pa.Scalar):
        value = value.as_py()
    if isinstance(value, Mapping) and isinstance(value.get("bytes"), list | np.ndarray):
        # `datasets` stores a Sequence of structs as a struct of lists.
        pairs = itertools.zip_longest(value["bytes"], listed(value.get("path", [])))
        return [{"bytes": data, "path": path} for data, path in pairs]
    if isinstance(value, str | bytes | bytearray | memoryview | Mapping | io.IOBase) or _is_pixels(value):
        return [value]
    if not isinstance(value, Iterable):
        return [value]
    return [item.as_py() if isinstance(item, pa.Scalar) else item for item in value]


def _is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and np.isnan(value)) or type(value).__name__ == "NAType"


def _is_pixels(value: object) -> bool:
    return getattr(value, "ndim", None) in (2, 3)


def _read_data_url(url: str) -> bytes:
    header, comma, payload = url.partition(",")
    if not comma:
        raise InputError("the image's data URL has no comma before its data")
    media.check_file_size(len(payload) // 3)  # No encoding is longer than that, and the exact size is checked later.
    data = unquote_to_bytes(payload)
    if not header.lower().endswith(";base64"):
        return data
    # It may be wrapped in lines, unpadded, or in the alphabet for URLs.
    data = data.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(data + b"=" * (-len(data) % 4), validate=True)
    except ValueError:
        raise InputError("the image's data URL is not valid base64") from None


class _Recent:
    """A cache of recently loaded images, so that an image which many requests share is encoded or fetched once."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._making: dict[Hashable, Future[bytes]] = {}
        # Each entry holds its source, so that no other object gets the id that is its key.
        self._made: OrderedDict[Hashable, tuple[object, bytes]] = OrderedDict()
        self._nbytes = 0

    def get(self, key: Hashable, source: Any, make: Callable[[Any], bytes]) -> bytes:
        mine: Future[bytes] = Future()
        with self._lock:
            if key in self._made:
                self._made.move_to_end(key)
                return self._made[key][1]
            future = self._making.setdefault(key, mine)
        if future is mine:
            try:
                mine.set_result(make(source))
                self._keep(key, source, mine.result())
            except BaseException as error:
                mine.set_exception(error)
            finally:
                del self._making[key]
        return future.result()

    def _keep(self, key: Hashable, source: object, data: bytes) -> None:
        with self._lock:
            self._made[key] = source, data
            self._nbytes += len(data)
            while len(self._made) > (1 if self._nbytes > RECENT_BYTES else RECENT_IMAGES):
                self._nbytes -= len(self._made.popitem(last=False)[1][1])
