"""Splits a long text into chunks of a number of tokens: at paragraphs, then lines, then sentences, then words."""

from collections.abc import Iterator
from typing import NamedTuple

from semantic_text_splitter import TextSplitter
from tokenizers import Tokenizer

_SPARE_TOKENS = 2  # Room for the line breaks after a chunk, which would otherwise make a blank chunk.
_WINDOW_CHARACTERS_PER_TOKEN = 32


class Stretch(NamedTuple):
    start: int
    end: int
    tokens: int


class Splitter:
    """Tokenizes only a few chunks at a time, whatever the text's length. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._tokenizer.encode_special_tokens = True  # In a cell they are plain text.

    def split(self, text: str, tokens: int, overlap: int = 0) -> Iterator[Stretch]:
        """Yield stretches that cover the text. Each has at most `tokens`, and repeats at most `overlap` of the last."""
        spans = self._spans(text, tokens, overlap)
        start, end = next(spans)
        for next_start, next_end in spans:
            if next_end <= end:
                continue
            if not (text[end:next_end].isspace() and self._count(text[start:next_end]) <= tokens):
                yield Stretch(start, end, self._count(text[start:end]))
                start = next_start
            end = next_end
        yield Stretch(start, end, self._count(text[start:end]))

    def _spans(self, text: str, tokens: int, overlap: int) -> Iterator[tuple[int, int]]:
        """Split one window at a time, since the library is not lazy, and is quadratic in a text without breaks."""
        capacity = max(tokens - _SPARE_TOKENS, 1)
        splitter = TextSplitter.from_callback(self._count, capacity, min(overlap, capacity - 1), trim=False)
        start, size = 0, _WINDOW_CHARACTERS_PER_TOKEN * tokens
        while True:
            window, is_last = text[start : start + size], start + size >= len(text)
            chunks = [(0, window)] if self._count(window) <= tokens else splitter.chunk_indices(window)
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
