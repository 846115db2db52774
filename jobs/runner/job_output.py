"""Manages a job's output folder during a run, so that a crash at any point leaves it consistent with its manifest."""

import itertools
import logging
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...params.errors import InputError, RunError
from ..files.paths import recorded_folder
from ..sources.tables import take
from ..steps.generate import Generate
from ..steps.revalidation import Revalidator
from ..store.answer_counts import StepCounters
from ..store.audit import Audit
from ..store.compaction import repeated_file
from ..store.manifest import NO_CLASS, Retry
from ..store.migrations import adopt_parts
from ..store.parts import DamagedPart, Stamp, interim_name, part_name, row_groups
from ..store.stored_answers import answers_of, cells_of
from ..store.students import forget_stale
from ..store.summary import Summary
from ..store.widening import rewrite_parts
from ..store.writer import PartWriter
from .plan import Plan

logger = logging.getLogger("rayform")


class JobOutput:
    """The state of an output during one run: which shards remain, and the summary so far.

    The job must own the folder. Before `begin`, the folder's answers stay as they are, though a stale `_SUCCESS` may be
    deleted.
    """

    def __init__(self, plan: Plan) -> None:
        plan.refresh()
        self._plan, self._folder, self._manifest = plan, plan.folder, plan.manifest
        self.missing = list(plan.layout.shards)
        """The shards that have no intact file."""
        self.to_retry: dict[int, int] = {}
        """The shards that this run's retry has yet to process, each with its number of samples to run again."""
        self.next_stage = dict.fromkeys(self.missing, 0)
        """For each shard that is missing or awaits the retry, the number of the next stage that it must go through."""
        self.retry = 0
        """This run's retry number, from 1, or 0 if it is not a retry."""
        self.summary = self._latest = Summary()
        """The summary of the intact output files."""
        self._stamps: dict[int, Stamp] = {}
        for warning in plan.input.warnings:
            logger.warning("%s", warning)
        if plan.is_new:
            self.writer = PartWriter(plan.folder, plan.manifest, plan.input, None)
            if plan.settings.retry and not plan.settings.append:
                logger.warning("the output %s has no rows to retry, so all are run", plan.folder.name)
        else:
            adopt_parts(plan.manifest, plan.layout, plan.folder.finished_shards(), plan.folder.content)
            rewrite_parts(plan.folder, plan.manifest)
            audit = self._audit(
                plan.input.doubtful_shards(), reads_pages=not (plan.settings.append or plan.settings.retry)
            )
            self._require_valid_answers(audit)
            self.retry = self._join_retry(audit) if plan.settings.retry else 0
            self._update_from_audit(audit)
            self._require_new_rows()
        self._valid_before = {shard: self._stamps[shard].summary.valid for shard in self.to_retry}
        self._retried = sum(self.to_retry.values())

    def rows_to_run(self, shard: int) -> int:
        """Count a shard's rows, or in a retry its samples that are not valid."""
        return self.to_retry.get(shard) or len(self._plan.layout.span(shard))

    def begin(self) -> None:
        self._delete_stale_files(keeps_saved=not self._plan.is_new)
        job_input, manifest = self._plan.input, self._manifest
        manifest.input, manifest.appended_from = job_input.layout.files, job_input.appended_from
        # A file that has vanished is remembered until rows come, which may be its own after a compaction.
        vanished = () if job_input.layout.shards != job_input.seen_shards else job_input.vanished
        manifest.input_versions = dict.fromkeys(sorted(vanished), "") | job_input.listing.versions
        if self.writer.is_widened:
            manifest.new_schema = self.writer.schema.serialize().to_pybytes()
        if self._plan.pipeline.carried:
            manifest.input_folder = recorded_folder(job_input.listing.folder, self._folder.name)
        forget_stale(self._folder, manifest, job_input.layout)
        self._folder.write_manifest(manifest)
        rewrite_parts(self._folder, manifest)

    def check(self) -> None:
        """Recheck the files once the work is done, and queue the shards of damaged ones again."""
        audit = self._audit(self._plan.input.changed_shards())
        self._update_from_audit(audit)
        if gone := [shard for shard in self.missing if shard not in audit.damaged]:
            others = f" (and {len(gone) - 1:,} more)" * (len(gone) > 1)
            logger.warning("%s%s went missing while the job ran", part_name(gone[0]), others)
        if audit.foreign:
            logger.warning("readers of the output will also read %s, which rayform did not write", audit.foreign[0])
        self._delete_stale_files()

    def finish(self) -> None:
        """Write the summary and `_SUCCESS`. Raise RunError instead if shards are missing or too few rows are valid."""
        folder, summary, layout = self._folder, self.summary, self._plan.layout
        if self.next_stage:
            raise RunError(
                f"{part_name(min(self.next_stage))} in {folder.name} was deleted or damaged each time "
                "that it was written; stop what does that, and run the job again"
            )
        if self.retry:
            for step in self._manifest.steps.values():
                step.retries[-1].finished = True
            folder.write_manifest(self._manifest)
        summary.guarantees = [each for step in self._manifest.steps.values() for each in step.guarantees[-1:]]
        summary.input_rows, summary.retried = layout.input_rows, self._retried
        summary.mended = sum(self._stamps[shard].summary.valid - valid for shard, valid in self._valid_before.items())
        latest = [stamp.answers for shard, stamp in self._stamps.items() if shard >= layout.newest_shard > 0]
        summary.warnings = StepCounters.of(self._manifest).warnings(
            (each.answers for each in self._stamps.values()), latest
        )
        if shortfall := _shortfall(self._latest, self._plan.settings.min_valid):
            folder.mark_unfinished()
        if len(layout.shards) == 1:
            folder.write_dataset_card()
        folder.write_summary(summary)
        if shortfall:
            scope = "in the latest append, " * bool(layout.newest_shard)
            raise RunError(f"{scope}{shortfall}, most often with: {next(iter(self._latest.causes))}")
        folder.mark_finished()

    def _audit(self, shards_against_input: Iterable[int], *, reads_pages: bool = False) -> Audit:
        try:
            audit = Audit(self._folder, self._manifest, self._plan.input)
        except ValueError:
            self._folder.mark_unfinished()
            raise
        if reads_pages:
            audit.check_pages()
        if not audit.stamps.keys() >= set(self._plan.input.seen_shards):
            self._folder.mark_unfinished()
        audit.check_against_input(shards_against_input)
        for shard, damage in sorted(audit.damaged.items()):
            logger.warning("%s %s, so its rows are run again", part_name(shard), damage)
        return audit

    def _require_valid_answers(self, audit: Audit) -> None:
        """Check the stored answers of each step whose Pydantic class may have changed, and record the class."""
        plan, manifest = self._plan, self._manifest
        for name, record in manifest.steps.items():
            new, step = plan.requested.steps[name], plan.pipeline.steps[name]
            record.processors = record.processors or (None if plan.settings.retry else new.processors)
            if new.validator is not None and new.validator == record.validator:
                continue
            record.validator = None if new.validator == NO_CLASS else new.validator
            if new.validator != NO_CLASS and isinstance(step, Generate):
                revalidator = Revalidator(step)
                for file in [*map(part_name, audit.stamps), *audit.interim]:
                    self._require_accepted(file, name, step, revalidator)

    def _require_accepted(self, file: str, name: str, step: Generate, revalidator: Revalidator) -> None:
        manifest, folder = self._manifest, self._folder
        columns = dict.fromkeys([*step.columns, *self._plan.pipeline.carried[:1]])
        try:
            with folder.open(file) as stream:
                for table in row_groups(stream):
                    answers = answers_of(table, manifest, self._plan.tasks.target(name), step.answer_column)
                    own = np.flatnonzero(
                        pc.and_(answers["valid"], pc.equal(answers["answered_by"], name)).fill_null(False)
                    ).tolist()
                    rows = take(cells_of(table, manifest, columns), own)
                    for position, error in revalidator.rejections(rows, take(answers, own)):
                        row = table[f"{manifest.prefix}row_index"][own[position]]
                        raise folder.of_another_job([f"its row {row} is valid there, but now {error}"])
        except DamagedPart as damage:
            raise InputError(f"{file} in {folder.name} {damage}; delete it to have its rows run again") from None

    def _require_new_rows(self) -> None:
        """Refuse an append whose files repeat the rows of files that have vanished."""
        plan, job_input = self._plan, self._plan.input
        vanished = job_input.vanished - self.writer.opaque
        if vanished and plan.layout.shards != job_input.seen_shards and not plan.source.is_row_per_file:
            compared = set(plan.source.schema.names).difference(plan.pipeline.changed_columns)
            schema = pa.schema(field for field in self.writer.input_schema if field.name in compared)
            if schema and (
                name := repeated_file(self._folder, plan.layout, self._manifest.prefix, vanished, plan.source, schema)
            ):
                raise InputError(
                    f"cannot append to {self._folder.name}: the new files repeat the rows of {name}, which is gone, "
                    f"as after a compaction. {self._folder.reuse_advice}"
                )

    def _update_from_audit(self, audit: Audit) -> None:
        layout, pipeline = self._plan.layout, self._plan.pipeline
        self.missing, self.writer, self._stamps = audit.missing, audit.writer, audit.stamps
        self.summary, self._latest = audit.summary(), audit.summary(layout.newest_shard)
        unretried = {shard: stamp for shard, stamp in sorted(audit.stamps.items()) if stamp.retry < self.retry}
        self.to_retry = {shard: count for shard, stamp in unretried.items() if (count := self._retriable(stamp))}
        self.next_stage = dict.fromkeys(sorted([*self.missing, *self.to_retry]), 0)
        for stage, shard in itertools.product(pipeline.stages[:-1], self.next_stage):
            stamp = audit.interim.get(interim_name(shard, stage.number))
            if stamp and (stamp.retry, stamp.done) == (self.retry, pipeline.done_after(stage)):
                self.next_stage[shard] = stage.number + 1
        unread = [shard for shard in self.missing if not self.next_stage[shard]]
        for shard in unread:
            self._plan.input.require_files(shard)
        for first, shards in itertools.groupby(unread, lambda shard: layout.segment_of(shard).shards.start):
            if first:
                self.writer.require_fit(list(shards), pipeline.fields)

    def _join_retry(self, audit: Audit) -> int:
        """Resume or start a retry in the manifest, and return its number, or 0 if there is nothing to retry."""
        steps, retries = list(self._manifest.steps.values()), self._manifest.first.retries
        params = [step.retry_params() for step in self._plan.requested.steps.values()]
        last = [step.retries[-1].sampling_params if retries else step.retry_params() for step in steps]
        if retries and not retries[-1].finished and last == params:
            return len(retries)
        stamps, is_as_first = audit.stamps.values(), params == [step.retry_params() for step in steps]
        if not any(map(self._retriable, stamps)) and (not audit.missing or is_as_first):
            return 0
        is_greedy = all(each.get("temperature") == 0 for each in params)
        if last == params and is_greedy and any(stamp.summary.cut_off for stamp in stamps):
            logger.warning("at temperature 0 the same params give the same answers; raise max_tokens, or temperature")
        for name in ("logprobs", "prompt_logprobs"):
            if any(name in new and name not in old.retry_params() for new, old in zip(params, steps, strict=True)):
                logger.warning("the output keeps its schema, so the retry's %s are not stored", name)
        for step, own in zip(steps, params, strict=True):
            step.retries = [*step.retries, Retry(sampling_params=own)]
        return len(retries) + 1

    def _retriable(self, stamp: Stamp) -> int:
        unreadable = len(stamp.unreadable) * self._plan.tasks.first.sampling_params.n
        return stamp.summary.samples - stamp.summary.valid - unreadable

    def _delete_stale_files(self, *, keeps_saved: bool = True) -> None:
        folder, stale = self._folder, list[str]()
        if self.next_stage:
            folder.mark_changing()
            intact = set(self._plan.layout.shards).difference(self.missing)
            stale += map(part_name, sorted(folder.finished_shards() - intact))
        for shard, names in folder.saved_files().items():
            stale += () if keeps_saved and shard in self.next_stage else names
        in_use = {interim_name(shard, stage - 1) for shard, stage in self.next_stage.items() if stage}
        for name in [*stale, *(name for name in folder.interim_files() if name not in in_use)]:
            folder.delete(name)


def _shortfall(summary: Summary, min_valid: float | None) -> str | None:
    if not summary.samples or (
        summary.valid > 0 if min_valid is None else summary.valid / summary.samples >= min_valid
    ):
        return None
    if min_valid is None:
        return "every row failed" if summary.failed == summary.samples else "no row is valid"
    return (
        f"only {summary.valid:,} of {summary.samples:,} samples are valid, and min_valid is {min_valid:g}. "
        "All rows are written, and retry (--retry) runs the others again. They are not valid"
    )
