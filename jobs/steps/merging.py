"""Merges the answers to a text's chunks into the answer of its row."""

import json
import re
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Self

import msgspec
import numpy as np

from ...actors.grammar.answers import JsonChecker
from ...actors.grammar.schema.reading.document import SchemaDocument
from ...actors.grammar.schema.reading.paths import pointer
from ...params.labels import label_name
from ...params.outputs import CompletionOutput, Span
from ...params.structured import StructuredOutputsParams
from .answers import Answer
from .calibration import choose_again
from .merged_json import ChunkAnswer, Conflict, JsonMerge
from .splitting import Stretch
from .step import RowKey

Chunks = list[tuple[Stretch, Answer]]

_BEFORE_KEY = re.compile(r'\s*[{,]\s*(?=")')


class Schemas:
    """A thread-safe cache of the parsed schema and checker for the latest constraint, which most rows share."""

    def __init__(self) -> None:
        self._last: tuple[StructuredOutputsParams, SchemaDocument, JsonChecker | None] | None = None

    def of(self, constraint: StructuredOutputsParams) -> tuple[SchemaDocument, JsonChecker | None]:
        if (last := self._last) is None or last[0] is not constraint:
            checker = JsonChecker(constraint) if constraint.is_json else None
            last = self._last = constraint, SchemaDocument(constraint.schema() if checker else True), checker
        return last[1:]


class ChunkMerge:
    """Merges one sample's answers from all chunks of a row. Resolve its `open_conflicts`, and then call `finish`."""

    def __init__(self, key: RowKey, text: str, chunks: Chunks, schemas: Schemas, default_rule: str | None) -> None:
        self._text = text
        self._json: JsonMerge | None = None
        self.answer = chunks[0][1] if len(chunks) == 1 else _concatenated([answer for _, answer in chunks])
        self.answer.chunks, self.answer.conflicts = [_listed(at, answer.sample) for at, answer in chunks], []
        self.open_conflicts: list[Conflict] = []
        """The conflicts that involve quotes, which the model is asked about again."""
        if len(chunks) == 1:
            return
        for index, (stretch, answer) in enumerate(chunks):
            if not answer.sample.valid:
                self.answer.sample.text = answer.sample.text
                self.fail(f"chunk {index} (characters {stretch.start} to {stretch.end})", answer.sample)
                return
        if labels := chunks[0][1].sample.probabilities:
            scores = [[(answer.sample.probabilities or {})[label] for label in labels] for _, answer in chunks]
            average = np.average(scores, axis=0, weights=[stretch.tokens for stretch, _ in chunks])
            choose_again(self.answer, dict(zip(labels, average.tolist(), strict=True)), key)
            return
        assert self.answer.params.structured_outputs is not None
        document, self._checker = schemas.of(self.answer.params.structured_outputs)
        try:
            self._json = JsonMerge([_chunk_answer(*chunk) for chunk in chunks], document, default_rule)
        except (msgspec.MsgspecError, RecursionError, UnicodeError) as error:
            self._reject(str(error))
            return
        self.answer.conflicts = [{"path": path, "candidates": each} for path, each in self._json.disagreements.items()]
        self.open_conflicts = [each for each in self._json.conflicts if any(one.places for one in each.candidates)]

    def fail(self, place: str, cause: CompletionOutput) -> None:
        sample, self._json, self.open_conflicts = self.answer.sample, None, []
        sample.valid, sample.error, sample.finish_reason = False, f"{place}: {cause.error}", cause.finish_reason

    def count(self, answer: Answer) -> None:
        """Add the tokens of a follow-up request to the row's token counts."""
        self.answer.input_tokens += answer.input_tokens
        self.answer.sample.token_ids += answer.sample.token_ids

    def finish(self) -> Answer:
        if self._json is None:
            return self.answer
        sample, (text, spans) = self.answer.sample, self._json.result()
        if self._checker is None:  # A choice.
            sample.parsed = json.loads(text)
            sample.text = label_name(sample.parsed)
            return self.answer
        sample.text, source = text, _SearchedText(self._text, spans) if spans else self._text
        if (error := self._checker.error(text, source)) is None:
            sample.parsed, sample.spans = self._checker.parse(text, source), spans if self._checker.has_quotes else None
        else:
            self._reject(error)
        return self.answer

    def _reject(self, error: str) -> None:
        sample = self.answer.sample
        sample.valid, sample.error = False, f"each chunk's answer is valid, but not the merged one: {error}"


def _chunk_answer(stretch: Stretch, answer: Answer) -> ChunkAnswer:
    sample, is_json = answer.sample, bool((constraint := answer.params.structured_outputs) and constraint.is_json)
    text = answer.json_text if is_json else json.dumps(sample.parsed)
    likelihoods = _likelihoods(sample, _field_ranges(text) if is_json else {})
    return ChunkAnswer(stretch.start, stretch.end, text, sample.parsed, sample.spans or [], likelihoods)


def _likelihoods(sample: CompletionOutput, ranges: dict[str, tuple[int, int]]) -> dict[str, float]:
    """Return the mean logprob of the tokens in each range of an answer's text, and of the whole answer under ""."""
    entries = [step[token] for token, step in zip(sample.token_ids, sample.logprobs or (), strict=False)]
    pieces = [entry.decoded_token or "" for entry in entries]
    ends, offset = list(accumulate(map(len, pieces))), "".join(pieces).rfind(sample.text)  # Thinking comes before it.
    inside = {
        path: entries[bisect_right(ends, offset + start) : bisect_left(ends, offset + end) + 1]
        for path, (start, end) in (ranges | {"": (0, len(sample.text))} if offset >= 0 else {}).items()
    }
    return {
        path: statistics.fmean([each.logprob for each in own] or [0]) for path, own in ({"": entries} | inside).items()
    }


def _field_ranges(text: str) -> dict[str, tuple[int, int]]:
    """Return where the value of each field of a JSON object stands in its text, by its JSON pointer."""
    ranges, position, decode = {}, 0, json.JSONDecoder().raw_decode
    while before_key := _BEFORE_KEY.match(text, position):
        key, position = decode(text, before_key.end())
        start = len(text) - len(text[position:].lstrip(" \t\r\n:"))
        _, position = decode(text, start)
        ranges[pointer([key])[1:]] = start, position
    return ranges


class _SearchedText(str):
    """A string whose `find` starts at a quote's known offset, since searching it all for each quote is quadratic."""

    _starts: dict[str, int]

    def __new__(cls, text: str, spans: list[Span]) -> Self:
        searched = super().__new__(cls, text)
        searched._starts = {text[span.start : span.end]: span.start for span in spans}
        return searched

    def find(self, value: str, start: Any = 0, end: Any = None, /) -> int:
        return super().find(value, start or self._starts.get(value, 0), end)


def _concatenated(answers: Sequence[Answer]) -> Answer:
    """Combine the chunks' tokens, logprobs and reasoning into one answer, whose text and value are not yet set."""
    samples = [answer.sample for answer in answers]
    sample = CompletionOutput(samples[0].index, "", [token for each in samples for token in each.token_ids], valid=True)
    sample.finish_reason = "length" if any(each.finish_reason == "length" for each in samples) else "stop"
    sample.reasoning = "\n\n".join(each.reasoning for each in samples if each.reasoning) or None
    if all(each.logprobs is not None for each in samples):
        sample.logprobs = [step for each in samples for step in each.logprobs or ()]
    merged = Answer(sample, answers[0].params, sum(answer.input_tokens for answer in answers))
    if all(answer.prompt_logprobs is not None for answer in answers):
        merged.prompt_logprobs = [step for answer in answers for step in answer.prompt_logprobs or ()]
    return merged


def _listed(stretch: Stretch, sample: CompletionOutput) -> dict[str, Any]:
    text = None if sample.finish_reason == "error" else sample.text
    return {"start": stretch.start, "end": stretch.end, "generated_text": text, "error": sample.error}
