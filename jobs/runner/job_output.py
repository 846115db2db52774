"""A job's output from the start of a run to its `_SUCCESS`. A crash at any step leaves it true to its manifest."""

import itertools
import logging
from collections.abc import Iterable

from ...params.errors import RunError
from ..store.audit import Audit
from ..store.manifest import Provenance, Record, Retry, job_of, retry_params
from ..store.parts import Stamp, part_name
from ..store.summary import Summary
from .plan import Plan
from .shard_writer import ShardWriter

logger = logging.getLogger("rayform")


class JobOutput:
    """The job must own its folder. Until `begin`, nothing changes there but that an untrue `_SUCCESS` goes."""

    def __init__(self, plan: Plan) -> None:
        plan.refresh()
        earlier = plan.earlier_runs()
        self.plan = plan
        self.provenance = earlier or Provenance.new()
        self.missing = list(plan.shards)
        """The shards that have no sound part."""
        self.flawed: dict[int, int] = {}
        """The parts that this run's retry has yet to go over, each with the number of samples that it runs again."""
        self.summary = Summary()
        """Of the sound parts."""
        self._retry, self._stamps = 0, dict[int, Stamp]()
        for warning in plan.input.warnings:
            logger.warning("%s", warning)
        if earlier is None:
            self.writer = ShardWriter(plan, self.provenance.id, None)
            if plan.settings.retry and not plan.settings.append:
                logger.warning("the output %s has no rows to retry, so all are run", plan.folder.name)
        else:
            audit = self._audit(plan.input.doubtful_shards())
            self.provenance.is_of_format_1 = False
            self._retry = self._join_retry(audit) if plan.settings.retry else 0
            self._take_stock(audit)
        self._valid_before = {shard: self._stamps[shard].summary.valid for shard in self.flawed}
        self._retried = sum(self.flawed.values())

    @property
    def has_work(self) -> bool:
        return bool(self.missing or self.flawed)

    def begin(self) -> None:
        self._clear_missing()
        job_input = self.plan.input
        self.provenance.appended_from, self.provenance.input_versions = (
            job_input.appended_from,
            job_input.listing.versions,
        )
        self._write_manifest()

    def check(self) -> None:
        """Once the work is done. Shards whose parts have come to harm since are missing again."""
        audit = self._audit(self.plan.input.changed_shards())
        self._take_stock(audit)
        if gone := [shard for shard in self.missing if shard not in audit.damaged]:
            logger.warning("%s%s went missing while the job ran", part_name(gone[0]), _and_others(len(gone)))
        if audit.foreign:
            logger.warning("readers of the output will also read %s, which rayform did not write", audit.foreign[0])
        self._clear_missing()

    def finish(self) -> None:
        """Writes the summary. A job that falls short is then a RunError."""
        folder, summary = self.plan.folder, self.summary
        if self.has_work:
            raise RunError(
                f"{part_name(min([*self.missing, *self.flawed]))} in {folder.name} was deleted or damaged each time "
                "that it was written; stop what does that, and run the job again"
            )
        if self._retry:
            self.provenance.retries[-1].finished = True
            self._write_manifest()
        summary.input_rows, summary.retried = self.plan.layout.input_rows, self._retried
        summary.mended = sum(self._stamps[shard].summary.valid - valid for shard, valid in self._valid_before.items())
        if shortfall := _shortfall(summary, self.plan.settings.min_valid):
            folder.mark_unfinished()
        if len(self.plan.shards) == 1:
            folder.write_dataset_card()
        folder.write_summary(summary)
        if shortfall:
            raise RunError(f"{shortfall}, most often with: {next(iter(summary.causes))}")
        folder.mark_finished()

    def _audit(self, shards_against_input: Iterable[int]) -> Audit:
        try:
            audit = Audit(self.plan, self.provenance)
        except ValueError:
            self.plan.folder.mark_unfinished()
            raise
        try:
            audit.check_against_input(shards_against_input)
        finally:
            if audit.is_incomplete:
                self.plan.folder.mark_unfinished()
        for shard, damage in sorted(audit.damaged.items()):
            logger.warning("%s %s, so its rows are run again", part_name(shard), damage)
        return audit

    def _take_stock(self, audit: Audit) -> None:
        self.missing, self.summary, self.writer = audit.missing, audit.summary(), audit.writer(self._retry)
        self._stamps = audit.stamps
        unretried = {shard: stamp for shard, stamp in sorted(audit.stamps.items()) if stamp.retry < self._retry}
        self.flawed = {shard: count for shard, stamp in unretried.items() if (count := self._retriable(stamp))}
        for shard in self.missing:
            self.plan.input.require_files(shard)
        for first, shards in itertools.groupby(self.missing, lambda at: self.plan.layout.segment_of(at).shards.start):
            if first:
                self.writer.require_fit(list(shards))

    def _join_retry(self, audit: Audit) -> int:
        """The number of the retry that this run goes on with or starts, or 0 if it would do what any run does."""
        retries, params = self.provenance.retries, retry_params(job_of(self.plan.settings))
        if retries and not retries[-1].finished and retries[-1].sampling_params == params:
            return len(retries)
        stamps, first_params = audit.stamps.values(), retry_params(self.plan.job)
        if not any(map(self._retriable, stamps)) and (not audit.missing or params == first_params):
            return 0
        is_repeat = params == (retries[-1].sampling_params if retries else first_params)
        if is_repeat and params.get("temperature") == 0 and any(stamp.summary.cut_off for stamp in stamps):
            logger.warning("at temperature 0 the same params give the same answers; raise max_tokens, or temperature")
        for name in self.plan.columns.types.keys() & {"logprobs", "prompt_logprobs"}:
            if self.plan.settings.task.output_prefix + name not in audit.writer().schema.names:
                logger.warning("the output keeps its schema, so the retry's %s are not stored", name)
        retries.append(Retry(sampling_params=params))
        return len(retries)

    def _retriable(self, stamp: Stamp) -> int:
        unreadable = len(stamp.unreadable) * self.plan.settings.task.sampling_params.n
        return stamp.summary.samples - stamp.summary.valid - unreadable

    def _write_manifest(self) -> None:
        self.plan.folder.write_manifest(Record(self.plan.job, self.plan.layout.files, self.provenance))

    def _clear_missing(self) -> None:
        if self.has_work:
            folder = self.plan.folder
            folder.mark_changing()
            folder.delete_parts(folder.finished_shards() - set(self.plan.shards).difference(self.missing))


def _shortfall(summary: Summary, min_valid: float | None) -> str | None:
    if not summary.samples or (
        summary.valid > 0 if min_valid is None else summary.valid / summary.samples >= min_valid
    ):
        return None
    if min_valid is None:
        return "every row failed" if summary.failed == summary.samples else "no row is valid"
    return (
        f"only {summary.valid:,} of {summary.samples:,} samples are valid, and min_valid is {min_valid:g}. "
        "All rows are written, and retry (--retry) runs the others again. Those fall short"
    )


def _and_others(count: int) -> str:
    return f" (and {count - 1:,} more)" if count > 1 else ""
