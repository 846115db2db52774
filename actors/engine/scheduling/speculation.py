"""N-gram speculation: drafts ride along in a small step, which waits for the weights and has arithmetic to spare.

Answers copy from their prompts and from themselves, so the draft is what followed the same words before. Each token
is still drawn as it would have been, with its own mask and noise. A right draft only means that the logits for the
next draw are there already.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice, takewhile
from typing import Generic, TypeVar

import torch
from torch import Tensor

from .prefix_cache import common_length
from .scheduler import Chunk
from .sequence import Sequence

Sampled = TypeVar("Sampled", bound=Sequence)

SEARCHED_TOKENS = 1024
MATCH_LENGTHS = (8, 4, 2)
"""A longer match is likelier to go on, so it earns a draft as long as itself."""


@dataclass(slots=True)
class Draft(Generic[Sampled]):
    sample: Sampled
    start: int
    """The position of its first token."""
    tokens: list[int]
    logits: Tensor
    """A row for each of its tokens."""


def propose(chunks: list[Chunk], spare: int) -> dict[Sequence, list[int]]:
    """At most `spare` tokens in all, for the samples that draw in this step."""
    drafts: dict[Sequence, list[int]] = {}
    for waiting, (sample, count) in zip(range(len(chunks), 0, -1), chunks, strict=True):
        if spare > 0 and sample.max_draft_tokens and sample.logits_in(count):
            room = min(sample.allocation.capacity - len(sample.tokens), sample.max_draft_tokens)
            if draft := _continuation(sample.tokens[-SEARCHED_TOKENS:])[: min(room, -(-2 * spare // (waiting + 1)))]:
                drafts[sample] = draft
                spare -= len(draft)
    return drafts


def verify(drafts: list[Draft[Sampled]], draw: Callable[[Tensor, list[Sampled]], None]) -> None:
    """Draw again for each sample whose new tokens are as drafted, until none is."""
    while drafts := [draft for draft in drafts if _holds(draft)]:
        logits = torch.stack([draft.logits[len(draft.sample.tokens) - draft.start - 1] for draft in drafts])
        draw(logits, [draft.sample for draft in drafts])


def _holds(draft: Draft[Sampled]) -> bool:
    """Keep the part of the draft that was right, and tell whether that is all the sample has."""
    sample = draft.sample
    sample.computed = draft.start + common_length(sample.tokens[draft.start :], draft.tokens)
    return sample.active and sample.computed == len(sample.tokens)


def _continuation(tokens: list[int]) -> list[int]:
    packed = array("q", tokens)
    text, width = packed.tobytes(), packed.itemsize
    for length in MATCH_LENGTHS:
        place = text.rfind(text[-length * width :], 0, -width)
        if place >= 0 and place % width == 0:
            draft = islice(cycle(tokens[place // width + length :]), length)
            return list(takewhile((0).__le__, draft))  # It ends before an image.
    return []
