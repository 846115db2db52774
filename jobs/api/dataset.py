"""The model as a lazy stage of any Ray Data pipeline."""

import asyncio
import hashlib
import json
import logging
from collections.abc import AsyncIterator, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from ...cluster.client import Client
from ...params.config import EngineConfig
from ...params.requests import ChatPrompt, Request
from ..media.reader import MediaReader
from ..runner.stage_actor import StageActor, map_here
from ..sources.tables import take
from ..steps.answering import CALIBRATION_ROWS, Answerer
from ..steps.columns import OutputColumns
from ..steps.rows import BadRow, RowReader
from ..steps.task import Task

logger = logging.getLogger("rayform")

BLOCKS_AT_ONCE = 4
IMAGE_ROWS = 32
"""In a batch, for each replica. Ray Data cuts batches by rows, and these may have megabytes each."""


def map_dataset(client: Client, config: EngineConfig, dataset: ray.data.Dataset, **task: Any) -> ray.data.Dataset:
    """The dataset's rows with their answers. Nothing runs until the result is consumed, unless it calibrates."""
    checked = Task.from_arguments(task, config.seed)
    known = dataset.schema(fetch_if_missing=False)
    schema = known.base_schema if known is not None and isinstance(known.base_schema, pa.Schema) else None
    if schema is not None:
        for warning in RowReader(checked, schema).warnings(schema):
            logger.warning("%s", warning)
    columns = OutputColumns(checked, schema, with_row_index=False)
    if schema is not None:
        columns.refuse_clashes(schema)
    rows = min(config.max_num_seqs, IMAGE_ROWS) if checked.image_columns else config.max_num_seqs
    state = {}
    if checked.calibrate and (sample := _sample(dataset, checked.sampling_params.seed)) is not None:
        requests = RowReader(checked, sample.schema, MediaReader(config)).requests(sample)
        state = Answerer(client, config, checked).settle(_salted_by_prompt(requests))
    arguments = client, config, checked, columns, state
    return map_here(
        dataset, AnswerRows, arguments, calls_at_once=BLOCKS_AT_ONCE, batch_size=rows * config.replica_range[1]
    )


class AnswerRows(StageActor):
    """Async, because Ray Data then overlaps the batches of one large block too, and the engines never drain."""

    def __init__(
        self, client: Client, config: EngineConfig, task: Task, columns: OutputColumns, state: dict[str, Any]
    ) -> None:
        super().__init__()
        self._task, self._columns, self._media = task, columns, MediaReader(config)
        self._answerer = Answerer(client, config, task, state)

    async def __call__(self, rows: pa.Table) -> AsyncIterator[pa.Table]:
        yield await asyncio.to_thread(self._answer, rows)

    def _answer(self, rows: pa.Table) -> pa.Table:
        self._columns.drop_taken(rows.schema)
        self._columns.refuse_clashes(rows.schema)
        requests = RowReader(self._task, rows.schema, self._media).requests(rows)
        return self._columns.append(rows, self._answerer.answer(_salted_by_prompt(requests)))


def _sample(dataset: ray.data.Dataset, seed: int | None) -> pa.Table | None:
    """The rows that draw the lowest lots, in one pass. None if there are no rows."""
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


def _salted_by_prompt(rows: Iterator[Request | BadRow]) -> Iterator[Request | BadRow]:
    """A dataset's rows have no position that lasts, so their noise comes from what they ask."""
    for row in rows:
        if isinstance(row, Request):
            assert isinstance(row.prompt, ChatPrompt)
            conversation = json.dumps(row.prompt.messages, sort_keys=True, default=str)
            images = b"".join(hashlib.sha256(image).digest() for image in row.prompt.images)
            row.salt = int.from_bytes(hashlib.sha256(conversation.encode() + images).digest()[:7])
        yield row
