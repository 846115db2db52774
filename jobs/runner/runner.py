"""Runs a job's missing shards and its retry on Ray Data, and marks its end."""

import logging
import math
import pickle
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from itertools import chain

import msgspec
import pyarrow as pa
import ray.data
from ray.exceptions import RayError

from ...actors.worker import EngineFactory
from ...cluster.client import Client
from ...cluster.deployment import Deployment
from ...cluster.runtime.connection import cause_of
from ...params.errors import RunError
from ..sources.sampling import sample_positions
from ..steps.answering import CALIBRATION_ROWS, Answerer, Row
from ..store.summary import Summary
from .job_output import JobOutput
from .one_model import pinned_engine, record_model, require_model, require_same_local_model
from .plan import Plan
from .progress import Progress
from .quiet import quiet, without_false_alarm
from .shard_stage import ShardReport, ShardStage, first_requests
from .stage_actor import map_here

logger = logging.getLogger("rayform")

HOPELESS_REQUESTS = 500
"""A new job stops once its first shards have sent this many rows to the engines, and all have failed."""
MAX_OPEN_SHARDS = 128
MAX_PASSES = 3
"""Parts that are lost or damaged while the job runs are run again, but not for ever."""


def run(
    plan: Plan, *, use_tqdm: bool, engine_factory: EngineFactory | None = None, client: Client | None = None
) -> Summary:
    """`client` is that of engines that are up already, and `engine_factory` is for tests."""
    started, settings = time.monotonic(), plan.settings
    lacks_parts = settings.overwrite or not plan.folder.finished_shards().issuperset(plan.shards)
    context = require_model(plan) if lacks_parts and plan.rows and engine_factory is None and client is None else None
    with plan.folder.owned():
        output = JobOutput(plan)
        resumed_rows = output.summary.rows
        require_same_local_model(output)
        output.provenance.context = context or output.provenance.context
        if not plan.rows or not output.has_work:
            output.begin()
            if output.missing:
                output.writer.write(0, output.writer.stamp(0, []), [plan.schema.empty_table()], [])
            output.check()
        else:
            _announce(output, is_started=client is not None)
            with ExitStack() as stack:
                _work(client or stack.enter_context(_deployment(output, engine_factory)).client, output, use_tqdm)
        output.summary.resumed_rows, output.summary.seconds = resumed_rows, time.monotonic() - started
        output.finish()
    return output.summary


def _deployment(output: JobOutput, engine_factory: EngineFactory | None) -> Deployment:
    engine, adapter = pinned_engine(output.plan, output.provenance), output.plan.adapter
    return Deployment(adapter.with_slot(engine) if adapter else engine, engine_factory)


def _announce(output: JobOutput, *, is_started: bool) -> None:
    plan, seen = output.plan, output.plan.input.seen_shards
    if unfinished := sum(shard in seen for shard in output.missing):
        logger.info("resuming: %d of %d shards are finished", len(seen) - unfinished, len(seen))
    if seen and seen != plan.shards:
        files = len(plan.layout.segments[-1].files)
        logger.info("appending %s new file%s", f"{files:,}", "s" * (files != 1))
    if output.flawed:
        logger.info("retrying the samples that are not valid: %s", f"{sum(output.flawed.values()):,}")
    if not is_started:
        logger.info("starting %s for %s rows", plan.settings.engine.model, f"{_rows_to_run(output):,}")


def _work(client: Client, output: JobOutput, use_tqdm: bool) -> None:
    plan, provenance, rows = output.plan, output.provenance, _rows_to_run(output)
    is_trial = plan.rows < plan.layout.input_rows and not output.flawed
    record_model(output, client.model_identity(expected=rows))
    client = plan.adapter.attach(client) if plan.adapter else client
    if plan.earlier_runs() is None:
        answerer = Answerer(client, pinned_engine(plan, provenance), plan.settings.task)
        provenance.task_state = answerer.settle(_calibration_sample(plan, provenance.started_at))
    output.begin()  # Earlier answers are deleted only once an engine runs, so a mistake in its settings loses none.
    seconds: list[float] = []
    while output.has_work and len(seconds) < MAX_PASSES:
        seconds.append(_run_shards(client, output, use_tqdm))
        output.check()
    output.summary.fallbacks = client.stats().fallbacks
    if is_trial:
        output.summary.estimated_seconds = seconds[0] * plan.layout.input_rows / rows


def _calibration_sample(plan: Plan, now: str) -> Iterator[Row]:
    """Of the whole input, so that a trial with `limit` or `sample_rows` gives the answers of the whole job."""
    source = plan.source
    positions = sample_positions(source.rows, CALIBRATION_ROWS, plan.settings.task.sampling_params.seed)
    [tables] = source.read_in_pieces([positions])
    rows = chain.from_iterable(map(plan.row_reader().requests, tables))
    yield from first_requests(plan, rows, positions, dict(source.faults), now)


def _shards_to_run(output: JobOutput) -> list[int]:
    return sorted([*output.missing, *output.flawed])


def _rows_to_run(output: JobOutput) -> int:
    """A sample that is retried counts as one."""
    return output.plan.rows_in(output.missing) + sum(output.flawed.values())


def _run_shards(client: Client, output: JobOutput, use_tqdm: bool) -> float:
    """Returns the seconds that the rows took, without the start of the stage."""
    plan, settings = output.plan, output.plan.settings
    summary = msgspec.structs.replace(output.summary, resumed_rows=output.summary.rows)
    done = 0 if settings.append or settings.retry else summary.rows  # Or the bar would be full from the start.
    by_requests = settings.task.chunk_tokens is None
    with quiet("ray.data"), closing(_reports(client, output)) as reports:
        with without_false_alarm():
            next(reports)
        started, requests = time.monotonic(), 0
        with Progress(client.stats, done + _rows_to_run(output), done, shown=use_tqdm, by_requests=by_requests) as bar:
            for shard, report in zip(_shards_to_run(output), reports, strict=True):
                summary.add(report.summary)
                bar.shard_committed(output.flawed.get(shard, report.summary.rows), report.requests)
                requests += report.requests
                seconds = time.monotonic() - started
                if requests >= HOPELESS_REQUESTS and summary.rows < plan.rows and settings.min_valid is None:
                    _stop_if_hopeless(summary)
    return seconds


def _stop_if_hopeless(summary: Summary) -> None:
    if summary.failed == summary.samples and not summary.resumed_rows:
        raise RunError(
            f"the first {summary.rows:,} rows all failed, most often with: {next(iter(summary.causes))}. "
            "To go on regardless, run the job again"
        )


def _reports(client: Client, output: JobOutput) -> Generator[ShardReport, None, None]:
    plan, shards = output.plan, [None, *_shards_to_run(output)]
    # Enough shards to fill every engine twice, one more whose last rows linger, and one being written.
    rows_at_once = 2 * plan.settings.engine.max_num_seqs * plan.settings.engine.replica_range[1]
    rows_per_shard = _rows_to_run(output) / (len(shards) - 1) if output.flawed else plan.settings.shard_rows
    open_shards = min(math.ceil(rows_at_once / rows_per_shard) + 2, MAX_OPEN_SHARDS)
    numbers = ray.data.from_items([{"shard": shard} for shard in shards], override_num_blocks=len(shards))
    arguments = client, plan, output.writer, output.provenance, output.missing, output.flawed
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
        raise RunError(f"the job's Ray Data stage failed: {cause_of(error)}") from error
