"""A job checked against its input and output: everything that can be settled without a model or a cluster."""

import functools
import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa

from ...actors.engine.models.identity import ModelIdentity
from ...params.config import EngineConfig
from ...params.errors import InputError
from ..files.paths import without_secrets
from ..sources.documents import is_pdf_name
from ..sources.options import ReadOptions
from ..sources.sampling import sample_positions
from ..sources.source import MissingInput, Source
from ..sources.tables import Digest
from ..steps.binding import bind, choose_defaults, needed_columns
from ..steps.pipeline import Pipeline
from ..steps.step import Batch, Context, RowKey
from ..steps.task import TaskConfig
from ..store.folder import OutputFolder
from ..store.inputs import JobInput
from ..store.layout import PARSED_SHARD_ROWS, ShardLayout, default_shard_rows
from ..store.manifest import Manifest, StepRecord
from ..store.migrations import added_reading, restrict_input
from ..store.parts import input_schema
from .job_adapter import JobAdapter
from .settings import Settings

logger = logging.getLogger("rayform")

_APPEND_HINT = "With append (--append), new files are added and those that are gone keep their rows. "
_RETRY_HINT = "Only a retry (--retry), which runs the samples that are not valid again, may have other params. "


class Plan:
    """A job's settings, checked against its input and output without writing anything. Bad ones raise InputError."""

    def __init__(self, settings: Settings) -> None:
        tasks = settings.steps.tasks.values()
        self.settings, earlier = settings, None
        with suppress(InputError, OSError):  # It is raised again below, after any error of the input.
            earlier = OutputFolder(settings.output).manifest(overwrite=settings.overwrite)
        self._added_reading = added_reading(earlier, self._listing) if earlier else {}
        self._reading = (earlier.lasting_reading if earlier else {}) | self._added_reading
        self._reading |= msgspec.to_builtins(settings.reading)
        listing = self._listing(self._reading)
        if listing.table_version is not None:
            self._pin_table(listing.table_version)
        self.input = JobInput(listing, append=settings.append, retry=settings.retry)
        self.adapters = {lora: JobAdapter.find(lora) for lora in {task.lora for task in tasks} if lora}
        self.folder = OutputFolder(settings.output)
        if any(self.folder.holds(listing.path_of(name)) for name in listing.versions):
            raise InputError(f"the input is in the output {self.folder.name}; choose another output")
        if settings.reuse is not None:
            self._require_reusable(OutputFolder(settings.reuse))
        self.refresh()
        for warning in self.pipeline.warnings:
            logger.warning("%s", warning)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "pipeline"}

    def refresh(self) -> None:
        """Reread the output's manifest and update the plan. The result is reliable only while the job owns the
        folder.
        """
        earlier = self.folder.manifest(overwrite=self.settings.overwrite)
        if earlier is not None and not self.folder.finished_shards() and not self.folder.interim_files():
            # Resume from a few saved requests if the job is unchanged. Otherwise start anew instead of refusing it.
            with suppress(InputError):
                self._follow(earlier)
                if [file.name for file in self.layout.segments[0].files] == list(self.input.listing.versions):
                    return
            earlier = None
        self._follow(earlier)

    def _require_reusable(self, earlier: OutputFolder) -> None:
        if self.folder.is_same_as(earlier):
            raise InputError(
                "reuse names the job's own output, which is resumed anyway; to write a new one, set another output"
            )
        if not earlier.exists():
            raise MissingInput(f"reuse names {earlier.name}, which is not the output of a job")

    def _follow(self, earlier: Manifest | None) -> None:
        settings = self.settings
        if earlier is not None and settings.append and not any(file.rows for file in earlier.input):
            earlier = None  # Files with no rows only guess their types, and no answer is lost.
        if earlier is not None:
            restrict_input(earlier, self.input.listing)
        if earlier is None and not self.input.listing.versions:
            raise MissingInput(f"found no file with rows at {without_secrets(settings.input)}")
        if earlier is not None:
            earlier.reading |= self._added_reading
        recorded = {} if earlier is None else earlier.steps
        tasks = {name: self._with_images(task, recorded.get(name)) for name, task in settings.steps.tasks.items()}
        for name in tasks.keys() & recorded.keys():
            tasks[name] = msgspec.structs.replace(
                tasks[name], engine=tasks[name].engine.resuming(recorded[name].engine)
            )
        self.tasks = settings.steps.replace(tasks)
        self.requested = Manifest.new(
            steps={name: self._record(task, recorded.get(name)) for name, task in tasks.items()},
            has_named_steps=self.tasks.is_named,
            limit=settings.limit,
            sample_rows=settings.sample_rows,
            shard_rows=settings.shard_rows or (earlier.shard_rows if earlier else self._default_shard_rows()),
            reading=self._reading,
        )
        """The job as this run describes it. A retry's params may differ from the manifest's."""
        self.manifest, self.is_new = earlier or self.requested, earlier is None
        if changes := self.manifest.differences(self.requested, is_retry=settings.retry):
            only_params = not self.manifest.differences(self.requested, is_retry=True)
            raise self.folder.of_another_job(changes, _RETRY_HINT * only_params)
        if changes := self.input.arrange(self.manifest, self.folder):
            only_files = all(change.endswith((" is new", " is gone")) for change in changes)
            can_append = self.layout.rows == self.layout.input_rows
            raise self.folder.of_another_job(changes, _APPEND_HINT * (only_files and can_append))
        self.schema = self._input_schema()
        """The schema of the input's rows."""
        vars(self).pop("pipeline", None)

    @functools.cached_property
    def pipeline(self) -> Pipeline:
        """The job's steps, bound as they would be for a new output folder."""
        return self.bind(None)

    def bind(self, stored: Sequence[pa.Field] | None) -> Pipeline:
        """Bind the steps with the manifest's defaults and fitted state, to write the `stored` columns if given."""
        folder, now = self.input.listing.folder, self.manifest.started_at
        has_pdfs = any(is_pdf_name(file.name) and not file.tail_sha256 for file in self.layout.files)
        context = functools.partial(Context, has_pdfs=has_pdfs)
        contexts = {
            name: context(self.engine_of(name), folder, now, self.requested.steps[name].defaults, step.task_state)
            for name, step in self.manifest.steps.items()
        }
        return bind(self.tasks, self.schema, contexts, stored)

    def draw_sample(self, pipeline: Pipeline) -> Batch:
        """Read the random rows that the steps are fitted to, and record their digest in the manifest."""
        source = self.source
        positions = sample_positions(source.rows, pipeline.sample_rows, self.tasks.first.sampling_params.seed)
        [pieces] = source.read_in_pieces([positions], keep=True)
        names = [name for name in source.row_schema.names if name in (*pipeline.columns, *pipeline.carried)]
        rows = pa.concat_tables(table.select(names) for table in (source.row_schema.empty_table(), *pieces))
        readable = [place for place, row in enumerate(positions) if row not in source.faults]
        sample = Batch(rows, list(map(RowKey, positions))).take(readable)
        if pipeline.sample_rows:
            (digest := Digest()).add(sample.rows)
            self.manifest.sample_digest = str(digest)
        return sample

    def engine_of(self, step: str) -> EngineConfig:
        """Return a step's engine config, pinned to the model commit that the manifest records, if any."""
        engine, identity = self.tasks.tasks[step].engine, self.manifest.steps[step].model_identity
        return engine if identity is None else msgspec.convert(identity, ModelIdentity).pin(engine)

    @property
    def layout(self) -> ShardLayout:
        return self.input.layout

    @property
    def source(self) -> Source:
        """The latest segment's input files: the whole input, unless the output was appended to."""
        return self.input.source(self.layout.segments[-1])

    @property
    def positions(self) -> Sequence[int]:
        """The positions in `source` of the rows that run, after `limit` and `sample_rows`."""
        if self.layout.rows == self.layout.input_rows:
            return range(self.source.rows)
        return self.layout.segments[0].rows if self.source.rows == self.layout.input_rows else ()

    def _default_shard_rows(self) -> int:
        source = self.input.open(self.input.listing.versions)
        return PARSED_SHARD_ROWS if source.needs_parsing else default_shard_rows(source.files)

    def _listing(self, reading: dict[str, Any]) -> Source:
        settings, tasks = self.settings, self.settings.steps.tasks.values()
        image_columns = [task.image_columns for task in tasks if task.image_columns is not None]
        return Source(
            settings.input,
            output=settings.output,
            reuse=settings.reuse,
            text_columns=[task.params_column for task in tasks if task.params_column],  # A struct would merge schemas.
            needed_columns=needed_columns(settings.steps),
            image_columns=[name for names in image_columns for name in names] if image_columns else None,
            options=ReadOptions(**reading),
            scan=False,
            may_be_empty=settings.append or settings.retry,
        )

    def _pin_table(self, version: int) -> None:
        """Record the version at which a Delta or Iceberg table is read, so that every later run reads the same."""
        output = without_secrets(self.settings.output)
        advice = f"To answer the table's current rows, run the job with --output NEW --reuse {shlex.quote(output)}"
        if self.settings.append:
            raise InputError(f"append does not apply to a table, whose rows may be updated or deleted. {advice}")
        if "input_version" in self._reading and self.settings.reading.input_version is None:
            logger.warning("reading version %d of the table, at which the output began. %s", version, advice)
        self._reading["input_version"] = version

    def _record(self, task: TaskConfig, earlier: StepRecord | None) -> StepRecord:
        defaults = choose_defaults(task, None if earlier is None else earlier.defaults)
        return StepRecord.of(task, self.adapters[task.lora].key if task.lora else None, defaults)

    def _with_images(self, task: TaskConfig, earlier: StepRecord | None) -> TaskConfig:
        default = self.input.listing.image_columns
        if earlier is not None and not self.input.listing.versions:  # Only the manifest tells what the files were.
            default = tuple(name for name in earlier.task.get("image_columns", ()) if name == "path")
        return msgspec.structs.replace(task, image_columns=default) if default and task.image_columns is None else task

    def _input_schema(self) -> pa.Schema:
        """Return the input's schema. An append or retry with no new files takes it from the output, opening no
        input.
        """
        brings_rows = self.layout.shards != self.input.seen_shards
        if (self.settings.append or self.settings.retry) and not brings_rows and (stored := self.folder.schema()):
            return input_schema(stored, self.manifest.prefix)
        return self.source.schema
