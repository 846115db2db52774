"""Expands each image placeholder in a prompt into that image's tokens."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ....params.errors import InputError
from .messages import IMAGE_PART, Message

if TYPE_CHECKING:
    from ..scheduling.images import Image

Files = Sequence[list["Image"]]
"""For each image file of a prompt, its pages."""


def with_a_part_for_each_page(messages: list[Message], files: Files) -> list[Message]:
    parts = sum(message["content"].count(IMAGE_PART) for message in messages if isinstance(message["content"], list))
    if parts != len(files):
        raise InputError(f"the conversation has {parts} image part(s) and {len(files)} image(s)")
    pages = map(len, files)
    return [
        message | {"content": [part for part in content for _ in range(next(pages) if part == IMAGE_PART else 1)]}
        if isinstance(content := message["content"], list)
        else message
        for message in messages
    ]


def expand_text(text: str, files: Files) -> str:
    if not (images := [image for pages in files for image in pages]):
        return text
    first, *pieces = text.split(images[0].marker)
    _require_count(len(pieces), images)
    return first + "".join(image.text + piece for image, piece in zip(images, pieces, strict=True))


def expand_tokens(tokens: list[int], files: Files, encode: Callable[[str], list[int]]) -> list[int]:
    """Replace each image placeholder token by the image's tokens.

    Tokens that are already expanded, such as an output's `prompt_token_ids`, are returned unchanged.
    """
    images = [image for pages in files for image in pages]
    if not images or tokens.count(images[0].token) == sum(image.tokens for image in images):
        return list(tokens)
    [marker] = encode(images[0].marker)
    _require_count(tokens.count(marker), images)
    expansions = (encode(image.text) for image in images)
    return [token for old in tokens for token in (next(expansions) if old == marker else [old])]


def _require_count(placeholders: int, images: list["Image"]) -> None:
    if placeholders != len(images):
        raise InputError(
            f"the prompt has the placeholder {images[0].marker} {placeholders} time(s), for {len(images)} image(s)"
        )
