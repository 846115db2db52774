"""N-gram speculative decoding (prompt lookup). Draft tokens join small steps, which have compute to spare.

Answers copy from their prompts and from themselves, so the draft is what followed the same tokens before. Each token is
still sampled with its own mask and random seed, so the output does not change. A correct draft only means that the
logits for the next token are already computed.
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
"""The n-gram lengths to match. A longer match is likelier to continue, so a draft is as long as its match."""


@dataclass(slots=True)
class Draft(Generic[Sampled]):
    sample: Sampled
    start: int
    """The position of the first draft token."""
    tokens: list[int]
    logits: Tensor
    """One row of logits for each draft token."""


def propose(chunks: list[Chunk], spare: int) -> dict[Sequence, list[int]]:
    """Propose draft tokens, at most `spare` in all, for the sequences that sample a token in this step."""
    drafts: dict[Sequence, list[int]] = {}
    for waiting, (sample, count) in zip(range(len(chunks), 0, -1), chunks, strict=True):
        if spare > 0 and sample.max_draft_tokens and sample.logits_in(count):
            room = min(sample.allocation.capacity - len(sample.tokens), sample.max_draft_tokens)
            if draft := _continuation(sample.tokens[-SEARCHED_TOKENS:])[: min(room, -(-2 * spare // (waiting + 1)))]:
                drafts[sample] = draft
                spare -= len(draft)
    return drafts


def verify(drafts: list[Draft[Sampled]], draw: Callable[[Tensor, list[Sampled]], None]) -> None:
    """Keep sampling from each draft's logits for as long as the sampled tokens match the draft."""
    while drafts := [draft for draft in drafts if _holds(draft)]:
        logits = torch.stack([draft.logits[len(draft.sample.tokens) - draft.start - 1] for draft in drafts])
        draw(logits, [draft.sample for draft in drafts])


def _holds(draft: Draft[Sampled]) -> bool:
    """Mark the accepted draft tokens as computed. Return whether the sample is active and still matches."""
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
            return list(takewhile((0).__le__, draft))  # Stop before an image's tokens, which are negative.
    return []
