"""The matcher tier: llguidance computes each mask when it is needed."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from ...params.structured import ConstraintError
from .closing import Closer, ClosingCursor
from .fast_forward import fast_forward_tokens, holds_any
from .limits import MAX_GRAMMAR_LINES
from .vocabulary import Vocabulary

_LIMITS = LLParserLimits(
    max_items_in_row=100_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=20_000_000,
    step_max_items=20_000_000,
    max_grammar_size=2_000_000,
    verbose_errors=False,
)
# Up to this many candidate tokens, testing each is faster than computing a mask.
_FEW_CANDIDATES = 24
_SAFE_LINES = 256
_MASK_THREADS = 8
_STACK_BYTES_PER_LINE = 16_384

_T = TypeVar("_T")
_stack_size_lock = threading.Lock()
_tokenizers: WeakKeyDictionary[Vocabulary, LLTokenizer] = WeakKeyDictionary()


def check_lark(lark: str) -> None:
    """Refuse a grammar that llguidance cannot run."""
    failed, messages = _with_stack_for(lark, lambda: LLMatcher.validate_grammar_with_warnings(lark, limits=_LIMITS))
    if failed:
        raise ConstraintError(f"the grammar cannot be compiled: {_first_line(messages[0])}")


class Matcher:
    """A Lark grammar compiled by llguidance, which creates a cursor for each answer."""

    def __init__(self, lark: str, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        tokenizer = _tokenizer(vocabulary)
        self._unused = _with_stack_for(lark, lambda: LLMatcher(tokenizer, lark, log_level=0, limits=_LIMITS))
        _raise_if_failed(self._unused)

    def start(self, closer: Closer | None) -> "MatcherCursor":
        return MatcherCursor(self._unused.deep_copy(), self._vocabulary, closer)


class MatcherCursor(ClosingCursor):
    def __init__(self, matcher: LLMatcher, vocabulary: Vocabulary, closer: Closer | None) -> None:
        super().__init__(closer)
        self._matcher = matcher
        self._vocabulary = vocabulary
        self._mask: NDArray[np.uint32] | None = None

    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        mask[:] = self._current_mask()

    def advance(self, tokens: Sequence[int]) -> None:
        if not tokens:
            return
        if not all(self._vocabulary.token_bytes[token] for token in tokens):
            raise ConstraintError(f"the constraint does not allow the tokens {list(tokens)} here")
        self._matcher.consume_tokens(list(tokens))
        _raise_if_failed(self._matcher)
        self._mask = None
        self._follow(tokens)

    def read(self, text: bytes) -> None:
        if (tokens := self._vocabulary.spell_shortest(text)) is None:
            raise ConstraintError(f"the answer cannot be continued: the tokenizer cannot encode {text!r:.80}")
        self.advance(tokens)

    def copy(self) -> "MatcherCursor":
        """Return an independent cursor at the same position. The copy finds no closing tokens."""
        return MatcherCursor(self._matcher.deep_copy(), self._vocabulary, None)

    def can_end(self) -> bool:
        return self._matcher.is_accepting()

    def must_end(self) -> bool:
        return self.can_end() and (self._matcher.is_stopped() or not self._current_mask().any())

    def forced_tokens(self) -> list[int]:
        return fast_forward_tokens(self._matcher.compute_ff_bytes(), self._vocabulary, self._allows_any_after)

    def _allows_any_after(self, tokens: Sequence[int], candidates: NDArray[np.int32]) -> bool:
        if len(candidates) <= _FEW_CANDIDATES:
            return any(self._matcher.validate_tokens([*tokens, token]) > len(tokens) for token in candidates.tolist())
        if not tokens:
            return holds_any(self._current_mask(), candidates)
        ahead = self._matcher.deep_copy()
        ahead.consume_tokens(list(tokens))
        return holds_any(self._compute_mask(ahead), candidates)

    def _current_mask(self) -> NDArray[np.uint32]:
        if self._mask is None:
            self._mask = self._compute_mask(self._matcher)
        return self._mask

    def _compute_mask(self, matcher: LLMatcher) -> NDArray[np.uint32]:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint32, self._vocabulary.mask_words)
        _raise_if_failed(matcher)
        return mask


def compute_masks(cursors: Sequence[MatcherCursor]) -> None:
    """Precompute the cursors' masks on several threads, outside the GIL, so that `fill_mask` only copies.

    All cursors must share one vocabulary.
    """
    wanted = [cursor for cursor in cursors if cursor._mask is None]
    if len(wanted) < 2:
        return
    # The extra word is for llguidance's end token.
    masks = np.empty((len(wanted), wanted[0]._vocabulary.mask_words + 1), np.int32)
    fill_next_token_bitmask_par(_executor(), [(cursor._matcher, row) for row, cursor in enumerate(wanted)], masks)
    for cursor, mask in zip(wanted, masks.view(np.uint32)[:, :-1], strict=True):
        if not cursor._matcher.is_error():  # `fill_mask` raises the error later, for that answer only.
            cursor._mask = mask


@cache
def _executor() -> LLExecutor:
    os.environ.setdefault("RUST_MIN_STACK", str(2**23))  # Match the stack size of other threads that compute masks.
    return LLExecutor(min(_MASK_THREADS, os.cpu_count() or 1))


def _with_stack_for(lark: str, compile_lark: Callable[[], _T]) -> _T:
    """Run `compile_lark` with a stack large enough for the grammar. llguidance recurses from rule to rule, so a long
    chain of rules would overflow the stack and kill the process.
    """
    lines = lark.count("\n")
    if lines > MAX_GRAMMAR_LINES:
        raise ConstraintError(f"the constraint is too complex: its grammar is over {MAX_GRAMMAR_LINES:,} lines")
    if lines <= _SAFE_LINES:
        return compile_lark()
    with ThreadPoolExecutor(1) as thread:
        with _stack_size_lock:
            usual = threading.stack_size(lines * _STACK_BYTES_PER_LINE)
            try:
                result = thread.submit(compile_lark)
            finally:
                threading.stack_size(usual)
        return result.result()


def _tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    """Return the vocabulary as a cached llguidance tokenizer. llguidance requires an end token, so a dummy one is
    placed just past the last word of our masks.
    """
    if vocabulary not in _tokenizers:
        end = 32 * vocabulary.mask_words
        tokens = [*vocabulary.token_bytes, *[b""] * (end - vocabulary.size), b"\xff<end>"]
        source = _TokenSource(tokens=tokens, eos_token_id=end, bos_token_id=None)
        _tokenizers[vocabulary] = LLTokenizer(TokenizerWrapper(source), slices=LLTokenizer.json_slices())
    return _tokenizers[vocabulary]


class _TokenSource(SimpleNamespace):
    def __call__(self, text: bytes) -> list[int]:
        """Return no tokens, because `fast_forward_tokens` tokenizes forced text instead of llguidance."""
        return []


def _raise_if_failed(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise ConstraintError(
            f"the answer cannot be continued under the constraint: {_first_line(matcher.get_error())}"
        )


def _first_line(message: str) -> str:
    return message.partition("\n")[0][:300]
