"""The step that has a language model write an answer for each row."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ...actors.grammar.compiler import check_constraint
from ...params.outputs import RequestOutput
from ...params.requests import Request
from ..media.ahead import read_ahead
from ..sources.documents import TEXT_COLUMN
from .answers import Answer, Asker, Question
from .calibration import CALIBRATION_ROWS, Calibrated, label_means
from .chunking import Chunked
from .columns import AnswerColumns
from .pdf_rows import with_boxes
from .rows import RowReader
from .step import Batch, Context, Rounds, RowKey
from .task import TaskConfig

BATCH_ROWS = 128
IMAGE_BATCH_ROWS = 32


class Generate:
    """The `Step` that generates an answer for each row, for a task with a prompt or messages. It is thread-safe."""

    answer_column = "parsed"

    def __init__(self, task: TaskConfig, schema: pa.Schema, context: Context) -> None:
        self.unenforced = [] if task.constraint is None else check_constraint(task.constraint)
        """The schema's keywords that are checked only once an answer is complete."""
        self.reader = RowReader(task, schema, context)
        self._task, self._columns = task, AnswerColumns(task, schema, context)
        self.columns, self.warnings, self.fields = self.reader.columns, self.reader.warnings, self._columns.fields
        self.keeps_json_text = self._columns.keeps_json_text
        self.batch_rows = IMAGE_BATCH_ROWS if task.image_columns else BATCH_ROWS
        self.sample_rows = CALIBRATION_ROWS if task.calibrate else 0
        self._folder, self._quotes_pdfs = context.folder, context.has_pdfs and self.reader.quoted == TEXT_COLUMN
        self._asker: Asker = _Direct(self.reader)
        self._chunked = None
        if task.chunk_tokens is not None:
            self._asker = self._chunked = Chunked(self._asker, self.reader, task, context)
        if "label_means" in context.state:
            self._asker = Calibrated(self._asker, context.state["label_means"])

    def fit(self, sample: Batch) -> Rounds[dict[str, Any]]:
        state = self._chunked.fit() if self._chunked else {}
        if self._task.calibrate:
            answers = yield from self._asker.ask(self.reader.questions(sample))
            state["label_means"] = label_means([answer for of_row in answers for answer in of_row], self._task)
        return state

    def run(self, batch: Batch) -> Rounds[pa.Table]:
        answers = self._columns.table((yield from self._asker.ask(self.reader.questions(batch))))
        return with_boxes(answers, batch.rows, self._folder) if self._quotes_pdfs else answers

    def fail(self, errors: Sequence[str]) -> pa.Table:
        questions = [Question(RowKey(0), self._task.sampling_params, error=error) for error in errors]
        return self._columns.table([_answers(question, self.reader.request(question)) for question in questions])


class _Direct:
    """Asks each question in one request."""

    def __init__(self, reader: RowReader) -> None:
        self._reader = reader

    def ask(self, questions: Sequence[Question]) -> Rounds[list[list[Answer]]]:
        make = self._reader.request
        requests = read_ahead(make, questions, _image_bytes) if self._reader.reads_images else map(make, questions)
        outputs = yield zip((question.key for question in questions), requests, strict=True)
        for question, output in zip(questions, outputs, strict=True):
            for sample in output.outputs:
                self._reader.prefix_of(question.params).strip(sample, question.params)
        return list(map(_answers, questions, outputs))


def _answers(question: Question, output: Request | RequestOutput) -> list[Answer]:
    assert isinstance(output, RequestOutput)
    prompt = list(zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=False))
    for sample, index in zip(output.outputs, question.key.samples, strict=False):
        sample.index = index
    return [Answer(sample, question.params, output.num_prompt_tokens, prompt or None) for sample in output.outputs]


def _image_bytes(request: Request | RequestOutput) -> int:
    return sum(map(len, request.prompt.images)) if isinstance(request, Request) else 0
