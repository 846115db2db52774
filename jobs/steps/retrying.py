"""Runs the samples of one part that are not valid again, and puts their new lines in the places of the old."""

import bisect
import hashlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ...params.outputs import RequestOutput
from ...params.requests import ChatPrompt, Request
from ...params.sampling import SamplingParams
from ..runner.shard_writer import ShardWriter
from ..sources import tables as cells
from ..store.parts import DamagedPart
from .answering import Results, Row
from .answers import Chunk, LongOutput, answers_of
from .columns import has_added
from .merging import each_chunk
from .rows import BadRow, LongRequest

AnyRow = TypeVar("AnyRow", bound=Row)


class Line(NamedTuple):
    """One row of a part."""

    position: int
    row_index: int
    sample_index: int
    valid: bool
    chunk_index: int = 0
    chunk_start: int | None = None
    chunk_end: int | None = None


@dataclass
class Attempt:
    """One request, and the lines that its answers replace."""

    lines: list[Line]
    is_whole_row: bool
    """A row with no valid line starts afresh, and may get another number of lines. Else they share a chunk."""


class PartRetry:
    """The part has the input's cells, so their file may be gone. It holds one row group at a time."""

    def __init__(self, file: pa.NativeFile, writer: ShardWriter, prefix: str, unreadable: Iterable[int]) -> None:
        """`unreadable` has the row_index of each row that the input's reader refused, and that must stay failed."""
        self._file, self._writer = pq.ParquetFile(file), writer
        schema, skipped = self._file.schema_arrow, set(unreadable)
        names = [prefix + name for name in Line._fields[1 : None if has_added(schema, prefix, "chunk_index") else 4]]
        groups = (zip(*(group[name].to_pylist() for name in names), strict=True) for group in self._groups(names))
        lines = (Line(position, *values) for position, values in enumerate(itertools.chain.from_iterable(groups)))
        rows = (_attempts(list(of_row)) for _, of_row in itertools.groupby(lines, lambda line: line.row_index))
        self._attempts_by_row = [each for each in rows if each and each[0].lines[0].row_index not in skipped]

    def rows(self) -> Iterator[pa.Table]:
        """The input's cells of each row that is retried."""
        positions = [attempts[0].lines[0].position for attempts in self._attempts_by_row]
        for start, group, here in self._groups_with(positions):
            if here:
                yield self._writer.as_stored(cells.take(group, [position - start for position in here]))

    def requests(self, rows: Iterable[Row], number: int, now: str) -> Iterator[Row]:
        """From the requests of `rows`. Those of the output's retry `number` have noise that no other run has."""
        for row, attempts in zip(rows, self._attempts_by_row, strict=True):
            for attempt in attempts:
                request, line = row if attempt.is_whole_row else _narrowed(row, attempt.lines), attempt.lines[0]
                if isinstance(request, Request):
                    assert isinstance(request.prompt, ChatPrompt)
                    key = f"retry {number} {line.row_index} {line.chunk_index}"
                    request.salt, request.prompt.now = int.from_bytes(hashlib.sha256(key.encode()).digest()[:7]), now
                yield request

    def lines(self, results: Results) -> Iterator[pa.Table]:
        """The new part. `results` are those of `requests`."""
        replacements: dict[int, tuple[SamplingParams, RequestOutput]] = {}
        row_indexes: dict[int, int] = {}
        for attempt, (params, output) in zip(itertools.chain(*self._attempts_by_row), results, strict=True):
            for line, own in zip(attempt.lines, _shared_out(attempt, output), strict=True):
                replacements[line.position], row_indexes[line.position] = (params, own), line.row_index
        for start, group, here in self._groups_with(sorted(replacements)):
            old, places = self._writer.as_written(group), [position - start for position in here]
            new = [replacements[position] for position in here]
            tables = self._writer.lines([cells.take(old, places)], new, [row_indexes[position] for position in here])
            counts = [len(answers_of(output)) for _, output in new]
            merged = _spliced(old, places, self._writer.as_written(pa.concat_tables(tables)), counts) if here else old
            if len(merged):
                yield merged

    def _groups(self, columns: list[str] | None = None) -> Iterator[pa.Table]:
        for number in range(self._file.num_row_groups):
            try:
                yield self._file.read_row_group(number, columns, use_threads=False)
            except (OSError, pa.ArrowException) as error:
                raise DamagedPart(f"cannot be read ({error})") from None

    def _groups_with(self, positions: list[int]) -> Iterator[tuple[int, pa.Table, list[int]]]:
        """Each row group, between the position of its first line and those of `positions` that it has."""
        start = 0
        for group in self._groups():
            first, stop = (bisect.bisect_left(positions, end) for end in (start, start + len(group)))
            yield start, group, positions[first:stop]
            start += len(group)


def _attempts(lines: list[Line]) -> list[Attempt]:
    flawed = [line for line in lines if not line.valid]
    if len(flawed) == len(lines):
        return [Attempt(lines, is_whole_row=True)]
    by_chunk = itertools.groupby(flawed, lambda line: line.chunk_index)
    return [Attempt(list(of_chunk), is_whole_row=False) for _, of_chunk in by_chunk]


def _narrowed(row: Row, lines: list[Line]) -> Row:
    """The row's request for just these samples of one chunk."""
    if isinstance(row, LongRequest) and lines[0].chunk_start is not None:
        params = row.params
        assert params is not None
        try:
            row = row.of_chunk(row.text[lines[0].chunk_start : lines[0].chunk_end])
        except ValueError as error:
            row = BadRow(str(error), params)
    return _with_samples(row, len(lines))


def _with_samples(row: AnyRow, count: int) -> AnyRow:
    assert row.params is not None
    row = msgspec.structs.replace(row, params=msgspec.structs.replace(row.params, n=count))
    if isinstance(row, LongRequest):
        of_chunk = row.of_chunk
        row.of_chunk = lambda text: _with_samples(of_chunk(text), count)
    return row


def _shared_out(attempt: Attempt, output: RequestOutput) -> list[RequestOutput]:
    """For each of the attempt's lines, an output with the answers that take its place."""
    if attempt.is_whole_row:
        return [output, *[LongOutput.of([])] * (len(attempt.lines) - 1)]
    first = attempt.lines[0]
    if first.chunk_start is not None and first.chunk_end is not None:
        output = each_chunk([Chunk(first.chunk_start, first.chunk_end, 0, len(output.prompt_token_ids), output)])
    answers = answers_of(output)
    for line, answer in zip(attempt.lines, answers, strict=True):
        answer.sample.index, answer.chunk_index = line.sample_index, line.chunk_index
    return [LongOutput.of([answer]) for answer in answers]


def _spliced(old: pa.Table, places: Sequence[int], new: pa.Table, counts: Sequence[int]) -> pa.Table:
    """`old`, with the line at each place replaced by its count of the next lines of `new`."""
    slices, kept_from, taken = [], 0, 0
    for place, count in zip(places, counts, strict=True):
        slices += [old.slice(kept_from, place - kept_from), new.slice(taken, count)]
        kept_from, taken = place + 1, taken + count
    return pa.concat_tables([each for each in (*slices, old.slice(kept_from)) if len(each)] or [old.slice(0, 0)])
