"""From the outputs of a text's chunks to the answers of its row: merged, or one for each chunk."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any, Self

import msgspec

from ...actors.grammar.answers import JsonChecker
from ...params.outputs import CompletionOutput, RequestOutput, Span
from ...params.sampling import SamplingParams
from ...params.structured import StructuredOutputsParams
from .answers import Answer, Chunk, LongOutput, json_text
from .labels import averaged, choose_again
from .merged_json import ChunkAnswer, merge_json
from .rows import LongRequest


def each_chunk(chunks: list[Chunk]) -> LongOutput:
    def answers() -> Iterator[Answer]:
        for index, chunk in enumerate(chunks):
            for sample in chunk.output.outputs:
                if sample.spans:
                    sample.spans = [Span(at.path, chunk.start + at.start, chunk.start + at.end) for at in sample.spans]
                yield Answer(chunk.output, sample, chunk.input_tokens, None, index, chunk.start, chunk.end)

    return LongOutput.of(list(answers()))


class Merger:
    """Sample `i` of a row is merged from sample `i` of each chunk. Threads may share it."""

    def __init__(self) -> None:
        self._checker: tuple[StructuredOutputsParams, JsonChecker] | None = None

    def merge(self, row: LongRequest, chunks: list[Chunk]) -> LongOutput:
        prompts = RequestOutput("", None, [], [], finished=True)
        if all(chunk.output.prompt_logprobs is not None for chunk in chunks):
            prompts.prompt_token_ids = [token for chunk in chunks for token in chunk.output.prompt_token_ids]
            prompts.prompt_logprobs = [step for chunk in chunks for step in chunk.output.prompt_logprobs or ()]
        input_tokens, answers = sum(chunk.input_tokens for chunk in chunks), []
        for samples in zip(*(chunk.output.outputs for chunk in chunks), strict=True):
            pairs = list(zip(chunks, samples, strict=True))
            cell = [_listed(chunk, sample) for chunk, sample in pairs]
            answers.append(Answer(prompts, self._sample(row, pairs) if pairs[1:] else samples[0], input_tokens, cell))
        return LongOutput.of(answers)

    def _sample(self, row: LongRequest, pairs: list[tuple[Chunk, CompletionOutput]]) -> CompletionOutput:
        params, merged = row.params, _concatenated([sample for _, sample in pairs])
        assert params is not None and params.structured_outputs is not None
        for index, (chunk, sample) in enumerate(pairs):
            if not sample.valid:
                place = f"chunk {index} (characters {chunk.start} to {chunk.end})"
                merged.text, merged.finish_reason = sample.text, sample.finish_reason
                merged.valid, merged.error = False, f"{place}: {sample.error}"
                return merged
        if params.structured_outputs.is_json:
            self._merge_json(merged, pairs, params, row.text)
        elif params.structured_outputs.score_choices:
            scores = [sample.probabilities or {} for _, sample in pairs]
            choose_again(merged, averaged(scores, [chunk.tokens for chunk, _ in pairs]), params, row.salt)
        else:
            merged.text = merged.parsed = pairs[0][1].parsed
        return merged

    def _merge_json(
        self, merged: CompletionOutput, pairs: list[tuple[Chunk, CompletionOutput]], params: SamplingParams, source: str
    ) -> None:
        assert params.structured_outputs is not None
        checker = self._checker_of(params.structured_outputs)
        try:
            merged.text, spans = merge_json(
                [
                    ChunkAnswer(chunk.start, chunk.end, json_text(params, sample), sample.spans or [])
                    for chunk, sample in pairs
                ]
            )
            error = checker.error(merged.text, _SearchedText(source, spans) if spans else source)
        except (msgspec.MsgspecError, RecursionError) as cause:
            error = str(cause)
        if error is None:
            merged.parsed, merged.spans = json.loads(merged.text), spans if checker.has_quotes else None
        else:
            merged.valid, merged.error = False, f"each chunk's answer is valid, but not the merged one: {error}"

    def _checker_of(self, constraint: StructuredOutputsParams) -> JsonChecker:
        if (last := self._checker) is None or last[0] is not constraint:
            last = self._checker = constraint, JsonChecker(constraint)
        return last[1]


class _SearchedText(str):
    """A text that knows where its quotes are. To search all of it for each would take quadratic time."""

    _starts: dict[str, int]

    def __new__(cls, text: str, spans: list[Span]) -> Self:
        searched = super().__new__(cls, text)
        searched._starts = {text[span.start : span.end]: span.start for span in spans}
        return searched

    def find(self, value: str, start: Any = 0, end: Any = None, /) -> int:
        return super().find(value, start or self._starts.get(value, 0), end)


def _concatenated(samples: list[CompletionOutput]) -> CompletionOutput:
    """All that the chunks generated, with no answer yet."""
    tokens = [token for sample in samples for token in sample.token_ids]
    merged = CompletionOutput(samples[0].index, "", tokens, finish_reason="stop", valid=True)
    merged.reasoning = "\n\n".join(sample.reasoning for sample in samples if sample.reasoning) or None
    if all(sample.logprobs is not None for sample in samples):
        merged.logprobs = list(chain.from_iterable(sample.logprobs or () for sample in samples))
    return merged


def _listed(chunk: Chunk, sample: CompletionOutput) -> dict[str, Any]:
    text = None if sample.finish_reason == "error" else sample.text
    return {"start": chunk.start, "end": chunk.end, "generated_text": text, "error": sample.error}
