"""Splits a long text into chunks of a number of tokens, at paragraphs, then sentences, then words."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tokenizers import Tokenizer

_CLOSERS = r"""["')\]\u00bb\u2019\u201d\u300d\u300f\uff09]*+"""
_STOP = rf"[.!?\u2026\u061f\u06d4\u0964\u0965\u1362]{_CLOSERS}"
_FULL_WIDTH_STOP = rf"[\u3002\uff01\uff1f]{_CLOSERS}(?![\u3002\uff01\uff1f])"
_NO_ABBREVIATION = r"(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.)(?<!\bProf\.)"
_SPACE = r"[^\S\u00a0\u202f]"  # Not those that forbid a break.

# A cut goes where a match ends. Each pattern reads a run of characters only once.
_PARAGRAPH = re.compile(r"\n(?:[^\S\n]*+\n)++|[\f\u2029]")
_SENTENCE_THAT_ENDS_A_LINE = re.compile(rf"(?:{_STOP}|{_FULL_WIDTH_STOP})[^\S\n]*+\n")
_SENTENCE = re.compile(rf"{_STOP}{_NO_ABBREVIATION}{_SPACE}++(?![a-z])|{_FULL_WIDTH_STOP}\s*+")
_LIKELY_SENTENCE = re.compile(rf"{_STOP}{_NO_ABBREVIATION}{_SPACE}++")
_LINE = re.compile(r"\n")
_WORD = re.compile(rf"{_SPACE}++|[\u200b\u3001\uff0c\uff1a\uff1b]")
_PUNCTUATION = re.compile(r"[!-/:-@\[-^`{-~]")
_CUTS = (_PARAGRAPH, _SENTENCE_THAT_ENDS_A_LINE, _SENTENCE, _LIKELY_SENTENCE, _LINE, _WORD, _PUNCTUATION)
_CONTENT = re.compile(r"\S")

_CHARACTERS_PER_TOKEN = 5  # A first guess, which only costs time if it is wrong.
_LONGEST_CLUSTER = 16
_JOINER = "\u200d"


class Stretch(NamedTuple):
    start: int
    end: int
    tokens: int


class Splitter:
    """It tokenizes little more than a chunk at a time, whatever the text's length. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # In a cell they are plain text.

    def split(self, text: str, tokens: int, overlap: int = 0) -> Iterator[Stretch]:
        """Stretches that cover the text. Each has at most `tokens`, and shares at most `overlap` with the last."""
        start = covered = 0
        last_content = len(text.rstrip()) - 1
        while True:
            chunk = self._chunk(text, start, covered, tokens, last_content)
            if chunk is None and start < covered:  # The overlap leaves no room for more.
                start = covered
                continue
            covered = start + 1 if chunk is None else chunk.end  # One character may have more tokens than a chunk.
            yield Stretch(start, covered, tokens if chunk is None else len(chunk.token_starts))
            if covered == len(text):
                return
            start = self._overlap_start(text, start, chunk, overlap) if chunk and overlap else covered

    def _chunk(self, text: str, start: int, covered: int, tokens: int, last_content: int) -> "_Chunk | None":
        """The best one that goes past `covered`."""
        limit = self._reach(text, start, tokens)
        if limit == len(text):
            return _Chunk(limit, self._token_starts(text, start, limit))
        if limit > last_content > covered:  # Or the last chunk would be blank, and have nothing to quote.
            limit = last_content
        while limit > covered:
            end = self._cut(text, range(covered, limit), tokens)
            starts = self._token_starts(text, start, end)
            if len(starts) <= tokens:
                return _Chunk(end, starts)
            limit = min(starts[tokens], end - 1)  # A text's end may be spelt otherwise than the same in its middle.
        return None

    def _cut(self, text: str, new: range, tokens: int) -> int:
        """The last place of the best kind. An early one is worth a short chunk only if it keeps what follows whole."""
        content = _CONTENT.search(text, new.start, new.stop)
        first, early = content.end() if content else new.stop, None
        for pattern in _CUTS:
            if cuts := _cuts(pattern, text, first, new.stop):
                if cuts[-1] >= new.start + len(new) // 2:
                    return cuts[-1]
                if early is None or early[0] != cuts[-1]:
                    early = cuts[-1], self._reach(text, cuts[-1], tokens)
                if early[1] == len(text) or _cuts(pattern, text, early[0] + 1, early[1]):
                    return cuts[-1]
        if early is not None:  # What follows is one overlong word, which gets chunks of its own.
            return early[0]
        places = range(new.stop, max(new.start, new.stop - _LONGEST_CLUSTER), -1)
        return next((place for place in places if _is_between_clusters(text, place)), new.stop)

    def _overlap_start(self, text: str, start: int, chunk: "_Chunk", overlap: int) -> int:
        """That of a sentence if it keeps half of the overlap, and else that of a word."""
        earliest = max(start + 1, chunk.token_starts[-overlap] if len(chunk.token_starts) > overlap else start)
        while earliest < chunk.end:
            middle = (earliest + chunk.end) // 2
            cuts = [cut for pattern in _CUTS[:4] for cut in _cuts(pattern, text, earliest, middle, start)]
            cuts = cuts or _cuts(_WORD, text, earliest, chunk.end - 1, start)
            if not cuts and not text[earliest : chunk.end].isascii():  # A script without spaces.
                cuts = [place for place in range(earliest, middle + 1) if _is_between_clusters(text, place)]
            if not cuts:
                break
            starts = self._token_starts(text, min(cuts), chunk.end)
            if len(starts) <= overlap:
                return min(cuts)
            earliest = max(min(cuts) + 1, starts[-overlap - 1])
        return chunk.end

    def _reach(self, text: str, start: int, tokens: int) -> int:
        """Where so many tokens from `start` end."""
        size = _CHARACTERS_PER_TOKEN * (tokens + 2)
        while True:
            starts = self._token_starts(text, start, start + size)
            is_rest = start + size >= len(text)
            if len(starts) > (tokens if is_rest else tokens + 1):  # The last one may be part of a longer token.
                return min(starts[tokens], len(text) - 1)
            if is_rest:
                return len(text)
            size *= 2

    def _token_starts(self, text: str, start: int, end: int) -> list[int]:
        [encoding] = self._tokenizer.encode_batch([text[start:end]], add_special_tokens=False)  # It releases the GIL.
        return [start + offset for offset, _ in encoding.offsets]


class _Chunk(NamedTuple):
    end: int
    token_starts: Sequence[int]


def _cuts(pattern: re.Pattern[str], text: str, first: int, last: int, search_from: int | None = None) -> list[int]:
    """Those from `first` to `last`. The pattern sees one character more, or a run would seem to end at `last`."""
    matches = pattern.finditer(text, first - 1 if search_from is None else search_from, last + 1)
    return [end for match in matches if first <= (end := match.end()) <= last]


def _is_between_clusters(text: str, place: int) -> bool:
    """Not before an accent, a vowel sign or a skin tone, nor inside a joined emoji."""
    after = text[place]
    is_attached = unicodedata.category(after).startswith("M") or "\U0001f3fb" <= after <= "\U0001f3ff"
    return not is_attached and _JOINER not in (text[place - 1], after)
