"""Steps over a table in this process, with no Ray."""

import pyarrow as pa

from rayform import RequestOutput
from rayform.jobs.api.tables import map_table
from rayform.jobs.steps.rows import RowReader
from rayform.jobs.steps.step import Batch, Context, RowKey
from rayform.jobs.steps.task import TaskConfig
from rayform.jobs.steps.task_list import read_tasks_for
from rayform.params.config import EngineConfig
from tests.jobs.support import MODEL

CONFIG = EngineConfig(model=MODEL, max_model_len=256)


def task_of(arguments):
    return TaskConfig.from_arguments({"model": MODEL} | arguments)


def error_of(request):
    return request.outputs[0].error if isinstance(request, RequestOutput) else None


def requests_of(table, task, **context):
    """Each row's request, or its failed output."""
    table, task = pa.table(table), task_of(task) if isinstance(task, dict) else task
    reader = RowReader(task, table.schema, Context(**context))
    return list(map(reader.request, reader.questions(Batch(table, list(map(RowKey, range(len(table))))))))


def answer_table(client, table, config=CONFIG, **arguments):
    """As `LLM.map_table`, on any client."""
    tasks = read_tasks_for(config, arguments)
    return map_table(table, tasks, dict.fromkeys(tasks.tasks, client), use_tqdm=False)
