"""Searches a vocabulary as a trie, to find the tokens that open, continue or close a quote."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..vocabulary import Vocabulary
from .index import QuotePrefix

BYTES = [bytes([byte]) for byte in range(256)]
_MAY_OPEN_VALUE = re.compile(rb'(?:^|[\[:,])\s*"\Z')
_tries: WeakKeyDictionary[Vocabulary, "TokenTrie"] = WeakKeyDictionary()


class Inside(NamedTuple):
    tokens: list[int]
    """The tokens that continue the quote without closing it."""
    closings: list[bytes]
    """The prefixes of the tokens that close the quote, up to and including the quotation mark."""


class TokenTrie:
    """A vocabulary viewed as a trie.

    A node is a byte prefix, found by bisecting the sorted tokens, so none is stored.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._texts = [*vocabulary.sorted_texts, b"\xff\xff"]  # A sentinel, so that no search runs past the end.
        self._ids: list[int] = vocabulary.sorted_ids.tolist()
        self._longest = max(map(len, self._texts))
        marks = [(text, mark.start()) for text in self._texts if b'"' in text for mark in re.finditer(b'"', text)]
        self._before_mark = {text[:index] for text, index in marks}
        passed = {text[: index + 1] for text, index in marks if index + 1 < len(text)}
        self.openers = sorted(filter(_MAY_OPEN_VALUE.search, passed))
        """The token prefixes that open a JSON string value, for tokens that continue past the quotation mark."""

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "TokenTrie":
        if vocabulary not in _tries:
            _tries[vocabulary] = cls(vocabulary)
        return _tries[vocabulary]

    def exactly(self, text: bytes) -> list[int]:
        return self._ids[bisect_left(self._texts, text) : bisect_left(self._texts, text + b"\0")]

    def starting_with(self, text: bytes) -> list[int]:
        return self._ids[bisect_left(self._texts, text) : bisect_left(self._texts, text + b"\xff")]

    def next_bytes(self, text: bytes) -> Iterator[int]:
        """Yield each byte that follows the prefix `text` in some token."""
        texts = self._texts
        index = bisect_left(texts, text + b"\0")
        while texts[index].startswith(text) and (byte := texts[index][len(text)]) < 0xFF:
            yield byte
            index = bisect_left(texts, text + BYTES[byte + 1], index)

    def inside(self, run: QuotePrefix, prefix: bytes) -> Inside:
        """Find the tokens that start with `prefix` and then continue or close the quote written so far, `run`."""
        texts, ids, before_mark = self._texts, self._ids, self._before_mark
        tokens, closings = [], []
        pending = [(run, prefix, 0)]
        while pending:
            run, text, first = pending.pop()
            if text in before_mark and run.is_quote():
                closings.append(text + b'"')
            if (way := run.only_way(self._longest)) is None:
                for byte, child in run.children().items():
                    longer = text + BYTES[byte]
                    index = bisect_left(texts, longer, first)
                    while texts[index] == longer:
                        tokens.append(ids[index])
                        index += 1
                    if texts[index].startswith(longer):
                        pending.append((child, longer, index))
                continue
            for length in range(1, len(way) + 1):  # Most of a source's trie is unbranched, and needs no nodes.
                longer = text + way[:length]
                first = bisect_left(texts, longer, first)
                while texts[first] == longer:
                    tokens.append(ids[first])
                    first += 1
                if not texts[first].startswith(longer):
                    break
                if longer in before_mark and run.after(way[:length]).is_quote():
                    closings.append(longer + b'"')
        return Inside(tokens, closings)
