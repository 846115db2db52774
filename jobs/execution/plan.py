"""A job held against its input and output: everything that can be settled without a model or a cluster."""

import bisect
import itertools
import logging

import msgspec

from ...actors.grammar.compiler import check_constraint
from ..inputs.image_files import PATH_COLUMN
from ..inputs.source import Source
from ..media.reader import MediaReader
from ..outputs.columns import OutputColumns
from ..outputs.folder import OutputFolder
from ..spec.manifest import Provenance, manifest_of
from ..spec.rows import RowReader
from ..spec.settings import Settings

logger = logging.getLogger("rayform")


class Plan:
    """Making a plan changes nothing. A bad constraint, input or output is a ValueError."""

    def __init__(self, settings: Settings) -> None:
        task, constraint = settings.task, settings.task.sampling_params.structured_outputs
        self.unenforced = [] if constraint is None else check_constraint(constraint)
        text_columns = [] if task.params_column is None else [task.params_column]  # A struct would merge schemas.
        self.source = Source(
            settings.input, output=settings.output, text_columns=text_columns, options=settings.reading
        )
        if self.source.is_of_images and task.image_columns is None:
            task = msgspec.structs.replace(task, image_columns=(PATH_COLUMN,))
        self.settings = settings = msgspec.structs.replace(settings, task=task)
        self.rows = self.source.rows if settings.limit is None else min(settings.limit, self.source.rows)
        self.shards = range(max(1, -(-self.rows // settings.shard_rows)))  # No rows still make a file, with columns.
        schema = self.source.schema
        for warning in RowReader(task, schema).warnings(schema):
            logger.warning("%s", warning)
        self.columns = OutputColumns(task, schema, with_row_index=True)
        self.columns.refuse_clashes(schema)
        self.manifest = manifest_of(settings, self.source.files)
        self.folder = OutputFolder(settings.output)
        if any(self.folder.holds(self.source.path_of(file.name)) for file in self.source.files):
            raise ValueError(f"the input is in the output {self.folder.name}; choose another output")
        self.earlier_runs()
        self._file_ends = list(itertools.accumulate(file.rows for file in self.source.files))

    def earlier_runs(self) -> Provenance | None:
        """Those whose parts the job keeps. The answer lasts only while the job owns its folder."""
        return self.folder.earlier_runs(self.manifest, overwrite=self.settings.overwrite)

    def row_reader(self) -> RowReader:
        return RowReader(self.settings.task, self.source.schema, MediaReader(self.settings.engine, self.source.folder))

    def span(self, shard: int) -> range:
        """The shard's rows of the input."""
        start = shard * self.settings.shard_rows
        return range(start, min(start + self.settings.shard_rows, self.rows))

    def rows_in(self, shards: list[int]) -> int:
        return sum(len(self.span(shard)) for shard in shards)

    def files_of(self, shard: int) -> dict[str, range]:
        """The files that the shard's rows come from, each with the positions of its rows in the shard."""
        span, files = self.span(shard), {}
        row = span.start
        while row < span.stop:
            file = bisect.bisect_right(self._file_ends, row)
            end = min(self._file_ends[file], span.stop)
            files[self.source.files[file].name] = range(row - span.start, end - span.start)
            row = end
        return files
