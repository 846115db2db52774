"""Splits a long text into chunks of a number of tokens: at paragraphs, then lines, then sentences, then words."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from semantic_text_splitter import TextSplitter
from tokenizers import Tokenizer

_SPARE_TOKENS = 2  # Room for the line breaks after a chunk, which would otherwise make a blank chunk.
_WINDOW_CHARACTERS_PER_TOKEN = 32
_SENTENCE_START = re.compile(r"\n|[.!?]\s+|[\u3002\uff01\uff1f]")
_WORD_START = re.compile(r"\s+")

# The library cuts at any line break before it cuts at a sentence. So it sees two rare spaces in the place of the
# line breaks that only wrap prose, as in the text of a PDF.
_WRAP = re.compile(r'(?<=[^\n]{39}[\w,;])\r?\n(?=[^\W\d]|["(\u201c])')
_HIDDEN, _SHOWN = str.maketrans("\r\n", "\u2000\u2001"), str.maketrans("\u2000\u2001", "\r\n")


class Stretch(NamedTuple):
    start: int
    end: int
    tokens: int


class Splitter:
    """A thread-safe splitter of texts into chunks by token count. It tokenizes only a few chunks at a time."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # In a cell they are plain text.

    def split(self, text: str, tokens: int, overlap: int = 0) -> Iterator[Stretch]:
        """Yield chunks that cover the text. Each has at most `tokens` tokens, and at most `overlap` from the one
        before.
        """
        spans = self._spans(text, tokens, overlap)
        start, end = next(spans)
        for _, next_end in spans:
            if not (text[end:next_end].isspace() and self._count(text[start:next_end]) <= tokens):
                yield Stretch(start, end, self._count(text[start:end]))
                start = self._overlap_start(text, start, end, next_end, tokens, overlap) if overlap else end
            end = next_end
        yield Stretch(start, end, self._count(text[start:end]))

    def _overlap_start(self, text: str, start: int, cut: int, end: int, tokens: int, overlap: int) -> int:
        """Return the start of the chunk after `cut`, with its overlap. The library cannot overlap within a long
        line.
        """
        offsets = self._tokenizer.encode(text[start:cut], add_special_tokens=False).offsets[-overlap:]
        first = start + max(offsets[0][0], 1) if offsets else cut
        places = [match.end() for match in _SENTENCE_START.finditer(text, first - 1, (first + cut) // 2)]
        places += [match.end() for match in _WORD_START.finditer(text, first - 1, cut - 1)] or range(first, cut)
        fitting = (at for at in places if self._count(text[at:cut]) <= overlap and self._count(text[at:end]) <= tokens)
        return next(fitting, cut)

    def _spans(self, text: str, tokens: int, overlap: int) -> Iterator[tuple[int, int]]:
        """Yield chunk offsets, one window of text at a time, since the library is eager and can take quadratic time."""
        capacity = max(tokens - overlap - _SPARE_TOKENS, 1)
        hides_wraps = re.search(r"[.!?]\s", text) and not re.search("[\u2000\u2001]", text)
        count = (lambda chunk: self._count(chunk.translate(_SHOWN))) if hides_wraps else self._count
        splitter = TextSplitter.from_callback(count, capacity, trim=False)
        start, size = 0, _WINDOW_CHARACTERS_PER_TOKEN * tokens
        while True:
            window, is_last = text[start : start + size], start + size >= len(text)
            if hides_wraps:
                window = _WRAP.sub(lambda wrap: wrap[0].translate(_HIDDEN), window)
            chunks = [(0, window)] if not start and count(window) <= tokens else splitter.chunk_indices(window)
            spans = [(start + offset, start + offset + len(chunk)) for offset, chunk in chunks]
            if is_last:
                yield from spans
                return
            if spans[-1][0] - start < size // 2:
                size *= 2
            else:
                yield from spans[:-1]
                start = spans[-1][0]  # The window's end cut this chunk short.

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0])  # It releases the GIL.
