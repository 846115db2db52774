"""Runs a job: takes its missing shards, and those of a retry, through each stage, and then marks the output done."""

import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import replace

import msgspec

from ...actors.worker import EngineFactory
from ...cluster.client import Client
from ...params.errors import RunError
from ..steps.pipeline import Stage
from ..store.parts import part_name
from ..store.summary import Summary
from .job_output import JobOutput
from .models import Models
from .plan import Plan
from .pool import Pool, on_ray_data
from .progress import Progress
from .reuse import NeedsModel, NoEngines, Reuse
from .shards import Assignment, ShardRunner

logger = logging.getLogger("rayform")

HOPELESS_ROWS = 500
"""A new job stops once its first shards have sent this many rows to the engines, and all have failed."""
MAX_PASSES = 3
"""How many passes a run makes over its shards, to remake output files that were lost or damaged meanwhile."""


def run(
    plan: Plan,
    *,
    use_tqdm: bool,
    client: Client | Mapping[str, Client] | None = None,
    engine_factory: EngineFactory | None = None,
    pool: Pool = on_ray_data,
) -> Summary:
    """Run the rows that the job's output lacks, and return the summary of the whole output.

    Args:
        plan: The job.
        use_tqdm: Whether to show progress.
        client: That of engines which are up already: one for all steps, or one for some steps by their names.
        engine_factory: Makes the engines, in place of the real ones.
        pool: Runs a stage's shards.
    """
    started, folder = time.monotonic(), plan.folder
    lent = client if isinstance(client, Mapping) else dict.fromkeys(plan.tasks.tasks, client) if client else {}
    models = Models(plan, lent, engine_factory)
    lacks_files = plan.settings.overwrite or not folder.finished_shards().issuperset(plan.layout.shards)
    if lacks_files and plan.layout.rows:
        models.look_up()
    with folder.owned():
        output = JobOutput(plan)
        resumed_rows = output.summary.rows
        models.require_same_folders(is_finished=not output.missing)
        if plan.layout.rows and output.next_stage:
            with models:
                _Run(plan, output, models, pool, use_tqdm).finish_shards()
        else:
            output.begin()
            if output.missing:
                output.writer.commit(part_name(0), output.writer.stamp(0, [], 0), [], plan.pipeline.fields)
            output.check()
        output.summary.resumed_rows, output.summary.seconds = resumed_rows, time.monotonic() - started
        output.finish()
    return output.summary


class _Run:
    def __init__(self, plan: Plan, output: JobOutput, models: Models, pool: Pool, use_tqdm: bool) -> None:
        self._plan, self._output, self._models, self._pool, self._use_tqdm = plan, output, models, pool, use_tqdm
        self._rows = sum(map(output.rows_to_run, output.next_stage))
        self._fallbacks: dict[str, None] = {}
        self._reuse = Reuse(plan) if plan.settings.reuse and output.missing else None

    def finish_shards(self) -> None:
        plan, output, stages = self._plan, self._output, self._plan.pipeline.stages
        is_trial = plan.layout.rows < plan.layout.input_rows and not output.to_retry
        self._announce()
        # Earlier answers are deleted only once an engine runs, so a mistake in its settings loses none.
        start = self._models.identify if self._reuse else self._models.client
        start(stages[min(output.next_stage.values())], self._rows)
        if plan.is_new:
            self._fit()
        output.begin()
        passes: list[float] = []
        while output.next_stage and len(passes) < MAX_PASSES:
            passes.append(sum(map(self._run_stage, stages)))
            output.check()
        output.summary.fallbacks = list(self._fallbacks)
        if is_trial and not output.summary.reused_rows:
            output.summary.estimated_seconds = passes[0] * plan.layout.input_rows / self._rows

    def _announce(self) -> None:
        layout, seen = self._plan.layout, self._plan.input.seen_shards
        if unfinished := sum(shard in seen for shard in self._output.missing):
            logger.info("resuming: %d of %d shards are finished", len(seen) - unfinished, len(seen))
        if seen and seen != layout.shards:
            files = len(layout.segments[-1].files)
            logger.info("appending %s new file%s", f"{files:,}", "s" * (files != 1))
        if self._output.to_retry:
            logger.info("retrying the samples that are not valid: %s", f"{sum(self._output.to_retry.values()):,}")

    def _fit(self) -> None:
        """Fit the steps to a sample of the whole input, so that a trial gives the answers of the whole job."""
        plan = self._plan
        pipeline = plan.bind(None)  # Its models may have been pinned since the plan was made.
        sample = plan.draw_sample(pipeline)
        if pipeline.sample_rows and self._reuse:
            for stage in pipeline.stages:
                self._models.identify(stage, self._rows)
            if self._reuse.adopt_fit():
                return
        for name, state in pipeline.fit(sample, lambda stage: self._models.client(stage, self._rows)).items():
            plan.manifest.steps[name].task_state = state

    def _run_stage(self, stage: Stage) -> float:
        """Run the shards that are waiting at this stage, and return the seconds that took, not counting start-up."""
        plan, output, pipeline = self._plan, self._output, self._plan.pipeline
        if not (shards := [shard for shard, number in output.next_stage.items() if number == stage.number]):
            return 0
        rows = sum(map(output.rows_to_run, shards))
        assignment = Assignment(
            plan, output.writer, stage.number, shards, frozenset(output.to_retry), output.retry, rows
        )
        if self._reuse is None:
            return self._run_shards(stage, assignment)
        with ExitStack() as stack:
            self._models.identify(stage, rows)
            plan.folder.write_manifest(plan.manifest)  # It now has this stage's model.
            assignment = replace(assignment, earlier=self._reuse.load(pipeline, stage.names, stack))
            if left := self._copy_shards(stage, assignment):
                return self._run_shards(
                    stage, replace(assignment, shards=left, rows=sum(map(output.rows_to_run, left)))
                )
        return 0

    def _copy_shards(self, stage: Stage, assignment: Assignment) -> list[int]:
        """Write shards from reused answers alone, in this process, until one needs the model. Return those that
        remain.
        """
        if not self._plan.pipeline.students.keys().isdisjoint(stage.names):
            return assignment.shards  # A student is tested on all the shards of a run, before any is written.
        run_shard = ShardRunner(NoEngines(), assignment)
        for place, shard in enumerate(assignment.shards):
            try:
                run_shard(shard)
            except NeedsModel:
                return assignment.shards[place:]
            self._output.next_stage[shard] += stage != self._plan.pipeline.stages[-1]
        return []

    def _run_shards(self, stage: Stage, assignment: Assignment) -> float:
        plan, output, pipeline = self._plan, self._output, self._plan.pipeline
        rows, is_last = assignment.rows, stage == pipeline.stages[-1]
        client = self._models.client(stage, rows)
        if len(pipeline.stages) > 1:
            logger.info("stage %d of %d: %s", stage.number + 1, len(pipeline.stages), ", ".join(stage.names))
            plan.folder.write_manifest(plan.manifest)  # It now has this stage's model.
        summary = msgspec.structs.replace(output.summary, resumed_rows=output.summary.rows)
        # With append or retry, the earlier rows would fill the bar from the start.
        done = 0 if plan.settings.append or plan.settings.retry else plan.layout.rows - rows
        per_row = 0 if any(plan.tasks.tasks[name].chunk_tokens for name in stage.names) else len(stage.names)
        with ExitStack() as stack:
            teaching_seconds = 0.0
            if not pipeline.students.keys().isdisjoint(stage.names):
                from .students import ready_students  # It loads SciPy.

                started, per_row = time.monotonic(), 0
                students = ready_students(plan, stage, set(assignment.shards) - assignment.to_retry, client, stack)
                assignment = replace(assignment, students=students)
                teaching_seconds = time.monotonic() - started
            reports = stack.enter_context(closing(self._pool(client, pipeline.task_of(stage).engine, assignment)))
            next(reports)
            started, sent = time.monotonic() - teaching_seconds, 0
            with Progress(client.stats, done + rows, done, shown=self._use_tqdm, per_row=per_row) as bar:
                for report in filter(None, reports):
                    output.next_stage[report.shard] += not is_last
                    summary.add(report.summary)
                    bar.shard_committed(output.rows_to_run(report.shard), report.requests)
                    sent += min(report.requests, report.summary.rows)
                    if sent >= HOPELESS_ROWS and summary.rows < plan.layout.rows and plan.settings.min_valid is None:
                        _stop_if_hopeless(summary)
                seconds = time.monotonic() - started
        self._fallbacks |= dict.fromkeys(client.stats().fallbacks)
        return seconds


def _stop_if_hopeless(summary: Summary) -> None:
    if summary.failed == summary.samples and not summary.resumed_rows:
        raise RunError(
            f"the first {summary.rows:,} rows all failed, most often with: {next(iter(summary.causes))}. "
            "To go on regardless, run the job again"
        )
