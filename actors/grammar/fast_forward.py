"""Fast-forward (jump-forward) tokens. Both tiers use this, so that the tier cannot change an answer's tokens."""

import codecs
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from .vocabulary import Vocabulary

# A token that reaches past the forced text is looked for this many tokens back.
_LOOKBACK_TOKENS = 4
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def fast_forward_tokens(
    text: bytes, vocabulary: Vocabulary, allows_any_after: Callable[[Sequence[int], NDArray[np.int32]], bool]
) -> list[int]:
    """The tokens of `text`, less those that the model might rather write as part of a longer token.

    `allows_any_after(tokens, candidates)` says whether the constraint allows one of `candidates` after `tokens`.
    """
    if not text:
        return []
    tokens, crossings = _spell(text, vocabulary)
    for kept, longer in crossings:
        if allows_any_after(tokens[:kept], longer):
            return tokens[:kept]
    return tokens.copy()


@lru_cache(256)  # The answers to one schema force the same few texts.
def _spell(text: bytes, vocabulary: Vocabulary) -> tuple[list[int], list[tuple[int, NDArray[np.int32]]]]:
    """Its tokens, and after each number of them, the tokens that would reach past its end."""
    tokens = vocabulary.spell(_whole_characters(text)) or []
    counts = range(max(0, len(tokens) - _LOOKBACK_TOKENS), len(tokens))
    crossings = ((kept, vocabulary.extensions(text[len(vocabulary.join(tokens[:kept])) :])) for kept in counts)
    return tokens, [(kept, longer) for kept, longer in crossings if len(longer)]


def holds_any(mask: NDArray[np.uint32], tokens: NDArray[np.int32]) -> bool:
    return bool(np.unpackbits(mask.view(np.uint8), bitorder="little").take(tokens).any())


def _whole_characters(text: bytes) -> bytes:
    """`text` without an unfinished last character, which the tokenizer has no spelling for."""
    body = text.lstrip(_CONTINUATION_BYTES)
    _, finished = codecs.utf_8_decode(body, "ignore", False)
    return text[: len(text) - len(body) + finished]
