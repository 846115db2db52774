"""The limits on images, and the checks of the engine arguments that concern them."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import checks
from .errors import InputError

DEFAULT_MAX_IMAGES = 999
MAX_FILE_BYTES = 128 * 2**20
MAX_REQUEST_BYTES = 256 * 2**20
MAX_PAGE_PIXELS = 80_000_000  # An A3 sheet at 600 dpi has 70 million.
MAX_REQUEST_PIXELS = 400_000_000

_HOST = re.compile(r"[\w.-]+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*")


def check_file_size(nbytes: int) -> None:
    if nbytes > MAX_FILE_BYTES:
        raise InputError(f"the image is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")


def check_request_size(nbytes: int) -> None:
    if nbytes > MAX_REQUEST_BYTES:
        raise InputError(f"the images together are larger than the limit of {MAX_REQUEST_BYTES // 2**20} MiB")


def check_count(count: int, limit: int) -> None:
    if count > limit:
        raise InputError(f"there are {count} images or pages, but limit_mm_per_prompt allows {limit}")


def limits(value: object) -> dict[str, int]:
    """Validate `limit_mm_per_prompt` and keep only the image limit. No request can have video or audio anyway."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not value.keys() <= {"image", "video", "audio"}:
        checks.refuse("limit_mm_per_prompt", 'a dict such as {"image": 4}', value)
    if "image" not in value:
        return {}
    count = value["image"].get("count", DEFAULT_MAX_IMAGES) if isinstance(value["image"], Mapping) else value["image"]
    return {"image": checks.integer("the images of limit_mm_per_prompt", count, 0)}


def processor_options(value: object) -> dict[str, Any]:
    """Validate `mm_processor_kwargs` and return plain JSON values, which can be sent and used in cache keys."""
    if value is None:
        return {}
    rule = "a dict of JSON values"
    if not isinstance(value, Mapping) or not all(isinstance(name, str) for name in value):
        checks.refuse("mm_processor_kwargs", rule, value)
    try:
        return dict(json.loads(json.dumps(dict(value), allow_nan=False)))
    except (TypeError, ValueError, RecursionError):
        checks.refuse("mm_processor_kwargs", rule, value)


def folder(value: object) -> str | None:
    """Validate `allowed_local_media_path` and make it absolute, since Ray's processes have other working folders."""
    if not isinstance(value, str | os.PathLike | None):
        checks.refuse("allowed_local_media_path", "a folder", value)
    if not value:  # vLLM's default is "".
        return None
    location = os.fsdecode(value)
    return location if "://" in location else str(Path(location).expanduser().absolute())


def domains(value: object) -> tuple[str, ...]:
    given = [] if value is None else checks.strings("allowed_media_domains", value)
    hosts = tuple(name.lower().strip("[]").removesuffix(".") for name in given)
    if not all(map(_HOST.fullmatch, hosts)):
        # What was given may be a URL with a key in it, so it is not shown.
        raise InputError("allowed_media_domains must be host names, such as example.com, without scheme, port or *")
    return hosts
