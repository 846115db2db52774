"""A job held against its input and output: everything that can be settled without a model or a cluster."""

import logging
from collections.abc import Sequence
from typing import Any

import msgspec
import pyarrow as pa

from ...actors.grammar.compiler import check_constraint
from ...params.errors import InputError
from ..files.paths import without_secrets
from ..media.reader import MediaReader
from ..sources.source import MissingInput, Source
from ..steps.columns import OutputColumns
from ..steps.rows import RowReader
from ..store.folder import OutputFolder
from ..store.layout import Layout
from ..store.manifest import Provenance, Record, as_first_run, differences, job_of
from ..store.parts import input_schema
from .job_adapter import JobAdapter
from .job_input import JobInput
from .settings import Settings

logger = logging.getLogger("rayform")


class Plan:
    """Making a plan changes nothing. A bad constraint, input or output is an InputError."""

    def __init__(self, settings: Settings) -> None:
        task, constraint = settings.task, settings.task.sampling_params.structured_outputs
        self.unenforced = [] if constraint is None else check_constraint(constraint)
        listing = Source(
            settings.input,
            output=settings.output,
            text_columns=[] if task.params_column is None else [task.params_column],  # A struct would merge schemas.
            image_columns=task.image_columns,
            options=settings.reading,
            scan=False,
            may_be_empty=settings.append or settings.retry,
        )
        self.settings, self.input = settings, JobInput(listing, settings)
        self.adapter = JobAdapter.find(settings.lora) if settings.lora else None
        self.folder = OutputFolder(settings.output)
        if any(self.folder.holds(listing.path_of(name)) for name in listing.versions):
            raise InputError(f"the input is in the output {self.folder.name}; choose another output")
        self.refresh()
        for warning in RowReader(self.settings.task, self.schema).warnings(self.schema):
            logger.warning("%s", warning)

    def refresh(self) -> None:
        """Reads the output's manifest again. What the plan says lasts only while the job owns its folder."""
        earlier = self.folder.record(overwrite=self.settings.overwrite)
        if earlier is not None and self.settings.append and not any(file.rows for file in earlier.files):
            earlier = None  # Files with no rows only guess their types, and no answer is lost.
        if earlier is None and not self.input.listing.versions:
            raise MissingInput(f"found no file with rows at {without_secrets(self.settings.input)}")
        self._earlier, self.settings = earlier, self._with_image_paths(earlier)
        self.job: dict[str, Any] = job_of(self.settings, self.adapter.key if self.adapter else None)
        """The manifest, without the input and the provenance."""
        if earlier is not None:
            self.job = as_first_run(self.job, earlier.job) if self.settings.retry else self.job
            if changes := differences(earlier.job, self.job):
                only_params = not differences(earlier.job, as_first_run(self.job, earlier.job))
                raise self.folder.of_another_job(changes, _RETRY_HINT * only_params)
        if changes := self.input.arrange(self.job, earlier, self.folder.finished_shards()):
            only_files = all(change.endswith((" is new", " is gone")) for change in changes)
            can_append = self.layout.rows == self.layout.input_rows
            raise self.folder.of_another_job(changes, _APPEND_HINT * (only_files and can_append))
        self.schema = self._input_schema()
        """Of the input's rows."""
        RowReader(self.settings.task, self.schema)
        self.columns = OutputColumns(self.settings.task, self.schema, with_row_index=True)
        self.columns.refuse_clashes(self.schema)

    def earlier_runs(self) -> Provenance | None:
        """Those whose parts the job keeps."""
        return None if self._earlier is None else self._earlier.provenance

    @property
    def layout(self) -> Layout:
        return self.input.layout

    @property
    def shards(self) -> range:
        return self.layout.shards

    @property
    def rows(self) -> int:
        """Those of the whole output."""
        return self.layout.rows

    @property
    def source(self) -> Source:
        """The files that came last: the whole input, unless the output was appended to."""
        return self.input.source(self.layout.segments[-1])

    @property
    def positions(self) -> Sequence[int]:
        """The rows of `source` that run."""
        return range(self.source.rows) if self.rows == self.layout.input_rows else self._sampled_positions()

    def row_reader(self, schema: pa.Schema | None = None) -> RowReader:
        media = MediaReader(self.settings.engine, self.input.listing.folder)
        return RowReader(self.settings.task, self.schema if schema is None else schema, media)

    def rows_in(self, shards: list[int]) -> int:
        return sum(len(self.layout.span(shard)) for shard in shards)

    def _sampled_positions(self) -> Sequence[int]:
        return self.layout.segments[0].rows if self.source.rows == self.layout.input_rows else ()

    def _with_image_paths(self, earlier: Record | None) -> Settings:
        task, listing = self.settings.task, self.input.listing
        default = listing.image_columns
        # With every file gone, only the manifest tells what they were.
        if earlier is not None and not listing.versions and not earlier.files[0].tail_sha256:
            default = tuple(earlier.job["task"].get("image_columns", ()))
        if task.image_columns is None and default:
            task = msgspec.structs.replace(task, image_columns=default)
        return msgspec.structs.replace(self.settings, task=task)

    def _input_schema(self) -> pa.Schema:
        """A run that brings no files need not open any to learn it."""
        brings_rows = self.shards != self.input.seen_shards
        if (self.settings.append or self.settings.retry) and not brings_rows and (stored := self.folder.schema()):
            return input_schema(stored, self.settings.task.output_prefix)
        return self.source.schema


_APPEND_HINT = "With append (--append), new files are added and those that are gone keep their rows. "
_RETRY_HINT = "Only a retry (--retry), which runs the samples that are not valid again, may have other params. "
