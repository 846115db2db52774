"""The model as a lazy stage of any Ray Data pipeline."""

import asyncio
import hashlib
import json
import logging
from collections.abc import AsyncIterator, Iterator
from typing import Any

import pyarrow as pa
import ray.data

from ...cluster.client import Client
from ...params.config import EngineConfig
from ...params.requests import ChatPrompt, Request
from ..media.reader import MediaReader
from ..outputs.columns import OutputColumns
from ..spec.rows import BadRow, RowReader
from ..spec.task import Task
from .answering import Answerer
from .stage_actor import StageActor, map_here

logger = logging.getLogger("rayform")

BLOCKS_AT_ONCE = 4
IMAGE_ROWS = 32
"""In a batch, for each replica. Ray Data cuts batches by rows, and these may have megabytes each."""


def map_dataset(client: Client, config: EngineConfig, dataset: ray.data.Dataset, **task: Any) -> ray.data.Dataset:
    """The dataset's rows with their answers. Nothing runs until the result is consumed."""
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
    arguments = client, config, checked, columns
    return map_here(
        dataset, AnswerRows, arguments, calls_at_once=BLOCKS_AT_ONCE, batch_size=rows * config.replica_range[1]
    )


class AnswerRows(StageActor):
    """Async, because Ray Data then overlaps the batches of one large block too, and the engines never drain."""

    def __init__(self, client: Client, config: EngineConfig, task: Task, columns: OutputColumns) -> None:
        super().__init__()
        self._task, self._columns, self._media = task, columns, MediaReader(config)
        self._answerer = Answerer(client, config, task)

    async def __call__(self, rows: pa.Table) -> AsyncIterator[pa.Table]:
        yield await asyncio.to_thread(self._answer, rows)

    def _answer(self, rows: pa.Table) -> pa.Table:
        self._columns.refuse_clashes(rows.schema)
        requests = RowReader(self._task, rows.schema, self._media).requests(rows)
        return self._columns.append(rows, self._answerer.answer(_salted_by_prompt(requests)))


def _salted_by_prompt(rows: Iterator[Request | BadRow]) -> Iterator[Request | BadRow]:
    """A dataset's rows have no position that lasts, so their noise comes from what they ask."""
    for row in rows:
        if isinstance(row, Request):
            assert isinstance(row.prompt, ChatPrompt)
            conversation = json.dumps(row.prompt.messages, sort_keys=True, default=str)
            images = b"".join(hashlib.sha256(image).digest() for image in row.prompt.images)
            row.salt = int.from_bytes(hashlib.sha256(conversation.encode() + images).digest()[:7])
        yield row
