"""The cursor that follows an answer through a schema with quotes.

Inside a quote, the mask comes from a trie of the source. Outside, it is the tier's mask for the skeleton, plus the
tokens that continue into a quote. A union may leave open whether a string is a quote, so the cursor tracks several
parses at once.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....params.structured import ConstraintError
from ..cursor import Cursor
from ..fast_forward import fast_forward_tokens
from ..language.expressions import NOTHING, Expression
from ..matcher import MatcherCursor
from ..schema.writing.slots import PLACEHOLDER, placeholder
from ..table import TableCursor
from .index import QuotePrefix
from .skeleton import Opening, Skeleton
from .tokens import Inside

_MARK = ord('"')
# Only nested unions can have more parses. Dropping one forbids some valid answers, but never allows an invalid one.
_MAX_PARSES = 256
_MAX_FORCED_BYTES = 4_096


class _Parse(NamedTuple):
    rest: Expression
    """The part of the skeleton that remains to be matched. Inside a quote, this is what follows the quote."""
    run: QuotePrefix | None
    """The trie node for the quote written so far, or None outside a quote."""
    tier: MatcherCursor | TableCursor
    unread: bytes
    """Skeleton text that `tier` has not consumed yet. It catches up only when its mask is needed."""


class FilledSkeleton:
    """A skeleton with a trie of one source's quotes for each slot. All samples of a request share it."""

    def __init__(self, skeleton: Skeleton, roots: list[QuotePrefix]) -> None:
        self.skeleton, self.roots = skeleton, roots
        self._at_roots: dict[tuple[QuotePrefix, bytes], Inside] = {}

    def start(self) -> "QuoteCursor":
        return QuoteCursor(self)

    def inside(self, run: QuotePrefix, prefix: bytes) -> Inside:
        """Return the tokens that continue a quote. At a quote's start this walks the whole source, so it is cached."""
        if run.depth:
            return self.skeleton.trie.inside(run, prefix)
        if (run, prefix) not in self._at_roots:
            self._at_roots[run, prefix] = self.skeleton.trie.inside(run, prefix)
        return self._at_roots[run, prefix]


class QuoteCursor(Cursor):
    def __init__(self, filled: FilledSkeleton) -> None:
        self._filled, self._skeleton = filled, filled.skeleton
        self._parses = [_Parse(self._skeleton.texts, None, self._skeleton.tier.start(None), b"")]

    def fill_mask(self, mask: NDArray[np.uint32]) -> None:
        mask.fill(0)
        tokens: list[int] = []
        for index, (rest, run, _, _) in enumerate(self._parses):
            if run is not None:
                tokens += self._tokens_in_quote(run, rest, b"")
                continue
            openings, placeholders = self._skeleton.openings(rest)
            own = self._tier_mask(index, np.empty_like(mask))
            for token in placeholders:
                own[token >> 5] &= ~np.uint32(1 << (token & 31))
            mask |= own
            tokens += self._tokens_into_quotes(openings)
        if tokens:
            ids = np.array(tokens, np.uint32)
            np.bitwise_or.at(mask, ids >> 5, np.uint32(1) << (ids & 31))

    def advance(self, tokens: Sequence[int]) -> None:
        if not (parses := self._after_tokens(tokens)):
            raise ConstraintError(f"the constraint does not allow the tokens {list(tokens)} here")
        self._parses = parses

    def can_end(self) -> bool:
        return any(run is None and rest.nullable for rest, run, _, _ in self._parses)

    def must_end(self) -> bool:
        return self.can_end() and not self._next_bytes(self._parses)

    def forced_tokens(self) -> list[int]:
        text, parses = b"", self._parses
        is_outside = len(parses) == 1 and parses[0].run is None
        if is_outside and (tokens := self._skeleton.forced_tokens(parses[0].rest)) is not None:
            return tokens.copy()
        while len(text) < _MAX_FORCED_BYTES and (more := self._forced_text(parses)):
            text += more
            parses = self._after(parses, more)
        if not text:
            return []
        return fast_forward_tokens(text, self._skeleton.vocabulary, partial(self._has_longer_token, text, parses))

    def closing_tokens(self) -> list[int] | None:
        closer = self._skeleton.closer
        return closer.spell(self._ending(self._parses)) if closer else None

    def can_close_after(self, tokens: Sequence[int], budget: int) -> bool:
        closer = self._skeleton.closer
        return not closer or closer.spells_within(self._ending(self._after_tokens(tokens)), budget)

    def _after_tokens(self, tokens: Sequence[int]) -> list[_Parse]:
        texts = [self._skeleton.vocabulary.token_bytes[token] for token in tokens]
        return self._after(self._parses, b"".join(texts)) if all(texts) else []

    def _after(self, parses: list[_Parse], data: bytes) -> list[_Parse]:
        while data:
            head, mark, data = data.partition(b'"')
            parses = [after for parse in parses for after in self._read(parse, head + mark)]
            if len(parses) > 1:
                parses = list({parse[:2]: parse for parse in parses}.values())[:_MAX_PARSES]
        return parses

    def _read(self, parse: _Parse, piece: bytes) -> Iterator[_Parse]:
        """Yield each parse that results from consuming `piece`, which has a quotation mark only as its last byte."""
        rest, run, tier, unread = parse
        if run is not None:
            for byte in piece:
                if byte == _MARK and run.is_quote():  # An escaped mark follows a backslash, where no quote ends.
                    run = None
                    break
                if (run := run.children().get(byte)) is None:
                    return
            yield _Parse(rest, run, tier, unread)
        elif (rest := self._skeleton.after(rest, piece)) is not NOTHING:
            entries = self._skeleton.entries(rest) if piece[-1] == _MARK else ()
            for slot, following in entries:
                yield _Parse(following, self._filled.roots[slot], tier, unread + piece + placeholder(slot))
            if not entries or self._skeleton.next_bytes(rest):
                yield _Parse(rest, None, tier, unread + piece)

    def _tier_mask(self, index: int, mask: NDArray[np.uint32]) -> NDArray[np.uint32]:
        rest, run, tier, unread = self._parses[index]
        is_alone = len(self._parses) == 1
        try:
            if unread:
                tier = tier if is_alone else tier.copy()
                tier.read(unread)
                self._parses[index] = _Parse(rest, run, tier, b"")
            tier.fill_mask(mask)
        except ConstraintError:  # The tier detects an unsatisfiable filter earlier than the derivatives do.
            if is_alone:
                raise
            mask.fill(0)
        return mask

    def _tokens_in_quote(self, run: QuotePrefix, rest: Expression, prefix: bytes) -> list[int]:
        """Return the tokens that extend `prefix` by continuing the quote, or by closing it and matching `rest`."""
        inside = self._filled.inside(run, prefix)
        tokens = inside.tokens.copy()
        for closing in inside.closings:
            tokens += self._skeleton.trie.exactly(closing)
            tokens += self._tokens_outside(rest, closing)
        return tokens

    def _tokens_outside(self, rest: Expression, prefix: bytes) -> list[int]:
        tokens, openings = self._skeleton.tokens_after(rest, prefix)
        return tokens + self._tokens_into_quotes(openings)

    def _tokens_into_quotes(self, openings: Iterable[Opening]) -> list[int]:
        roots = self._filled.roots
        return [
            token for prefix, (slot, rest) in openings for token in self._tokens_in_quote(roots[slot], rest, prefix)
        ]

    def _next_bytes(self, parses: list[_Parse]) -> set[int]:
        """Return the bytes that can come next. If there are more than two, some may be left out."""
        options: set[int] = set()
        for rest, run, _, _ in parses:
            options.update(self._skeleton.next_bytes(rest) if run is None else run.children())
            if run is not None and run.is_quote():
                options.add(_MARK)
        return options

    def _forced_text(self, parses: list[_Parse]) -> bytes:
        """Return a prefix of the text that must come next, which is empty if there is a choice."""
        if len(parses) == 1 and parses[0].run is None:
            return self._skeleton.forced_text(parses[0].rest)
        options = self._next_bytes(parses)
        return bytes(options) if len(options) == 1 else b""

    def _has_longer_token(self, text: bytes, parses: list[_Parse], kept: Sequence[int], _: object) -> bool:
        """Tell whether a token that starts after the `kept` tokens of the forced `text` can continue past its end."""
        prefix = text[len(self._skeleton.vocabulary.join(kept)) :]
        return any(
            self._tokens_outside(rest, prefix) if run is None else self._tokens_in_quote(run, rest, prefix)
            for rest, run, _, _ in parses
        )

    def _ending(self, parses: list[_Parse]) -> bytes | None:
        closer, roots, endings = self._skeleton.closer, self._filled.roots, []
        assert closer is not None
        for rest, run, _, _ in parses:
            if (ending := closer.ending(rest)) is not None:
                filled = PLACEHOLDER.sub(lambda found: roots[int(found[1])].ending() + b'"', ending)
                endings.append(filled if run is None else run.ending() + b'"' + filled)
        return closer.best(endings)
