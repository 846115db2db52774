"""The questions that a step puts to the model, and their answers before they become columns."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Protocol

import msgspec
import pyarrow as pa

from ...actors.grammar.answers import with_values
from ...params.outputs import CompletionOutput, Logprob
from ...params.sampling import SamplingParams
from .step import Rounds, RowKey


class Question(msgspec.Struct):
    """The inputs of one request, from a row or one chunk of it. Its images are loaded only when it is sent."""

    key: RowKey
    params: SamplingParams
    cells: dict[str, pa.Scalar] = {}
    texts: dict[str, str] = {}
    """The text of each column that the prompt's template names, and of the source column."""
    error: str | None = None
    """The reason why no request can be made for this question, if any."""
    options: list[str] | None = None
    """If set, the only answers allowed, of which the likeliest is picked. The prompt still shows the usual
    constraint.
    """


class Answer(msgspec.Struct):
    """One sampled answer for a row, or for a chunk that gets its own output row."""

    sample: CompletionOutput
    params: SamplingParams
    input_tokens: int = 0
    prompt_logprobs: list[tuple[int, dict[int, Logprob] | None]] | None = None
    """Each token of the prompt with its logprobs, if those were asked for."""
    chunks: list[dict[str, Any]] | None = None
    """The offsets, text and error of each chunk that this answer was merged from."""
    conflicts: list[dict[str, Any]] | None = None
    """The fields on which the chunks disagreed, with their candidate values."""
    chunk_index: int = 0
    chunk_start: int | None = None
    chunk_end: int | None = None

    @property
    def json_text(self) -> str:
        """The answer's text as it was validated as JSON, which may include a stop string such as `}`."""
        sample = self.sample
        if not isinstance(stop := sample.stop_reason, str):
            return sample.text
        bare = sample.text.removesuffix(stop) if self.params.include_stop_str_in_output else sample.text
        with suppress(ValueError):
            if json.loads(bare) == sample.parsed or sample.spans:
                return bare
        return bare + stop

    @property
    def value_text(self) -> str:
        """The JSON text of a valid answer, with each quoted date or number replaced by its parsed value."""
        return with_values(self.json_text, self.sample.parsed) if self.sample.spans else self.json_text


class Asker(Protocol):
    """An object that gets answers to questions. Chunking and calibration each wrap another asker."""

    def ask(self, questions: Sequence[Question]) -> Rounds[list[list[Answer]]]:
        """Return each question's answers."""
