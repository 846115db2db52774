"""Tokenizes forced text for fast-forward (jump-forward) decoding. Both tiers use it, so they give the same tokens."""

import codecs
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from .vocabulary import Vocabulary

# How many trailing tokens are checked for a longer token that reaches past the forced text.
_LOOKBACK_TOKENS = 4
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


def fast_forward_tokens(
    text: bytes, vocabulary: Vocabulary, allows_any_after: Callable[[Sequence[int], NDArray[np.int32]], bool]
) -> list[int]:
    """Tokenize forced text, dropping trailing tokens that the model could write as part of a longer token.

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
    """Return the tokens of `text`, and pairs of a count of tokens kept and the next tokens that would overrun it."""
    tokens = vocabulary.spell(_whole_characters(text)) or []
    counts = range(max(0, len(tokens) - _LOOKBACK_TOKENS), len(tokens))
    crossings = ((kept, vocabulary.extensions(text[len(vocabulary.join(tokens[:kept])) :])) for kept in counts)
    return tokens, [(kept, longer) for kept, longer in crossings if len(longer)]


def holds_any(mask: NDArray[np.uint32], tokens: NDArray[np.int32]) -> bool:
    return bool(np.unpackbits(mask.view(np.uint8), bitorder="little").take(tokens).any())


def _whole_characters(text: bytes) -> bytes:
    """Return `text` without a trailing incomplete UTF-8 character, which the tokenizer cannot encode."""
    body = text.lstrip(_CONTINUATION_BYTES)
    _, finished = codecs.utf_8_decode(body, "ignore", False)
    return text[: len(text) - len(body) + finished]
