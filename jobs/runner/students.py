"""Prepares a stage's student classifiers: loads or trains each, tests it, and starts its embedding model."""

import functools
import logging
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray

from ...actors.engine.models.identity import ModelIdentity
from ...cluster.client import Client
from ...cluster.deployment import Deployment
from ...cluster.runtime import connection
from ...params.config import EngineConfig
from ...params.errors import InputError
from ..sources.tables import take
from ..steps.pipeline import Pipeline, Stage
from ..steps.step import Batch, RowKey
from ..steps.student import Lesson, StudentState
from ..store import students as files
from ..store.layout import Segment
from ..store.manifest import StudentRecord, StudentRun
from ..store.parts import DamagedPart, interim_name, row_groups
from ..student.classifier import Classifier
from .plan import Plan

logger = logging.getLogger("rayform")

_ROWS_AT_ONCE = 500


def start_embedder(engine: EngineConfig, stack: ExitStack) -> Client:
    """Start a `student_model` until `stack` closes. On a cluster, it takes the CPUs that the step's model has left."""
    if not connection.is_private():
        free = max(1, int(ray.available_resources().get("CPU", 0)))
        engine = msgspec.structs.replace(engine, cpus_per_replica=1, replicas=(1, free))
    return stack.enter_context(Deployment(engine)).client


def ready_students(
    plan: Plan, stage: Stage, shards: set[int], client: Client, stack: ExitStack
) -> dict[str, StudentState]:
    """Load or train and test the stage's students for the new `shards`, and return their states by step name."""
    pipeline, folder = plan.bind(None), plan.folder
    segments = [segment for segment in plan.layout.segments if not shards.isdisjoint(segment.shards)]
    students = {name: student for name, student in pipeline.students.items() if name in stage.names and segments}
    for name, student in students.items():
        state, step = student.state, plan.manifest.steps[name]
        record = step.student = step.student or StudentRecord()
        if record.weights:
            state.classifier = Classifier.from_bytes(files.load(folder, record.weights))
        if engine := plan.tasks.tasks[name].student_engine:
            state.embedder = _same_embedder(plan, engine, record, stack)
        for segment in segments:
            if run := record.runs.get(key := files.run_key(segment)):
                answers = pq.read_table(pa.BufferReader(files.load(folder, run.answers)))
                state.lessons.append(Lesson(run.guarantee, answers))
            elif shards.issuperset(segment.shards):  # A guarantee covers a whole run. Otherwise the model answers.
                logger.info("%s the student of %r", "testing" if record.weights else "training and testing", name)
                read = functools.partial(_read, plan, pipeline, stage, name, segment)
                lesson = student.teach(segment.rows, read, client)
                if state.classifier and not record.weights:
                    record.weights = files.store(folder, state.classifier.to_bytes())
                record.runs[key] = StudentRun(lesson.guarantee, files.store(folder, lesson.answers))
                folder.write_manifest(plan.manifest)
    return {name: student.state for name, student in students.items()}


def _same_embedder(plan: Plan, engine: EngineConfig, record: StudentRecord, stack: ExitStack) -> Client:
    """Start the embedding model that the student was trained with. Raise InputError if it has changed."""
    recorded = msgspec.convert(record.model_identity, ModelIdentity | None)
    client = start_embedder(recorded.pin(engine) if recorded else engine, stack)
    if recorded and (changes := recorded.differences(client.model_identity())):
        raise plan.folder.of_another_job([f"{engine.model} has changed", *changes])
    record.model_identity = msgspec.to_builtins(client.model_identity())
    return client


def _read(plan: Plan, pipeline: Pipeline, stage: Stage, name: str, segment: Segment, rows: list[int]) -> Batch:
    """Read `rows` from the input or the previous stage's files, and return those on which step `name` runs."""
    source, first = plan.input.source(segment), segment.starts[0]
    if stage.number:
        parts = _interim_rows(plan, stage, segment, np.array(rows))
    else:
        spans = [rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE)]
        parts = zip(spans, source.read_in_pieces([row - first for row in span] for span in spans), strict=True)
    batches = []
    for span, pieces in parts:
        # A copy lets go of the large tables that the rows are slices of.
        table = pa.concat_tables(take(pipeline.needed(piece), range(len(piece))) for piece in pieces).combine_chunks()
        readable = [place for place, row in enumerate(span) if row - first not in source.faults]
        batches.append(pipeline.reaching(name, Batch(table, list(map(RowKey, span))).take(readable)))
    return Batch(pa.concat_tables(each.rows for each in batches), [key for each in batches for key in each.keys])


def _interim_rows(
    plan: Plan, stage: Stage, segment: Segment, rows: np.ndarray
) -> Iterator[tuple[list[int], Iterable[pa.Table]]]:
    for shard in segment.shards:
        span, name = plan.layout.span(shard), interim_name(shard, stage.number - 1)
        if len(wanted := rows[slice(*np.searchsorted(rows, [span[0], span[-1] + 1]))]):
            try:
                with plan.folder.open(name) as file:
                    for table in row_groups(file):
                        own = table[f"{plan.manifest.prefix}row_index"].to_numpy()
                        places = np.flatnonzero(np.isin(own, wanted))
                        yield own[places].tolist(), [take(table, places.tolist())]
            except DamagedPart as damage:
                raise InputError(f"{name} in {plan.folder.name} {damage}; delete it to have it made again") from None
