"""Runs a job's missing shards on Ray Data, and marks its end."""

import logging
import math
import os
import pickle
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import msgspec
import pyarrow as pa
import ray.data
from ray.exceptions import RayError

from ...actors.worker import EngineFactory
from ...cluster.client import Client
from ...cluster.deployment import Deployment
from ...cluster.runtime.connection import cause_of
from ...params.config import EngineConfig
from ..outputs.summary import COUNTED_COLUMNS, Summary
from .plan import Plan
from .progress import Progress
from .quiet import quiet, without_false_alarm
from .shard_stage import ShardReport, ShardStage
from .stage_actor import map_here

logger = logging.getLogger("rayform")

HOPELESS_REQUESTS = 500
"""A new job stops once its first shards have sent this many rows to the engines, and all have failed."""
MAX_OPEN_SHARDS = 128


def run(plan: Plan, *, use_tqdm: bool, engine_factory: EngineFactory | None = None) -> Summary:
    """`engine_factory` is for tests."""
    started = time.monotonic()
    folder, overwrite = plan.folder, plan.settings.overwrite
    finished = set() if overwrite else folder.finished_shards().intersection(plan.shards)
    missing = [shard for shard in plan.shards if shard not in finished]
    if missing and plan.rows and engine_factory is None:
        _require_model(plan)
    summary = _summary_of(plan, sorted(finished))
    # Earlier answers are deleted only once an engine runs, so that a mistake in its settings loses none.
    replaces_answers = overwrite and plan.rows and folder.finished_shards()
    if not replaces_answers:
        folder.begin(plan.manifest, overwrite=overwrite)
    if not plan.rows:
        folder.write_shard(0, plan.columns.append(plan.source.schema.empty_table(), []))
    elif missing:
        if finished:
            logger.info("resuming: %d of %d shards are finished", len(finished), len(plan.shards))
        logger.info("starting %s for %s rows", plan.settings.engine.model, f"{plan.rows - summary.rows:,}")
        engine = _with_a_replica(plan.settings.engine) if replaces_answers else plan.settings.engine
        with Deployment(engine, engine_factory) as deployment:
            if replaces_answers:
                folder.begin(plan.manifest, overwrite=True)
            _run_shards(deployment.client, plan, missing, summary, use_tqdm)
    if summary.samples and summary.failed == summary.samples:
        raise RuntimeError(f"every row failed, most often with: {next(iter(summary.causes))}")
    folder.mark_finished()
    summary.seconds = time.monotonic() - started
    return summary


def _require_model(plan: Plan) -> None:
    """So that a misspelt name need not wait for Ray. On a cluster, only the workers may have the model."""
    if not ray.is_initialized() and os.environ.get("RAY_ADDRESS", "") in ("", "local"):
        from ...actors.engine.models.checkpoint import Checkpoint

        Checkpoint(plan.settings.engine)


def _with_a_replica(engine: EngineConfig) -> EngineConfig:
    """A deployment waits only for its minimum of replicas, which may be none."""
    least, most = engine.replica_range
    return msgspec.structs.replace(engine, replicas=(max(least, 1), most))


def _summary_of(plan: Plan, shards: list[int]) -> Summary:
    prefix = plan.settings.task.output_prefix
    columns = [prefix + name for name in COUNTED_COLUMNS]
    summary = Summary()
    with ThreadPoolExecutor(8) as threads:
        for part in threads.map(lambda shard: Summary.of_shard(plan.folder.read_shard(shard, columns), prefix), shards):
            summary.add(part)
    summary.resumed_rows = summary.rows
    return summary


def _run_shards(client: Client, plan: Plan, shards: list[int], summary: Summary, use_tqdm: bool) -> None:
    with quiet("ray.data"), closing(_reports(client, plan, [None, *shards])) as reports:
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


def _reports(client: Client, plan: Plan, shards: list[int | None]) -> Generator[ShardReport, None, None]:
    # Enough shards to fill every engine twice, one more whose last rows linger, and one being written.
    rows_at_once = 2 * plan.settings.engine.max_num_seqs * plan.settings.engine.replica_range[1]
    open_shards = min(math.ceil(rows_at_once / plan.settings.shard_rows) + 2, MAX_OPEN_SHARDS)
    numbers = ray.data.from_items([{"shard": shard} for shard in shards], override_num_blocks=len(shards))
    dataset = map_here(numbers, ShardStage, (client, plan), calls_at_once=open_shards, batch_size=None)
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
