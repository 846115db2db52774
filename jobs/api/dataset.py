"""`LLM.map_dataset`: runs the model as a lazy stage of a Ray Data pipeline."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Mapping

import numpy as np
import pyarrow as pa
import ray.data

from ...actors.grammar.compiler import check_constraint
from ...cluster.client import Client
from ...params.errors import InputError
from ..runner.feeder import Feeder, map_with_feeder
from ..sources.tables import take
from ..steps.binding import bind, choose_defaults
from ..steps.calibration import CALIBRATION_ROWS
from ..steps.pipeline import Pipeline
from ..steps.step import Batch, Context, RowKey
from ..steps.task_list import TaskList
from .tables import answer_rows

logger = logging.getLogger("rayform")

BLOCKS_AT_ONCE = 4
IMAGE_ROWS = 32
"""The most rows per replica in a batch with images. Ray Data sizes batches by rows, which may be megabytes each."""


def map_dataset(dataset: ray.data.Dataset, tasks: TaskList, clients: Mapping[str, Client]) -> ray.data.Dataset:
    """Return a lazy dataset of the rows with their answers. Only a step that calibrates reads the input right away."""
    if any(task.min_agreement is not None for task in tasks.tasks.values()):
        raise InputError("min_agreement needs all rows before it answers any, so use a BatchJob or map_table")
    contexts = {name: Context(defaults=choose_defaults(task)) for name, task in tasks.tasks.items()}
    known = dataset.schema(fetch_if_missing=False)
    schema = known.base_schema if known is not None and isinstance(known.base_schema, pa.Schema) else None
    if schema is not None:
        for warning in _bind(tasks, contexts, schema, schema).warnings:
            logger.warning("%s", warning)
    else:
        for name, task in tasks.tasks.items():
            with tasks.blaming(name):
                _ = task.constraint and check_constraint(task.constraint)
    calibrates, engine = any(task.calibrate for task in tasks.tasks.values()), tasks.first.engine
    if calibrates and (sample := _sample(dataset, tasks.first.sampling_params.seed)) is not None:
        pipeline = _bind(tasks, contexts, schema, sample.schema)
        states = pipeline.fit(Batch(sample, [RowKey(None)] * len(sample)), lambda stage: clients[stage.names[0]])
        contexts = {name: Context(defaults=contexts[name].defaults, state=states[name]) for name in contexts}
    has_images = any(task.image_columns for task in tasks.tasks.values())
    return map_with_feeder(
        dataset,
        AnswerRows,
        (dict(clients), tasks, contexts, schema),
        next(iter(clients.values())).secrets,
        calls_at_once=BLOCKS_AT_ONCE,
        batch_size=min(engine.max_num_seqs, IMAGE_ROWS if has_images else engine.max_num_seqs)
        * engine.replica_range[1],
    )


class AnswerRows(Feeder):
    """The Ray Data callable that adds answers to a batch of rows.

    It is async so that Ray Data also overlaps the batches of one large block, which keeps the engines busy.
    """

    def __init__(
        self, clients: Mapping[str, Client], tasks: TaskList, contexts: Mapping[str, Context], schema: pa.Schema | None
    ) -> None:
        super().__init__()
        self._clients = clients
        self._bind = functools.lru_cache(maxsize=4)(functools.partial(_bind, tasks, contexts, schema))

    async def __call__(self, rows: pa.Table) -> AsyncIterator[pa.Table]:
        yield await asyncio.to_thread(self._answer, rows)

    def _answer(self, rows: pa.Table) -> pa.Table:
        return answer_rows(self._bind(rows.schema.remove_metadata()), self._clients, rows, [RowKey(None)] * len(rows))


def _bind(tasks: TaskList, contexts: Mapping[str, Context], known: pa.Schema | None, schema: pa.Schema) -> Pipeline:
    """Bind the steps to the dataset's schema, `known`, or to one block's `schema` if `known` is None."""
    if known is None:  # Each block may have other fields in its params, and all must get the same columns.
        params = {task.params_column for task in tasks.tasks.values()}
        known = pa.schema(field.with_type(pa.string()) if field.name in params else field for field in schema)
    return bind(tasks, known, contexts, with_row_index=False)


def _sample(dataset: ray.data.Dataset, seed: int | None) -> pa.Table | None:
    """Draw a random sample of the rows in one pass. Return None if there are no rows."""
    random, lots, sample = np.random.default_rng((seed or 0) % 2**64), np.empty(0), None
    options = dataset.context.execution_options
    was_ordered, options.preserve_order = options.preserve_order, True
    try:
        for rows in filter(len, map(pa.table, dataset.iter_batches(batch_size=None, batch_format="pyarrow"))):
            lots = np.concatenate([lots, random.random(len(rows))])
            kept = np.sort(np.argsort(lots)[:CALIBRATION_ROWS])
            rows = rows if sample is None else pa.concat_tables([sample, rows], promote_options="permissive")
            lots, sample = lots[kept], take(rows, kept.tolist())
    finally:
        options.preserve_order = was_ordered
    return sample
