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
    """What one request is made of: a row, or one chunk of it. Its images are read only when it is sent."""

    key: RowKey
    params: SamplingParams
    cells: dict[str, pa.Scalar] = {}
    texts: dict[str, str] = {}
    """The text of each name in the prompt's template, and of the source."""
    error: str | None = None
    """Why no request can be made of it."""
    options: list[str] | None = None
    """The texts from which the model must pick its likeliest. The prompt is still that of the params' constraint."""


class Answer(msgspec.Struct):
    """One sample for a row, or for a chunk that gets an output row of its own."""

    sample: CompletionOutput
    params: SamplingParams
    input_tokens: int = 0
    prompt_logprobs: list[tuple[int, dict[int, Logprob] | None]] | None = None
    """Each token of the prompt with its logprobs, if those were asked for."""
    chunks: list[dict[str, Any]] | None = None
    """The chunks that it is merged from."""
    conflicts: list[dict[str, Any]] | None = None
    """The fields on which those disagreed."""
    chunk_index: int = 0
    chunk_start: int | None = None
    chunk_end: int | None = None

    @property
    def json_text(self) -> str:
        """The text that was validated as JSON, of which a stop string such as `}` may be a part."""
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
        """The JSON text of a valid answer, with the values of its quoted dates and numbers for their spellings."""
        return with_values(self.json_text, self.sample.parsed) if self.sample.spans else self.json_text


class Asker(Protocol):
    """A way to get answers. Chunking and calibration each wrap another one."""

    def ask(self, questions: Sequence[Question]) -> Rounds[list[list[Answer]]]:
        """Return each question's answers."""
