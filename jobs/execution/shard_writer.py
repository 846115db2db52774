"""Turns the rows of a shard and their answers into its part."""

from collections.abc import Sequence

import pyarrow as pa

from ...params.outputs import RequestOutput
from ...params.sampling import SamplingParams
from ..outputs import cells, parts
from ..outputs.folder import START_OVER
from ..outputs.stored_types import conformed
from ..outputs.summary import Summary
from .plan import Plan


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

    def stamp(self, shard: int, stored_rows: pa.Table) -> parts.Stamp:
        stretches = self._plan.files_of(shard).values()
        digests = [cells.digest(stored_rows.slice(stretch.start, len(stretch))) for stretch in stretches]
        return parts.Stamp(output=self._output_id, first_row=self._plan.span(shard).start, digests=digests)

    def write(
        self, shard: int, stored_rows: pa.Table, results: Sequence[tuple[SamplingParams, RequestOutput]]
    ) -> Summary:
        stamp = self.stamp(shard, stored_rows)
        tables = self._columns.pieces(stored_rows, results, stamp.first_row)
        content = parts.encode(tables, self._columns.schema(stored_rows.schema), stamp, self._prefix)
        self._plan.folder.write_part(shard, content)
        return stamp.summary
