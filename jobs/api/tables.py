"""`LLM.map_table`: runs steps over an in-memory table."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import pyarrow as pa
from tqdm.auto import tqdm

from ..sources.sampling import sample_positions
from ..steps.binding import bind, choose_defaults, needed_columns
from ..steps.pipeline import Pipeline, Work
from ..steps.rounds import Engines
from ..steps.step import Batch, Context, RowKey
from ..steps.task_list import TaskList
from ..store.answer_counts import AnswerCounts, StepCounters
from ..store.summary import Summary
from .frames import frame_of

logger = logging.getLogger("rayform")


def map_table(table: Any, tasks: TaskList, clients: Mapping[str, Engines], *, use_tqdm: bool) -> Any:
    """Return the table with answer columns added. Each row gets the same random seed as it would in a job."""
    frame = frame_of(table, needed_columns(tasks))
    rows, contexts = frame.rows, {name: Context(defaults=choose_defaults(task)) for name, task in tasks.tasks.items()}
    pipeline, keys = bind(tasks, rows.schema, contexts), list(map(RowKey, range(len(rows))))
    for warning in pipeline.warnings:
        logger.warning("%s", warning)
    if keys:
        sample = sample_positions(len(keys), pipeline.sample_rows, tasks.first.sampling_params.seed)
        pipeline.fit(Batch(rows, keys).take(sample), lambda stage: clients[stage.names[0]])
    begun: set[int | None] = set()
    with tqdm(total=len(keys), desc="Processed rows", dynamic_ncols=True, disable=not use_tqdm) as bar:

        def count(key: RowKey) -> None:
            begun.add(key.row)
            bar.update(len(begun) - bar.n)

        answered = answer_rows(pipeline, clients, rows, keys, count if use_tqdm else None)
        bar.update(len(keys) - bar.n)
    answers = answered.select([*pipeline.changed_columns, *(field.name for field in pipeline.fields)])
    summary = Summary.of_shard(answers, pipeline.prefix)
    summary.guarantees = [lesson.guarantee for each in pipeline.students.values() for lesson in each.state.lessons]
    if summary.valid < summary.samples or summary.unfinished or summary.guarantees:
        logger.warning("%s", summary)
    data = {name: task.as_data() for name, task in tasks.tasks.items()}
    counters, counts = StepCounters(data, tasks.is_named, pipeline.prefix), dict[str, AnswerCounts]()
    counters.add(counts, answered, answers)
    for warning in counters.warnings([counts]):
        logger.warning("%s", warning)
    return frame.beside(answers[f"{pipeline.prefix}row_index"].to_pylist(), answers)


def answer_rows(
    pipeline: Pipeline,
    clients: Mapping[str, Engines],
    rows: pa.Table,
    keys: Sequence[RowKey],
    on_output: Callable[[RowKey], object] | None = None,
) -> pa.Table:
    """Run rows through every stage, and return them with their answers. `clients` is keyed by step name."""
    if not keys:
        return pa.schema([*rows.schema, *pipeline.fields], rows.schema.metadata).empty_table()
    for stage in pipeline.stages:
        engines = clients[stage.names[0]]
        with ExitStack() as stack:
            for name in filter(pipeline.students.__contains__, stage.names):
                _teach(pipeline, name, Batch(pipeline.needed(rows), keys), engines, stack)
            rows = pa.concat_tables(
                pipeline.run(stage, [rows], Work.of(keys), engines, expected=len(keys), on_output=on_output)
            )
    return rows


def _teach(pipeline: Pipeline, name: str, table: Batch, engines: Engines, stack: ExitStack) -> None:
    """Train and test a step's student on a whole table. Its embedding model runs until `stack` closes."""
    from ..runner.students import start_embedder

    student = pipeline.students[name]
    if engine := pipeline.tasks.tasks[name].student_engine:
        student.state.embedder = start_embedder(engine, stack)
    student.teach(range(len(table.keys)), lambda rows: pipeline.reaching(name, table.take(rows)), engines)
