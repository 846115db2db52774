"""Merges the answers to a text's chunks into the answer of its row."""

from collections.abc import Sequence
from typing import Any, Self

import msgspec
import numpy as np

from ...actors.grammar.answers import JsonChecker
from ...params.outputs import CompletionOutput, Span
from ...params.structured import StructuredOutputsParams
from .answers import Answer
from .calibration import choose_again
from .merged_json import ChunkAnswer, merge_json
from .splitting import Stretch
from .step import RowKey

Chunks = list[tuple[Stretch, Answer]]


class Merger:
    """Sample `i` of a row is merged from sample `i` of each chunk. Threads may share it."""

    def __init__(self) -> None:
        self._checker: tuple[StructuredOutputsParams, JsonChecker] | None = None

    def merge(self, key: RowKey, text: str, stretches: list[Stretch], answers: list[list[Answer]]) -> list[Answer]:
        """Return the row's answers, from those of each of the stretches of its text."""
        by_sample = zip(*answers, strict=True)
        return [self._merged(key, text, list(zip(stretches, samples, strict=True))) for samples in by_sample]

    def _merged(self, key: RowKey, text: str, chunks: Chunks) -> Answer:
        listed = [_listed(stretch, answer.sample) for stretch, answer in chunks]
        if len(chunks) == 1:
            return msgspec.structs.replace(chunks[0][1], chunks=listed)
        merged = _concatenated([answer for _, answer in chunks])
        merged.chunks, sample, constraint = listed, merged.sample, merged.params.structured_outputs
        assert constraint is not None
        for index, (stretch, answer) in enumerate(chunks):
            if not answer.sample.valid:
                place = f"chunk {index} (characters {stretch.start} to {stretch.end})"
                sample.text, sample.finish_reason = answer.sample.text, answer.sample.finish_reason
                sample.valid, sample.error = False, f"{place}: {answer.sample.error}"
                return merged
        if constraint.is_json:
            self._merge_json(sample, chunks, constraint, text)
        elif labels := chunks[0][1].sample.probabilities:
            scores = [[(answer.sample.probabilities or {})[label] for label in labels] for _, answer in chunks]
            average = np.average(scores, axis=0, weights=[stretch.tokens for stretch, _ in chunks])
            choose_again(merged, dict(zip(labels, average.tolist(), strict=True)), key)
        else:
            sample.text = sample.parsed = chunks[0][1].sample.parsed
        return merged

    def _merge_json(
        self, merged: CompletionOutput, chunks: Chunks, constraint: StructuredOutputsParams, source: str
    ) -> None:
        if (last := self._checker) is None or last[0] is not constraint:
            last = self._checker = constraint, JsonChecker(constraint)
        checker = last[1]
        try:
            merged.text, spans = merge_json(
                [ChunkAnswer(at.start, at.end, answer.json_text, answer.sample.spans or []) for at, answer in chunks]
            )
            source = _SearchedText(source, spans) if spans else source
            error = checker.error(merged.text, source)
        except (msgspec.MsgspecError, RecursionError) as cause:
            error = str(cause)
        if error is None:
            merged.parsed, merged.spans = checker.parse(merged.text, source), spans if checker.has_quotes else None
        else:
            merged.valid, merged.error = False, f"each chunk's answer is valid, but not the merged one: {error}"


class _SearchedText(str):
    """A text that knows where its quotes are. To search all of it for each would take quadratic time."""

    _starts: dict[str, int]

    def __new__(cls, text: str, spans: list[Span]) -> Self:
        searched = super().__new__(cls, text)
        searched._starts = {text[span.start : span.end]: span.start for span in spans}
        return searched

    def find(self, value: str, start: Any = 0, end: Any = None, /) -> int:
        return super().find(value, start or self._starts.get(value, 0), end)


def _concatenated(answers: Sequence[Answer]) -> Answer:
    """Return all that the chunks read and generated, with no value yet."""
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
