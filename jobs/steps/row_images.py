"""Loads a row's images from its image columns, and places them in its conversation."""

import json
from contextlib import suppress
from typing import Any

import pyarrow as pa

from ...params.errors import InputError
from ...params.media import MAX_REQUEST_BYTES
from ...params.spelling import require_known
from ..media.parts import Message, split_images
from ..media.reader import MediaReader
from ..sources.cells import MAX_CELL_BYTES, require_small

MAX_CELL_BYTES_WITH_IMAGES = MAX_CELL_BYTES + MAX_REQUEST_BYTES * 3 // 2
"""The size limit of a cell with images. It allows for base64, so that the image limits are the ones that apply."""


def require_image_column(schema: pa.Schema, name: str) -> None:
    require_known("column", [name], schema.names)
    found = schema.field(name).type
    if not any(kind in str(found) for kind in ("binary", "string", "null", "extension", "uint8", "Tensor")):
        raise InputError(f"the image column {name!r} must hold bytes, paths or URLs, but its type is {found}")


def read_cell(column: str, cell: pa.Scalar, media: MediaReader) -> list[bytes]:
    if not cell.is_valid:
        raise InputError(f"column {column!r} is null")
    require_small(column, cell, MAX_CELL_BYTES_WITH_IMAGES)
    try:
        value = cell.as_py(maps_as_pydicts="strict") if "map<" in str(cell.type) else cell.as_py()
        if isinstance(value, str) and value.startswith(("[", "{")):  # JSON Lines keeps a column of mixed forms as text.
            with suppress(ValueError):  # It may be a path, such as `[1] front.png`.
                value = json.loads(value)
        return media.read(value)
    except (ValueError, KeyError) as error:
        raise InputError(f"column {column!r}: {error}") from None


def with_images(messages: list[Message], files: list[bytes], media: MediaReader) -> tuple[list[Message], list[bytes]]:
    """Return a conversation with a placeholder part for each image, and all its images' bytes in order.

    `files` fill the image parts that are empty, as `datasets` stores them, or else go before the user's first text.
    """
    marked, held = split_images(messages)
    if files and (gaps := sum(image is None for image in held)):
        if gaps != len(files):
            raise InputError(f"the messages have places for {gaps} images, but the image columns hold {len(files)}")
        unplaced = iter(files)
        held = [next(unplaced) if image is None else image for image in held]
    elif files:
        marked, held = split_images(_before_first_text(messages, files))
    return marked, media.read(held)


def _before_first_text(messages: list[Message], files: list[bytes]) -> list[Message]:
    first = next((number for number, message in enumerate(messages) if message["role"] == "user"), None)
    if first is None:
        raise InputError("the conversation has no message of the user for its images")
    content: Any = messages[first].get("content") or []
    text = content if isinstance(content, list) else [{"type": "text", "text": content}]
    parts = [*({"type": "image", "image": file} for file in files), *text]
    return [*messages[:first], messages[first] | {"content": parts}, *messages[first + 1 :]]
