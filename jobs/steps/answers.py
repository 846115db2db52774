"""The answers of a row, one for each line of the output, whether or not its text was split."""

import json
from contextlib import suppress
from typing import Any, Self

import msgspec

from ...params.outputs import CompletionOutput, RequestOutput
from ...params.sampling import SamplingParams
from .splitting import Stretch


class Answer(msgspec.Struct):
    output: RequestOutput
    sample: CompletionOutput
    input_tokens: int
    chunks: list[dict[str, Any]] | None = None
    """The cell of `chunks`, if it is merged from those."""
    chunk_index: int = 0
    chunk_start: int | None = None
    chunk_end: int | None = None


class Chunk(msgspec.Struct):
    start: int
    end: int
    tokens: int
    """Those of its own text."""
    input_tokens: int
    output: RequestOutput

    @classmethod
    def of(cls, stretch: Stretch, output: RequestOutput) -> Self:
        input_tokens = len(output.prompt_token_ids)
        if output.prompt_logprobs is None:  # As a list, the tokens take ten times the memory of their text.
            output.prompt_token_ids = []
        return cls(*stretch, input_tokens, output)


class LongOutput(RequestOutput, kw_only=True):
    """The output of a row that was split. Its `outputs` are the samples of its answers."""

    answers: list[Answer]

    @classmethod
    def of(cls, answers: list[Answer]) -> Self:
        return cls("", None, [], [answer.sample for answer in answers], finished=True, answers=answers)


def answers_of(output: RequestOutput) -> list[Answer]:
    if isinstance(output, LongOutput):
        return output.answers
    return [Answer(output, sample, len(output.prompt_token_ids)) for sample in output.outputs]


def json_text(params: SamplingParams, sample: CompletionOutput) -> str:
    """The spelling of `sample.parsed`, of which a stop string such as `}` may be a part."""
    if not isinstance(stop := sample.stop_reason, str):
        return sample.text
    bare = sample.text.removesuffix(stop) if params.include_stop_str_in_output else sample.text
    with suppress(ValueError):
        if json.loads(bare) == sample.parsed:
            return bare
    return bare + stop
