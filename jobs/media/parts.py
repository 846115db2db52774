"""Finds the image parts of a conversation, in the formats of OpenAI, vLLM and transformers."""

from collections.abc import Mapping
from typing import Any

from .reader import MediaReader, listed

Message = dict[str, Any]

_TYPES = ("image", "image_url", "image_pil", "input_image")
_FIELDS = ("image_url", "image_pil", "image", "url", "path")


def extract_images(messages: list[Message], reader: MediaReader) -> tuple[list[Message], list[bytes]]:
    """Return the messages with each image replaced by `{"type": "image"}`, and the images' encoded bytes."""
    messages, images = split_images(messages)
    return messages, reader.read(images)


def split_images(messages: list[Message]) -> tuple[list[Message], list[Any]]:
    """Return the messages with each image replaced by `{"type": "image"}`, and the images as given, not loaded.

    An image part without an image gives None.
    """
    images: list[Any] = []
    result = []
    for message in messages:
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, list) and any(map(_is_image, content)):
            parts = []
            for part in content:
                held = listed(_image_of(part)) if _is_image(part) else None
                images += held or []
                parts += [part] if held is None else [{"type": "image"} for _ in held]
            message = message | {"content": parts}
        result.append(message)
    return result, images


def _is_image(part: object) -> bool:
    if not isinstance(part, Mapping):
        return False
    if part.get("type") is not None:
        return part["type"] in _TYPES
    return any(part.get(field) is not None for field in ("image_url", "image_pil", "image"))


def _image_of(part: Mapping[str, Any]) -> Any:
    if isinstance(encoded := part.get("base64"), str) and encoded:
        return encoded if encoded.startswith("data:") else f"data:;base64,{encoded}"
    # A stored part has every field that any part has, and some writers fill the unused ones with "".
    values = (part.get(field) for field in _FIELDS)
    return next((value for value in values if not _is_unused(value)), None)


def _is_unused(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_unused, value.values()))
    return value is None or (isinstance(value, str) and not value)
