"""Turns the rows of a shard and their answers into its part."""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from ...params.errors import InputError
from ...params.outputs import RequestOutput
from ...params.sampling import SamplingParams
from ..sources import tables as cells
from ..steps.stored_types import conformed, require_castable
from ..store import parts
from ..store.folder import START_OVER
from ..store.summary import Summary
from .plan import Plan

Results = Sequence[tuple[SamplingParams, RequestOutput]]

_SHOWN_FILES = 3


class ShardWriter:
    def __init__(self, plan: Plan, output_id: str, stored: pa.Schema | None, retry: int = 0) -> None:
        """`stored` is the schema of the parts that the folder has already, and `retry` the number of this run's."""
        self._plan, self._output_id, self.retry = plan, output_id, retry
        self._prefix = plan.settings.task.output_prefix
        self._opaque = {file.name for file in plan.layout.files if not file.tail_sha256}
        if stored is None:
            self._columns, self._input_schema = plan.columns, plan.input.source(plan.layout.segments[0]).schema
        else:
            self._input_schema = parts.input_schema(stored, self._prefix)
            self._columns = plan.columns.with_types(list(stored)[len(self._input_schema) :])
        self.schema = self._columns.schema(self._input_schema)

    def as_stored(self, rows: pa.Table) -> pa.Table:
        """Rows of the input, with the columns and types that they have in the folder."""
        try:
            return conformed(rows, self._input_schema)
        except ValueError as error:
            folder = self._plan.folder.name
            raise InputError(f"the output {folder} cannot keep its schema, since {error}; {START_OVER}") from None

    def as_written(self, lines: pa.Table) -> pa.Table:
        """Lines of a part, in the types that they had before Parquet."""
        return conformed(lines, self.schema)

    def require_fit(self, shards: list[int]) -> None:
        """For shards of one append, before any is run. It reads their rows only if their types are not the folder's."""
        job_input = self._plan.input
        source = job_input.source(job_input.layout.segment_of(shards[0]))
        if source.schema == self._input_schema:
            return
        try:
            require_castable(source.schema, self._input_schema)
            for table in itertools.chain.from_iterable(job_input.read(shards)):
                conformed(table, self._input_schema)
        except ValueError as error:
            names = [file.name for file in source.files]
            shown = ", ".join(names[:_SHOWN_FILES]) + (
                f" and {len(names) - _SHOWN_FILES} more" * (len(names) > _SHOWN_FILES)
            )
            raise InputError(
                f"cannot append {shown} to {self._plan.folder.name}, which keeps one schema: {error}. "
                "Give the input the columns of the earlier files, or choose another folder"
            ) from None

    def stamp(self, shard: int, rows: Iterable[pa.Table]) -> parts.Stamp:
        """`rows` are the shard's, in any pieces. They are read to their end."""
        layout = self._plan.layout
        digests = list(self.digests(layout.files_of(shard), rows).values())
        first_row = next(iter(layout.span(shard)), 0)
        return parts.Stamp(output=self._output_id, first_row=first_row, digests=digests, retry=self.retry)

    def digests(self, files: dict[str, Sequence[int]], rows: Iterable[pa.Table]) -> dict[str, str]:
        """`rows` are those that `files` lists."""
        listing = self._plan.input.listing
        ends, digests = list(itertools.accumulate(map(len, files.values()))), [cells.Digest() for _ in files]
        start = 0
        for table in map(self.as_stored, rows):
            first, stop = start, start + len(table)
            while first < stop:
                file = bisect.bisect_right(ends, first)
                digests[file].add(table.slice(first - start, ends[file] - first))
                first = ends[file]
            start = stop
        opaque = [name for name in files if name in self._opaque]
        whole = dict(zip(opaque, listing.file_digests(opaque), strict=True))
        return {name: whole.get(name, str(digest)) for name, digest in zip(files, digests, strict=True)}

    def write(self, shard: int, stamp: parts.Stamp, rows: Iterable[pa.Table], results: Results) -> Summary:
        """It holds one piece of `rows` at a time."""
        return self.commit(shard, stamp, self.lines(rows, results, self._plan.layout.span(shard)))

    def commit(self, shard: int, stamp: parts.Stamp, lines: Iterable[pa.Table]) -> Summary:
        """One rename puts the part in its place, so a reader sees the old or the new."""
        self._plan.folder.write_part(shard, lambda file: parts.write(file, lines, self.schema, stamp, self._prefix))
        return stamp.summary

    def lines(self, rows: Iterable[pa.Table], results: Results, row_indexes: Sequence[int]) -> Iterator[pa.Table]:
        place, indexes, start = len(self._input_schema), pa.array(row_indexes, pa.int64()), 0
        for table in map(self.as_stored, rows):
            for piece in self._columns.pieces(table, results[start : start + len(table)], start):
                yield piece.set_column(place, piece.field(place), pc.take(indexes, piece.column(place)))
            start += len(table)
