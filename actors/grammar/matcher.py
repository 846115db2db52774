"""The matcher tier: llguidance computes each mask when it is needed."""

from collections.abc import Sequence
from types import SimpleNamespace
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from ...params.structured import ConstraintError
from .cursor import Cursor
from .forcing import holds_any, spell_forced
from .vocabulary import Vocabulary

_LIMITS = LLParserLimits(
    max_items_in_row=100_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=20_000_000,
    step_max_items=20_000_000,
    max_grammar_size=2_000_000,
    verbose_errors=False,
)
# Up to this many tokens are quicker to try one by one than to find in a mask.
_FEW_CANDIDATES = 24

_tokenizers: WeakKeyDictionary[Vocabulary, LLTokenizer] = WeakKeyDictionary()


def check_lark(lark: str) -> None:
    """Refuse a grammar that llguidance cannot run."""
    failed, messages = LLMatcher.validate_grammar_with_warnings(lark, limits=_LIMITS)
    if failed:
        raise ConstraintError(f"the grammar cannot be compiled: {_first_line(messages[0])}")


class Matcher:
    """A grammar in Lark, ready to start answers."""

    def __init__(self, lark: str, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._unused = LLMatcher(_tokenizer(vocabulary), lark, log_level=0, limits=_LIMITS)
        _raise_if_failed(self._unused)

    def start(self) -> "MatcherCursor":
        return MatcherCursor(self._unused.deep_copy(), self._vocabulary)


class MatcherCursor(Cursor):
    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary

    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        mask[:] = self._mask(self._matcher)

    def advance(self, tokens: Sequence[int]) -> None:
        if tokens and not self._matcher.consume_tokens(list(tokens)):
            _raise_if_failed(self._matcher)

    def can_end(self) -> bool:
        return self._matcher.is_accepting()

    def must_end(self) -> bool:
        return self._matcher.is_stopped() and self._matcher.is_accepting()

    def forced_tokens(self) -> list[int]:
        text = self._matcher.compute_ff_bytes()
        return spell_forced(text, self._vocabulary, self) if text else []

    def closing_tokens(self) -> list[int] | None:
        return None

    def can_close_after(self, tokens: Sequence[int], budget: int) -> bool:
        return True

    def ends_after(self, tokens: Sequence[int]) -> bool:
        matcher = self._after(tokens)
        return matcher.is_stopped() and matcher.is_accepting()

    def allows_any_after(self, tokens: Sequence[int], candidates: NDArray[np.int32]) -> bool:
        if len(candidates) > _FEW_CANDIDATES:
            return holds_any(self._mask(self._after(tokens)), candidates)
        return any(self._matcher.validate_tokens([*tokens, token]) > len(tokens) for token in candidates.tolist())

    def _after(self, tokens: Sequence[int]) -> LLMatcher:
        matcher = self._matcher.deep_copy()
        matcher.consume_tokens(list(tokens))
        return matcher

    def _mask(self, matcher: LLMatcher) -> NDArray[np.uint32]:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32, self._vocabulary.mask_words)
        _raise_if_failed(matcher)
        return mask


def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    """llguidance insists on an end token, so it gets one past the last word of our masks."""
    if vocabulary not in _tokenizers:
        end = 32 * vocabulary.mask_words
        tokens = [*vocabulary.token_bytes, *[b""] * (end - vocabulary.size), b"\xff<end>"]
        source = _TokenSource(tokens=tokens, eos_token_id=end, bos_token_id=None)
        _tokenizers[vocabulary] = LLTokenizer(TokenizerWrapper(source), slices=LLTokenizer.json_slices())
    return _tokenizers[vocabulary]


class _TokenSource(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        """llguidance spells nothing for us: `spell_forced` does."""
        return []


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise ConstraintError(f"the constraint cannot go on: {_first_line(matcher.get_error())}")


def _first_line(message: str) -> str:
    return message.partition("\n")[0][:300]
