"""Runs a job's missing shards on Ray Data, and marks its end."""

import logging
import math
import pickle
import time
from collections.abc import Generator
from contextlib import closing

import msgspec
import pyarrow as pa
import ray.data
from ray.exceptions import RayError

from ...actors.worker import EngineFactory
from ...cluster.client import Client
from ...cluster.deployment import Deployment
from ...cluster.runtime.connection import cause_of
from ..outputs.summary import Summary
from .job_output import JobOutput
from .one_model import pinned_engine, record_model, require_model, require_same_local_model
from .plan import Plan
from .progress import Progress
from .quiet import quiet, without_false_alarm
from .shard_stage import ShardReport, ShardStage
from .stage_actor import map_here

logger = logging.getLogger("rayform")

HOPELESS_REQUESTS = 500
"""A new job stops once its first shards have sent this many rows to the engines, and all have failed."""
MAX_OPEN_SHARDS = 128
MAX_PASSES = 3
"""Parts that are lost or damaged while the job runs are run again, but not for ever."""


def run(plan: Plan, *, use_tqdm: bool, engine_factory: EngineFactory | None = None) -> Summary:
    """`engine_factory` is for tests."""
    started = time.monotonic()
    has_work = plan.settings.overwrite or not plan.folder.finished_shards().issuperset(plan.shards)
    if has_work and plan.rows and engine_factory is None:
        require_model(plan)
    with plan.folder.owned():
        output = JobOutput(plan)
        resumed_rows = output.summary.rows
        require_same_local_model(output)
        if not plan.rows or not output.missing:
            output.begin()
            if output.missing:
                output.writer.write(0, output.writer.stamp(0, []), [plan.source.schema.empty_table()], [])
            output.check()
        else:
            _run_missing(output, use_tqdm, engine_factory)
        output.finish()
    return msgspec.structs.replace(output.summary, resumed_rows=resumed_rows, seconds=time.monotonic() - started)


def _run_missing(output: JobOutput, use_tqdm: bool, engine_factory: EngineFactory | None) -> None:
    plan, rows = output.plan, output.plan.rows_in(output.missing)
    if finished := len(plan.shards) - len(output.missing):
        logger.info("resuming: %d of %d shards are finished", finished, len(plan.shards))
    logger.info("starting %s for %s rows", plan.settings.engine.model, f"{rows:,}")
    with Deployment(pinned_engine(plan, output.provenance), engine_factory) as deployment:
        record_model(output, deployment.client.model_identity(expected=rows))
        output.begin()  # Earlier answers are deleted only once an engine runs, so a mistake in its settings loses none.
        for _ in range(MAX_PASSES):
            _run_shards(deployment.client, output, use_tqdm)
            output.check()
            if not output.missing:
                return


def _run_shards(client: Client, output: JobOutput, use_tqdm: bool) -> None:
    plan, summary = output.plan, msgspec.structs.replace(output.summary, resumed_rows=output.summary.rows)
    with quiet("ray.data"), closing(_reports(client, output)) as reports:
        with without_false_alarm():
            next(reports)
        with Progress(client.stats, plan.rows, summary.rows, shown=use_tqdm) as progress:
            requests = 0
            for report in reports:
                summary.add(report.summary)
                progress.shard_committed(report.summary.rows, report.requests)
                requests += report.requests
                if requests >= HOPELESS_REQUESTS and summary.rows < plan.rows:
                    _stop_if_hopeless(summary)


def _stop_if_hopeless(summary: Summary) -> None:
    if summary.failed == summary.samples and not summary.resumed_rows:
        raise RuntimeError(
            f"the first {summary.rows:,} rows all failed, most often with: {next(iter(summary.causes))}. "
            "To go on regardless, run the job again"
        )


def _reports(client: Client, output: JobOutput) -> Generator[ShardReport, None, None]:
    plan, shards = output.plan, [None, *output.missing]
    # Enough shards to fill every engine twice, one more whose last rows linger, and one being written.
    rows_at_once = 2 * plan.settings.engine.max_num_seqs * plan.settings.engine.replica_range[1]
    open_shards = min(math.ceil(rows_at_once / plan.settings.shard_rows) + 2, MAX_OPEN_SHARDS)
    numbers = ray.data.from_items([{"shard": shard} for shard in shards], override_num_blocks=len(shards))
    arguments = client, plan, output.writer, output.missing, output.provenance.started_at
    dataset = map_here(numbers, ShardStage, arguments, calls_at_once=open_shards, batch_size=None)
    dataset.context.enable_progress_bars = False
    dataset.context.execution_options.preserve_order = True  # So an error ends the job only after the shards before it.
    try:
        for block in dataset.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            for outcome in map(pickle.loads, pa.table(block)["outcome"].to_pylist()):
                if isinstance(outcome, Exception):
                    raise outcome
                yield outcome
    except RayError as error:
        raise RuntimeError(f"the job's Ray Data stage failed: {cause_of(error)}") from error
