"""Turns the rows of a shard and their answers into its part."""

import bisect
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from ...params.outputs import RequestOutput
from ...params.sampling import SamplingParams
from ..outputs import cells, parts
from ..outputs.folder import START_OVER
from ..outputs.stored_types import conformed
from ..outputs.summary import Summary
from .plan import Plan

Results = Sequence[tuple[SamplingParams, RequestOutput]]


class ShardWriter:
    def __init__(self, plan: Plan, output_id: str, stored: pa.Schema | None) -> None:
        """`stored` is the schema of the parts that the folder has already."""
        self._plan, self._output_id = plan, output_id
        self._prefix = plan.settings.task.output_prefix
        self._columns, self._input_schema = plan.columns, plan.source.schema
        if stored is not None:
            fields, first_added = list(stored), stored.get_field_index(f"{self._prefix}row_index")
            self._columns = plan.columns.with_types(fields[first_added:])
            self._input_schema = pa.schema(fields[:first_added], stored.metadata)

    def as_stored(self, rows: pa.Table) -> pa.Table:
        """Rows of the input, with the columns and types that they have in the folder."""
        try:
            return conformed(rows, self._input_schema)
        except ValueError as error:
            folder = self._plan.folder.name
            raise ValueError(f"the output {folder} cannot keep its schema, since {error}; {START_OVER}") from None

    def stamp(self, shard: int, rows: Iterable[pa.Table]) -> parts.Stamp:
        """`rows` are the shard's, in any pieces. They are read to their end."""
        source, files = self._plan.source, self._plan.files_of(shard)
        stretches, digests = list(files.values()), [cells.Digest() for _ in files]
        start = 0
        for table in map(self.as_stored, rows):
            file = bisect.bisect_right(stretches, start, key=lambda stretch: stretch.stop)
            while not source.is_of_images and file < len(files) and stretches[file].start < start + len(table):
                first = max(stretches[file].start, start)
                digests[file].add(table.slice(first - start, stretches[file].stop - first))
                file += 1
            start += len(table)
        hashes = source.file_digests(files) if source.is_of_images else list(map(str, digests))
        return parts.Stamp(output=self._output_id, first_row=self._plan.span(shard).start, digests=hashes)

    def write(self, shard: int, stamp: parts.Stamp, rows: Iterable[pa.Table], results: Results) -> Summary:
        """It holds one piece of `rows` at a time."""
        lines, schema = self._lines(rows, results, stamp.first_row), self._columns.schema(self._input_schema)
        self._plan.folder.write_part(shard, lambda file: parts.write(file, lines, schema, stamp, self._prefix))
        return stamp.summary

    def _lines(self, rows: Iterable[pa.Table], results: Results, first_row: int) -> Iterator[pa.Table]:
        start = 0
        for table in map(self.as_stored, rows):
            yield from self._columns.pieces(table, results[start : start + len(table)], first_row + start)
            start += len(table)
