"""`LLM.map_table`: a task over a table that is in memory."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from tqdm.auto import tqdm

from ...cluster.client import Client
from ...params.config import EngineConfig
from ..steps.answering import answer_table
from ..steps.task import Task
from ..store.summary import Summary
from .frames import frame_of

logger = logging.getLogger("rayform")


def map_table(client: Client, config: EngineConfig, table: Any, arguments: Mapping[str, Any], *, use_tqdm: bool) -> Any:
    frame, task = frame_of(table), Task.from_arguments(arguments, config.seed)
    with tqdm(total=len(frame.rows), desc="Processed rows", dynamic_ncols=True, disable=not use_tqdm) as bar:
        on_rows: Callable[[int], Any] = bar.update
        answered = answer_table(client, config, task, frame.rows, on_rows)
    answers = answered.select(range(frame.rows.num_columns, answered.num_columns))
    summary = Summary.of_shard(answers, task.output_prefix)
    if summary.valid < summary.samples:
        logger.warning("%s", summary)
    return frame.beside(answers[f"{task.output_prefix}row_index"].to_pylist(), answers)
