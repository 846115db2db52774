"""Guesses that ride along in a small step, which waits for the weights to arrive and has arithmetic to spare.

Answers copy from their prompts and from themselves, so the guess is what followed the same words before. Each token
is still drawn as it would have been, with its own mask and noise. A right guess only means that the logits for the
next draw are there already.
"""

from array import array
from dataclasses import dataclass
from itertools import cycle, islice

import torch
from torch import Tensor

from ....kernels.batch import BLOCK_SIZE
from ..requests.sample import Sample
from ..sampling.sampler import Sampler
from .block_pool import common_length
from .scheduler import Chunk
from .sequence import Sequence

SEARCHED_TOKENS = 1024
MATCH_LENGTHS = (8, 4, 2)
"""A longer match is likelier to go on, so it earns a guess as long as itself."""


@dataclass(slots=True)
class Guess:
    sample: Sample
    start: int
    """The position of its first token."""
    tokens: list[int]
    logits: Tensor
    """A row for each of its tokens."""


def propose(chunks: list[Chunk], spare: int) -> dict[Sequence, list[int]]:
    """At most `spare` tokens in all, for the samples that draw in this step."""
    guesses: dict[Sequence, list[int]] = {}
    for waiting, (sample, count) in zip(range(len(chunks), 0, -1), chunks, strict=True):
        if spare > 0 and isinstance(sample, Sample) and sample.logits_in(count):
            room = min(len(sample.blocks) * BLOCK_SIZE - len(sample.tokens), sample.room - 1)
            if guess := _continuation(sample.tokens[-SEARCHED_TOKENS:])[: min(room, -(-2 * spare // (waiting + 1)))]:
                guesses[sample] = guess
                spare -= len(guess)
    return guesses


def confirm(guesses: list[Guess], sampler: Sampler) -> None:
    """Draw again for each sample whose new tokens are as guessed, until none is."""
    while guesses := [guess for guess in guesses if _holds(guess)]:
        logits = torch.stack([guess.logits[len(guess.sample.tokens) - guess.start - 1] for guess in guesses])
        sampler.sample_unmasked(logits, [guess.sample for guess in guesses])


def _holds(guess: Guess) -> bool:
    """Keep the part of the guess that was right, and tell whether that is all the sample has."""
    sample = guess.sample
    sample.computed = guess.start + common_length(sample.tokens[guess.start :], guess.tokens)
    return sample.active and sample.computed == len(sample.tokens)


def _continuation(tokens: list[int]) -> list[int]:
    packed = array("i", tokens)
    text, width = packed.tobytes(), packed.itemsize
    for length in MATCH_LENGTHS:
        place = text.rfind(text[-length * width :], 0, -width)
        if place >= 0 and place % width == 0:
            return list(islice(cycle(tokens[place // width + length :]), length))
    return []
