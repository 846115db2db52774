"""Finds a prompt's images among its tokens."""

from dataclasses import replace
from itertools import groupby, islice

from ....params.errors import InputError
from ..scheduling.images import Image, ImageSpan


def find_spans(prompt: list[int], images: list[Image], start: int) -> list[ImageSpan]:
    """Return the spans of image tokens in `prompt[start:]`, the truncated prompt. Earlier images are dropped."""
    places = [place - start for place, token in enumerate(prompt) if token == images[0].token]
    if len(places) != (expected := sum(image.tokens for image in images)):
        raise InputError(f"the prompt has {len(places)} image tokens, and its images have {expected}")
    spans, remaining, lag = [], iter(places), 0
    for number, image in enumerate(images, 1):
        own = list(islice(remaining, image.tokens))
        if own[0] < 0 <= own[-1]:
            raise InputError(f"truncate_prompt_tokens would cut image {number} in two: it has {image.tokens} tokens")
        if own[0] < 0:
            continue
        for offset, neighbours in groupby(range(len(own)), lambda index: own[index] - index):  # noqa: B023
            first, *others = neighbours
            spans.append(ImageSpan(offset + first, offset + first + 1 + len(others), image, first, lag))
        if width := image.grid_width:  # An image advances the positions only by its longer side.
            lag += image.tokens - max(width, image.tokens // width)
            spans[-1] = replace(spans[-1], lag=lag)
    return spans
