"""Sends the rows of a table to the engines, and lines their outputs up with them."""

import logging
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ...actors.grammar.compiler import check_constraint
from ...params.config import EngineConfig
from ...params.errors import RunError
from ...params.outputs import RequestOutput
from ...params.requests import Request, TextPrompt
from ...params.sampling import SamplingParams
from ..media.reader import MediaReader
from ..sources import tables as cells
from ..sources.sampling import sample_positions
from . import labels
from .answers import Chunk, answers_of
from .columns import OutputColumns
from .merging import Merger, each_chunk
from .rows import BadRow, LongRequest, RowReader, with_source
from .splitting import Stretch
from .task import AUTO, Task

if TYPE_CHECKING:
    from ...cluster.client import Client
    from .chunking import Chunker

logger = logging.getLogger("rayform")

CALIBRATION_ROWS = 512
TABLE_ROWS_AT_ONCE = 16384
"""Each output holds its prompt's tokens until it has become a line of a table."""

Row = Request | BadRow
Results = list[tuple[SamplingParams, RequestOutput]]


@dataclass
class _OpenRow:
    position: int
    row: Row
    chunks: list[Chunk] = field(default_factory=list)
    unanswered: int = 0
    has_last: bool = False


class Answerer:
    """Answers rows as a task asks: in chunks, merged and calibrated. It pickles, and threads may share it."""

    def __init__(self, client: "Client", config: EngineConfig, task: Task, state: dict[str, Any] | None = None) -> None:
        """`state` is what `settle` gave for the first of an output's runs."""
        self._client, self._config, self._task, self._state = client, config, task, dict(state or {})
        self._merger = Merger()

    def __reduce__(self) -> tuple[Any, ...]:
        return Answerer, (self._client, self._config, self._task, self._state)

    def settle(self, sample: Iterable[Row]) -> dict[str, Any]:
        """What all rows of an output must share, as JSON values. `sample` is read only if the task calibrates."""
        task = self._task
        if task.chunk_tokens is not None:
            _ = self._chunker  # So that a tokenizer that is not here ends the job before it changes anything.
        if task.chunk_tokens == AUTO and not task.merge_chunks:  # A retry may raise it, and must get the same lines.
            self._state["max_tokens"] = task.sampling_params.max_tokens or 0
        if task.calibrate:
            self._state["label_means"] = self._label_means(sample)
        return self._state

    def answer(
        self, rows: Iterable[Row], expected: int | None = None, on_rows: Callable[[int], None] | None = None
    ) -> Results:
        """Each row's params and output, in the rows' order. Rows are read only as the engines have room for them."""
        results = {}
        with closing(self._outputs(rows, expected)) as outputs:
            for position, row, output in outputs:
                assert row.params is not None
                if self._task.calibrate and isinstance(row, Request):
                    self._calibrate(row, output)
                results[position] = with_source(row.params, None), output
                if on_rows is not None:
                    on_rows(1)
        return [results[position] for position in range(len(results))]

    def _outputs(
        self, rows: Iterable[Row], expected: int | None
    ) -> Generator[tuple[int, Row, RequestOutput], None, None]:
        """As they finish. Each chunk is a request of its own, so those of one text spread over the replicas."""
        sent: dict[int, tuple[_OpenRow, Stretch | None]] = {}

        def requests() -> Iterator[Request | RequestOutput]:
            numbers = count()
            for position, row in enumerate(rows):
                open_row = _OpenRow(position, _without_prompt(row))
                for stretch, request in _requests_of(row, self._chunker if isinstance(row, LongRequest) else None):
                    sent[next(numbers)] = open_row, stretch
                    open_row.unanswered += 1
                    yield _sendable(request)

        with closing(self._client.run(requests(), expected)) as outputs:
            for output in outputs:
                output.prompt = None  # No column holds it, and it may be far longer than the answer.
                open_row, stretch = sent.pop(int(output.request_id))
                if stretch is None:
                    yield open_row.position, open_row.row, output
                    continue
                open_row.chunks.append(Chunk.of(stretch, output))
                open_row.unanswered -= 1
                assert isinstance(open_row.row, LongRequest)
                open_row.has_last |= stretch.end == len(open_row.row.text)
                if open_row.has_last and not open_row.unanswered:
                    yield open_row.position, open_row.row, self._joined(open_row.row, open_row.chunks)

    def _joined(self, row: LongRequest, chunks: list[Chunk]) -> RequestOutput:
        chunks.sort(key=lambda chunk: chunk.end)
        return self._merger.merge(row, chunks) if self._task.merge_chunks else each_chunk(chunks)

    def _label_means(self, sample: Iterable[Row]) -> labels.Scores:
        constraint = self._task.sampling_params.structured_outputs
        assert constraint is not None and constraint.choice is not None
        logger.info("calibrating on a sample of at most %d rows", CALIBRATION_ROWS)
        outputs = {position: output for position, _, output in self._outputs(sample, None)}
        answers = [answer for position in sorted(outputs) for answer in outputs[position].outputs]
        scored = [each.probabilities for each in answers if each.valid and each.probabilities]
        if scored := [each for each in scored if each.keys() == set(constraint.choice)]:
            return labels.mean_logprobs(scored)
        causes = Counter(each.error or "the row has choices of its own" for each in answers)
        cause = causes.most_common(1)[0][0] if causes else "the input is empty"
        raise RunError(f"cannot calibrate, since no row of the sample was scored, most often with: {cause}")

    def _calibrate(self, row: Request, output: RequestOutput) -> None:
        means = self._state["label_means"]
        assert row.params is not None
        for answer in answers_of(output):
            sample = answer.sample
            if sample.valid and sample.probabilities and sample.probabilities.keys() == means.keys():
                probabilities = labels.calibrated(sample.probabilities, means)
                labels.choose_again(sample, probabilities, row.params, row.salt, answer.chunk_index)
            elif sample.valid:
                sample.valid, sample.error = False, "calibrate needs each row to score the job's own choices"

    @cached_property
    def _chunker(self) -> "Chunker":
        return _new_chunker(self._config, self._task, self._state.get("max_tokens"))


def chunk_requests(rows: Iterable[Row], config: EngineConfig, task: Task) -> Iterator[tuple[int, Row]]:
    """The requests that really run, each with its row's position. It needs no engine."""
    chunker = None if task.chunk_tokens is None else _new_chunker(config, task, None)
    for position, row in enumerate(rows):
        for _, request in _requests_of(row, chunker):
            yield position, request


def answer_table(
    client: "Client", config: EngineConfig, task: Task, table: pa.Table, on_rows: Callable[[int], None] | None = None
) -> pa.Table:
    """The table's rows with `row_index` and their answers, in order. They get the noise that a job would give them."""
    if task.sampling_params.structured_outputs is not None:
        check_constraint(task.sampling_params.structured_outputs)
    reader = RowReader(task, table.schema, MediaReader(config))
    for warning in reader.warnings(table.schema):
        logger.warning("%s", warning)
    columns = OutputColumns(task, table.schema, with_row_index=True)
    columns.refuse_clashes(table.schema)
    answerer = Answerer(client, config, task)
    if task.calibrate and len(table):
        sample = sample_positions(len(table), CALIBRATION_ROWS, task.sampling_params.seed)
        answerer.settle(_salted(reader.requests(cells.take(table, sample)), sample))
    answered = []
    for start in range(0, max(len(table), 1), TABLE_ROWS_AT_ONCE):
        rows = table.slice(start, TABLE_ROWS_AT_ONCE)
        results = answerer.answer(_salted(reader.requests(rows), count(start)), len(table), on_rows)
        answered.append(columns.append(rows, results, start))
    return pa.concat_tables(answered)


def _salted(rows: Iterable[Row], positions: Iterable[int]) -> Iterator[Row]:
    for row, position in zip(rows, positions, strict=False):
        if isinstance(row, Request):
            row.salt = position
        yield row


def _requests_of(row: Row, chunker: "Chunker | None") -> Iterable[tuple[Stretch | None, Row]]:
    if chunker is None or not isinstance(row, LongRequest):
        return [(None, row)]
    try:
        return chunker.requests(row, chunker.size(row))
    except ValueError as error:
        assert row.params is not None
        return [(None, BadRow(str(error), row.params))]


def _new_chunker(config: EngineConfig, task: Task, first_max_tokens: int | None) -> "Chunker":
    from .chunking import Chunker  # It loads transformers, which other tasks need not wait for.

    return Chunker(config, task, first_max_tokens)


def _without_prompt(row: Row) -> Row:
    """Its images are in the object store while it runs, and need not be here too."""
    if isinstance(row, BadRow | LongRequest):
        return row
    return Request(TextPrompt(""), row.params, row.salt)


def _sendable(row: Row) -> Request | RequestOutput:
    return RequestOutput.failed(0, row.error, row.params.n) if isinstance(row, BadRow) else row
