"""Merges the JSON answers of a text's chunks, and keeps each quote's place in the text."""

from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from ...params.outputs import Span

# As decimals, numbers keep every digit that the model wrote.
_decoder = msgspec.json.Decoder(float_hook=Decimal)
_encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=lambda quote: quote.text)
_sorting_encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=lambda quote: quote.text, order="sorted")


class ChunkAnswer(NamedTuple):
    start: int
    end: int
    text: str
    spans: list[Span]
    """They point into the chunk."""


class _Quote:
    """A string that knows its place in the whole text, wherever merging puts it in the answer."""

    __slots__ = ("start", "text")

    def __init__(self, text: str, start: int) -> None:
        self.text, self.start = text, start


class _Part(NamedTuple):
    """What one chunk has at some place of the answer."""

    chunk: ChunkAnswer
    value: Any


def merge_json(answers: list[ChunkAnswer]) -> tuple[str, list[Span]]:
    """The merged answer, and the spans of its quotes in the whole text."""
    value = _merged([_Part(answer, _with_quotes(answer)) for answer in answers])
    spans = [Span(path, quote.start, quote.start + len(quote.text)) for path, quote in _quotes(value)]
    return msgspec.json.format(_encoder.encode(value), indent=0).decode(), spans


def _merged(parts: list[_Part]) -> Any:
    first = next((part.value for part in parts if part.value is not None), None)
    if isinstance(first, list):
        return list(_joined([part for part in parts if isinstance(part.value, list)]))
    if not isinstance(first, dict):
        return first
    by_key: dict[str, list[_Part]] = {}
    for chunk, value in parts:
        for key, member in value.items() if isinstance(value, dict) else ():
            by_key.setdefault(key, []).append(_Part(chunk, member))
    return {key: _merged(members) for key, members in by_key.items()}


def _joined(arrays: list[_Part]) -> Iterator[Any]:
    """An item is a repeat if an overlapping earlier chunk has an equal one, and it quotes nothing past the overlap."""
    earlier: list[tuple[int, Counter[bytes]]] = []
    for chunk, items in arrays:
        earlier = [(end, counts) for end, counts in earlier if end > chunk.start]
        unmatched: Counter[bytes] = Counter()
        for _, counts in earlier:
            unmatched |= counts
        overlap_end = earlier[-1][0] if earlier else chunk.start
        keys = [_sorting_encoder.encode(item) for item in items]
        for key, item in zip(keys, items, strict=True):
            if unmatched[key] and all(quote.start + len(quote.text) <= overlap_end for _, quote in _quotes(item)):
                unmatched[key] -= 1
            else:
                yield item
        earlier.append((chunk.end, Counter(keys)))


def _with_quotes(answer: ChunkAnswer) -> Any:
    starts = {span.path: answer.start + span.start for span in answer.spans}

    def marked(value: Any, path: str) -> Any:
        if isinstance(value, dict):
            return {key: marked(member, _below(path, key)) for key, member in value.items()}
        if isinstance(value, list):
            return [marked(item, f"{path}/{index}") for index, item in enumerate(value)]
        return _Quote(value, starts[path]) if path in starts else value

    value = _decoder.decode(answer.text)
    return marked(value, "") if starts else value


def _quotes(value: Any, path: str = "") -> Iterator[tuple[str, _Quote]]:
    if isinstance(value, _Quote):
        yield path, value
    elif isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _quotes(member, _below(path, str(key)))


def _below(pointer: str, key: str) -> str:
    return f"{pointer}/{key.replace('~', '~0').replace('/', '~1')}"
