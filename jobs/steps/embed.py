"""The step that has an embedding model turn each row's text into a vector."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from ...actors.engine.pooling.recipe import require_recipe
from ...params.outputs import RequestOutput
from ...params.requests import Request, TextPrompt
from .answers import Question
from .rows import RowReader
from .step import POSITION, Batch, Context, Rounds
from .task import TaskConfig

_DETAILS = {
    "valid": pa.bool_(),
    "error": pa.string(),
    "finish_reason": pa.string(),
    "num_input_tokens": pa.int32(),
    "num_generated_tokens": pa.int32(),
}
"""The detail columns of an embedding. They match a generated answer's, so queries, summaries and retries serve both."""


class Embed:
    """The `Step` that embeds each row's text, for a task with `embed`. It is thread-safe."""

    answer_column = "embedding"
    batch_rows = 512
    sample_rows = 0

    def __init__(self, task: TaskConfig, schema: pa.Schema, context: Context) -> None:
        self._params = task.pooling
        as_prompt = msgspec.structs.replace(task, prompt=task.embed, embed=None, pooling_params={})
        self.reader = RowReader(as_prompt, schema, context)
        self.columns, self.warnings = self.reader.columns, self.reader.warnings
        if isinstance(context.answer_type, pa.FixedSizeListType):  # A finished output needs no model to open.
            self._size = context.answer_type.list_size
        else:
            recipe = require_recipe(task.engine, self._params)
            self._size = self._params.dimensions or recipe.size
        kind = pa.list_(pa.float32(), self._size)
        self.fields = list(pa.schema({"sample_index": pa.int32(), self.answer_column: kind} | _DETAILS))

    def fit(self, sample: Batch) -> Rounds[dict[str, Any]]:
        yield from ()
        return {}

    def run(self, batch: Batch) -> Rounds[pa.Table]:
        return self._table((yield zip(batch.keys, map(self._request, self.reader.questions(batch)), strict=True)))

    def fail(self, errors: Sequence[str]) -> pa.Table:
        return self._table([RequestOutput.failed(0, error) for error in errors])

    def _request(self, question: Question) -> Request | RequestOutput:
        if question.error is not None:
            return RequestOutput.failed(0, question.error)
        return Request(TextPrompt(self.reader.template.fill(question.texts)), pooling=self._params)

    def _table(self, outputs: list[RequestOutput]) -> pa.Table:
        samples, blank, zeros = [output.outputs[0] for output in outputs], bytes(4 * self._size), [0] * len(outputs)
        values = np.frombuffer(b"".join(output.pooled or blank for output in outputs), np.float32)
        failed = pa.array([not sample.valid for sample in samples], pa.bool_())
        columns = {
            POSITION: range(len(outputs)),
            "sample_index": zeros,
            self.answer_column: pa.FixedSizeListArray.from_arrays(pa.array(values), self._size, mask=failed),
            "valid": [sample.valid for sample in samples],
            "error": [each.error and each.error.encode(errors="backslashreplace").decode() for each in samples],
            "finish_reason": [sample.finish_reason for sample in samples],
            "num_input_tokens": [output.num_prompt_tokens for output in outputs],
            "num_generated_tokens": zeros,
        }
        return pa.table(columns, pa.schema([(POSITION, pa.int64()), *self.fields]))
