"""The skeleton: a schema's grammar with a placeholder for each quote, and cached queries that need no source.

A position in the skeleton is the expression for the text that remains to be matched, named `rest` in the code.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, islice
from typing import NamedTuple

from ..closing import Closer
from ..fast_forward import fast_forward_tokens
from ..language.derivatives import Derivatives
from ..language.expressions import NOTHING, Expression
from ..matcher import Matcher
from ..schema.writing.slots import PLACEHOLDER_START, Slot, placeholder
from ..table import TableMatcher
from ..vocabulary import Vocabulary
from .tokens import BYTES, TokenTrie

MAX_STEPS_REMEMBERED = 100_000
_MAX_RESTS_REMEMBERED = 8_192
_MARK = ord('"')


class Entry(NamedTuple):
    """A quote that can start right after a quotation mark: its slot number, and what follows it."""

    slot: int
    rest: Expression
    """The expression for the text after the quote's closing quotation mark."""


class Opening(NamedTuple):
    prefix: bytes
    """The first bytes of a token that opens a quote, up to and including the quotation mark."""
    entry: Entry


class BoundedDerivatives:
    """Holds a `Derivatives` cache, and replaces it when it grows too large, to bound its memory."""

    def __init__(self) -> None:
        self._derivatives = Derivatives()

    @property
    def derivatives(self) -> Derivatives:
        if len(self._derivatives) > MAX_STEPS_REMEMBERED:
            self._derivatives = Derivatives()
        return self._derivatives


class Skeleton:
    def __init__(
        self,
        texts: Expression,
        slots: list[Slot],
        tier: Matcher | TableMatcher,
        vocabulary: Vocabulary,
        steps: BoundedDerivatives,
        closer: Closer | None,
    ) -> None:
        self.texts, self.slots, self.tier, self.vocabulary, self.closer = texts, slots, tier, vocabulary, closer
        self.trie = TokenTrie.of(vocabulary)
        self._steps = steps
        remember = lru_cache(maxsize=_MAX_RESTS_REMEMBERED)
        self.after = remember(self._after)
        self.entries = remember(self._entries)
        self.next_bytes = remember(self._next_bytes)
        self.forced_text = remember(self._forced_text)
        self.forced_tokens = remember(self._forced_tokens)
        self.openings = remember(self._openings)
        self.tokens_after = remember(self._tokens_after)

    def _after(self, rest: Expression, piece: bytes) -> Expression:
        """Return what remains of `rest` after `piece`, which has a quotation mark only as its last byte.

        An answer may not write a placeholder itself, so that gives NOTHING.
        """
        if piece.startswith(PLACEHOLDER_START) and self.entries(rest):
            return NOTHING
        return self._steps.derivatives.after(rest, piece)

    def _entries(self, rest: Expression) -> tuple[Entry, ...]:
        derivatives = self._steps.derivatives
        if derivatives.after(rest, PLACEHOLDER_START) is NOTHING:
            return ()
        entries = (Entry(slot, derivatives.after(rest, placeholder(slot))) for slot in range(len(self.slots)))
        return tuple(entry for entry in entries if entry.rest is not NOTHING)

    def _next_bytes(self, rest: Expression) -> tuple[int, ...]:
        """Return up to two of the bytes that can come next outside a quote, enough to tell whether one is forced."""
        options = chain.from_iterable(run for run, _ in self._steps.derivatives.moves(rest))
        hidden = PLACEHOLDER_START if self.entries(rest) else b""
        return tuple(islice((byte for byte in options if byte not in hidden), 2))

    def _forced_text(self, rest: Expression) -> bytes:
        """Return the text that must come next, up to where a quote may start."""
        text = bytearray()
        while not rest.nullable and not self.entries(rest) and len(options := self.next_bytes(rest)) == 1:
            text.append(options[0])
            rest = self._after(rest, BYTES[options[0]])
        return bytes(text)

    def _forced_tokens(self, rest: Expression) -> list[int] | None:
        """Return the forced tokens, or None if they depend on the source: they or a longer token enter a quote."""
        text, undecided = self.forced_text(rest), list[Opening]()
        end = self._steps.derivatives.after(rest, text)

        def has_longer_token(kept: Sequence[int], _: object) -> bool:
            tokens, openings = self.tokens_after(end, text[len(self.vocabulary.join(kept)) :])
            undecided.extend(() if tokens else openings)
            return bool(tokens)

        tokens = fast_forward_tokens(text, self.vocabulary, has_longer_token)
        return None if undecided or self.entries(end) else tokens

    def _openings(self, rest: Expression) -> tuple[list[Opening], list[int]]:
        """Return the token prefixes that open a quote at `rest`, and the tokens that would write a placeholder."""
        openings = []
        for prefix in self.trie.openers:
            opened = rest
            for piece in prefix.split(b'"')[:-1]:
                opened = self._after(opened, piece + b'"')
            openings += [Opening(prefix, entry) for entry in self.entries(opened)]
        prefixes = {prefix for prefix, _ in openings} | ({b""} if self.entries(rest) else set())
        return openings, [token for prefix in prefixes for token in self.trie.starting_with(prefix + PLACEHOLDER_START)]

    def _tokens_after(self, rest: Expression, prefix: bytes) -> tuple[list[int], list[Opening]]:
        """Return the tokens that extend `prefix` and match `rest` outside quotes, and prefixes that open a quote."""
        tokens, openings = list[int](), list[Opening]()
        pending = [(rest, prefix)]
        while pending:
            rest, text = pending.pop()
            for byte in self.trie.next_bytes(text):
                if (following := self._after(rest, BYTES[byte])) is not NOTHING:
                    longer = text + BYTES[byte]
                    tokens += self.trie.exactly(longer)
                    pending.append((following, longer))
                    if byte == _MARK and longer in self.trie.openers:
                        openings += [Opening(longer, entry) for entry in self.entries(following)]
        return tokens, openings
