"""Writes the rows of a shard, with their answers, as one file of the output."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import pyarrow as pa

from ...params.errors import InputError
from ..sources.documents import LAYOUT, PAGES_COLUMN
from ..steps.columns import with_pdf_spans
from ..steps.stored_types import conformed, require_castable
from . import parts
from .answer_counts import StepCounters
from .folder import START_OVER, OutputFolder
from .inputs import JobInput
from .manifest import Manifest
from .summary import Summary
from .widening import widened

_SHOWN_FILES = 3


class PartWriter:
    """Writes an output's files, all with one schema: `stored`, that of the existing files, or else the input's."""

    def __init__(self, folder: OutputFolder, manifest: Manifest, job_input: JobInput, stored: pa.Schema | None) -> None:
        self._folder, self._manifest, self._input = folder, manifest, job_input
        self.opaque = {file.name for file in job_input.layout.files if not file.tail_sha256}
        """The names of the input files, such as images, that are hashed by their bytes instead of their rows."""
        if stored is None:
            self.input_schema = job_input.source(job_input.layout.segments[0]).schema
        else:
            self.input_schema = parts.input_schema(stored, manifest.prefix)
        self.stored_fields = None if stored is None else list(stored)[len(self.input_schema) :]
        """The columns that existing output files have after the input's, or None if there are no such files."""
        self.is_widened = False
        """Whether `schema` is wider than that of the existing output files, which must then be rewritten."""

    @property
    def schema(self) -> pa.Schema:
        """The columns of the output's files, or only the input's if there are no files yet."""
        return pa.schema([*self.input_schema, *(self.stored_fields or ())])

    def require_fit(self, shards: list[int], added: Sequence[pa.Field]) -> None:
        """Check that an append's rows fit the output's schema, widening it for all-null columns and the first PDFs.

        `added` has the columns that a new output would have after the input's. Rows are read only if needed.
        """
        job_input = self._input
        source = job_input.source(job_input.layout.segment_of(shards[0]))
        if LAYOUT in source.row_schema and PAGES_COLUMN not in self.input_schema.names:
            self._widen_for_pdfs(source.schema.field(PAGES_COLUMN), added)
        fields = list(source.schema)
        if fields == [each for each in self.input_schema if each in fields or not each.nullable]:
            return
        if (wider := widened(self.input_schema, source.schema, self._folder)) != self.input_schema:
            self.input_schema, self.is_widened = wider, True
        try:
            require_castable(source.schema, self.input_schema)
            for table in itertools.chain.from_iterable(job_input.read(shards)):
                conformed(table, self.input_schema)
        except ValueError as error:
            names = [file.name for file in source.files]
            shown = ", ".join(names[:_SHOWN_FILES]) + (
                f" and {len(names) - _SHOWN_FILES} more" * (len(names) > _SHOWN_FILES)
            )
            raise InputError(
                f"cannot append {shown} to {self._folder.name}, which keeps one schema: {error}. "
                f"Give the input the columns of the earlier files. {self._folder.reuse_advice}"
            ) from None

    def stamp(self, shard: int, rows: Iterable[pa.Table], retry: int) -> parts.Stamp:
        """Build a shard's footer metadata from all its input rows, which may come in any number of tables."""
        first_row = next(iter(self._input.layout.span(shard)), 0)
        digests = list(self.digests(shard, rows).values())
        return parts.Stamp(output=self._manifest.id, first_row=first_row, digests=digests, retry=retry, retried={})

    def digests(
        self, shard: int, rows: Iterable[pa.Table], unread: Collection[str] = (), schema: pa.Schema | None = None
    ) -> dict[str, str]:
        """Return a digest of a shard's rows for each input file that still exists. `rows` omits the `unread` files."""
        stored = (self._conformed(table, schema or self.input_schema) for table in rows)
        opaque = [name for name in self._input.files_of(shard) if name in self.opaque]
        whole = dict(zip(opaque, self._input.listing.file_digests(opaque), strict=True))
        return parts.row_digests(self._input.files_of(shard, unread), stored) | whole

    def commit(self, name: str, stamp: parts.Stamp, rows: Iterable[pa.Table], added: Sequence[pa.Field]) -> Summary:
        """Write an output file atomically from a stream of tables, and return the summary of its rows."""
        schema, prefix = pa.schema([*self.input_schema, *added], self.input_schema.metadata), self._manifest.prefix
        counters, stamp.answers = StepCounters.of(self._manifest), {}

        def tables() -> Iterator[pa.Table]:
            for table in (self._conformed(each, schema) for each in rows):
                counters.add(stamp.answers, table, table.select([field.name for field in added]))
                yield table

        self._folder.commit(name, lambda file: parts.write(file, tables(), schema, stamp, prefix))
        return stamp.summary

    def _widen_for_pdfs(self, pages: pa.Field, added: Sequence[pa.Field]) -> None:
        self.input_schema, self.is_widened = self.input_schema.append(pages), True
        self.stored_fields = self.stored_fields and [
            wider if (wider := each.with_type(with_pdf_spans(each.type))) in added else each
            for each in self.stored_fields
        ]

    def _conformed(self, rows: pa.Table, schema: pa.Schema) -> pa.Table:
        try:
            return conformed(rows, schema)
        except ValueError as error:
            folder = self._folder.name
            raise InputError(f"the output {folder} cannot keep its schema, since {error}; {START_OVER}") from None
