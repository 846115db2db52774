"""Merges the JSON answers of a text's chunks, and keeps each quote's place in the text."""

import json
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import msgspec

from ...actors.grammar.schema.reading.document import SchemaDocument
from ...actors.grammar.schema.reading.paths import Path, pointer, subschemas_and_targets
from ...params.errors import ConstraintError
from ...params.outputs import Span
from .example_answers import schemas_at

MERGE_KEYWORD = "x-merge"


class ChunkAnswer(NamedTuple):
    start: int
    end: int
    text: str
    """The chunk's answer as JSON text."""
    parsed: Any
    """The answer with its quoted dates and numbers parsed, so that two spellings of one date agree."""
    spans: list[Span]
    """The spans of the answer's quotes, relative to the chunk's start."""
    likelihoods: dict[str, float]
    """The mean logprob of each top-level field by its JSON pointer, and of the whole answer under ""."""


class _Quote:
    """A string that knows its place in the whole text, wherever merging puts it in the answer."""

    __slots__ = ("start", "text")

    def __init__(self, text: str, start: int) -> None:
        self.text, self.start = text, start


class _Part(NamedTuple):
    """One chunk's value at one position in the answer, both as written and as parsed."""

    chunk: ChunkAnswer
    value: Any
    parsed: Any


class Candidate(NamedTuple):
    """One of the values that chunks gave for a field, taken from the chunk that was most confident of it."""

    chunk: ChunkAnswer
    text: str
    """The candidate value as JSON text."""
    places: list[tuple[int, int]]
    """The start and end offsets of the candidate's quotes in the whole text."""
    merged: Any
    """The field's merged value if this candidate wins."""


class Conflict:
    """A disagreement between chunks on a top-level field, or on the whole answer, that one candidate must win."""

    def __init__(self, key: str | None, candidates: list[Candidate]) -> None:
        self.key, self.candidates = key, candidates
        """The competing values, the likeliest first. The first one wins."""

    def answer_with(self, candidate: Candidate) -> str:
        """Return the JSON text of an answer that has only the conflicting field, set to `candidate`."""
        if self.key is None:
            return candidate.text
        return f"{{{json.dumps(self.key, ensure_ascii=False)}: {candidate.text}}}"


def _plain(value: _Quote | Conflict) -> Any:
    return value.text if isinstance(value, _Quote) else value.candidates[0].merged


# As decimals, numbers keep every digit that the model wrote.
_decoder = msgspec.json.Decoder(float_hook=Decimal)
_encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=_plain)
_sorting_encoder = msgspec.json.Encoder(decimal_format="number", enc_hook=_plain, order="sorted")


class JsonMerge:
    """The merged answer of a text's chunks. Narrow the candidates of its `conflicts` before asking for the `result`."""

    def __init__(self, answers: list[ChunkAnswer], document: SchemaDocument, default_rule: str | None = None) -> None:
        """Merge `answers`. `default_rule` is the x-merge rule for scalar values that declare none."""
        self._document, self._default_rule = document, default_rule
        self.conflicts: list[Conflict] = []
        self.disagreements: dict[str, list[str]] = {}
        """The distinct values of each field on which the chunks disagree, by its JSON pointer."""
        parts = [_Part(answer, _with_quotes(answer), answer.parsed) for answer in answers]
        if {type(part.value) for part in parts} - {type(None)} == {dict} and self._rule([()]) is None:
            fields = _members(parts).items()
            self._value: Any = {key: self._field(key, members, self._below([()], key)) for key, members in fields}
        else:
            self._value = self._field(None, parts, [()])

    def result(self) -> tuple[str, list[Span]]:
        """Return the answer's JSON, and the spans of its quotes in the whole text."""
        spans = [Span(path, quote.start, quote.start + len(quote.text)) for path, quote in _quotes(self._value)]
        return _json(self._value), spans

    def _field(self, key: str | None, parts: list[_Part], places: list[Path]) -> Any:
        path, given = "" if key is None else _below("", key), [part for part in parts if part.value is not None]
        ranked = sorted(given, key=lambda part: -part.chunk.likelihoods.get(path, part.chunk.likelihoods[""]))
        if len(groups := self._agreeing(ranked, places)) < 2:
            return self._merged(path, given, given, places)
        self.disagreements[path] = [_shown(group[0].value) for group in sorted(groups, key=_first_start)]
        candidates = []
        for group in groups:
            surest, in_order = group[0], sorted(group, key=lambda part: part.chunk.start)
            merged = self._merged(path, in_order, given, places)
            spans = [(quote.start, quote.start + len(quote.text)) for _, quote in _quotes(surest.value)]
            # A lone quote keeps the place that the model is shown.
            value = surest.value if isinstance(merged, _Quote) else merged
            candidates.append(Candidate(surest.chunk, _json(surest.value), spans, value))
        self.conflicts.append(Conflict(key, candidates))
        return self.conflicts[-1]

    def _agreeing(self, parts: list[_Part], places: list[Path]) -> list[list[_Part]]:
        """Put each part in the first group with which it has no conflict."""
        by_claims: dict[frozenset[tuple[str, Any]], list[_Part]] = {}
        for part in parts:
            by_claims.setdefault(frozenset(self._claims("", part.parsed, places)), []).append(part)
        groups: list[tuple[dict[str, Any], list[_Part]]] = []
        for claims, equal in by_claims.items():
            others = groups if isinstance(equal[0].value, dict) else ()  # Two objects may fill each other's nulls.
            fitting = (each for each in others if all(each[0].get(path, claim) == claim for path, claim in claims))
            if (group := next(fitting, None)) is None:
                groups.append(group := ({}, []))
            group[0].update(claims)
            group[1].extend(equal)
        return [members for _, members in groups]

    def _claims(self, path: str, value: Any, places: list[Path]) -> Iterator[tuple[str, Any]]:
        """Yield each (path, value) in a chunk's value that another chunk must match, or leave null, to agree with
        it.
        """
        if value is not None and self._rule(places) is None and self._default_rule is None:
            yield path, type(value) if isinstance(value, dict | list | bool) else value
            for key, member in value.items() if isinstance(value, dict) else ():
                yield from self._claims(_below(path, key), member, self._below(places, key))

    def _merged(self, path: str, parts: list[_Part], everyone: list[_Part], places: list[Path]) -> Any:
        """Merge parts that have no conflict. Arrays are joined from `everyone`."""
        if not (values := [part.value for part in parts if part.value is not None]):
            return None
        first, rule = values[0], self._rule(places)
        if isinstance(first, list) and rule is None:
            return list(_joined([part for part in everyone if isinstance(part.value, list)]))
        if isinstance(first, dict) and rule is None:
            others = _members(everyone)
            return {
                key: self._merged(_below(path, key), members, others[key], self._below(places, key))
                for key, members in _members(parts).items()
            }
        distinct = {json.dumps(part.parsed): part.value for part in parts if part.value is not None}
        if len(distinct) > 1 and not any(path.startswith(f"{outer}/") for outer in self.disagreements):
            self.disagreements.setdefault(path, list(map(_shown, distinct.values())))
        if isinstance(first, bool) and (rule := rule or self._default_rule) != "first":
            return (all if rule == "all" else any)(value for value in values if isinstance(value, bool))
        return first

    def _rule(self, places: list[Path]) -> str | None:
        schemas = schemas_at(self._document, places).values()
        return next((schema[MERGE_KEYWORD] for schema in schemas if MERGE_KEYWORD in schema), None)

    def _below(self, places: list[Path], key: str) -> list[Path]:
        schemas = schemas_at(self._document, places).items()
        return [(*place, "properties", key) for place, schema in schemas if key in schema.get("properties", ())]


def check_merge_rules(schema: Any) -> None:
    """Raise ConstraintError if a schema has an x-merge rule that is unknown or does not suit its field's type."""
    for path, part in subschemas_and_targets(schema):
        may_be_boolean = "boolean" in str(part.get("type", "boolean"))
        if (rule := part.get(MERGE_KEYWORD, "first")) != "first" and not (rule == "all" and may_be_boolean):
            allowed = '"first", or "all" for a boolean'
            raise ConstraintError(f"{MERGE_KEYWORD} at {pointer(path)} must be {allowed}, got {rule!r:.80}")


def _members(parts: list[_Part]) -> dict[str, list[_Part]]:
    by_key: dict[str, list[_Part]] = {}
    for chunk, value, parsed in parts:
        for key, member in value.items() if isinstance(value, dict) else ():
            by_key.setdefault(key, []).append(_Part(chunk, member, parsed[key]))
    return by_key


def _first_start(parts: list[_Part]) -> int:
    return min(part.chunk.start for part in parts)


def _json(value: Any) -> str:
    return msgspec.json.format(_encoder.encode(value), indent=0).decode()


def _shown(value: Any) -> str:
    return value.text if isinstance(value, _Quote) else value if isinstance(value, str) else _json(value)


def _joined(arrays: list[_Part]) -> Iterator[Any]:
    """Yield the items of the chunks' arrays in order, without repeats from the overlap between chunks.

    An item is a repeat if an overlapping earlier chunk has an equal one, and it quotes nothing past the overlap.
    """
    earlier: list[tuple[int, Counter[bytes]]] = []
    for chunk, items, _ in arrays:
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
    elif isinstance(value, Conflict):
        yield from _quotes(_plain(value), path)
    elif isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _quotes(member, _below(path, str(key)))


def _below(path: str, key: str) -> str:
    return f"{path}/{key.replace('~', '~0').replace('/', '~1')}"
