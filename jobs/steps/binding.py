"""Binds a list of tasks to the types of its rows, and chooses the defaults that depend on the model."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from ...actors.engine.models.thinking import may_think
from ...params.config import EngineConfig
from ...params.errors import RayformError
from ...params.reasoning import NO_PARSER
from .answer_prefix import CHOICE_PREFIX
from .one_prompt import OnePrompt
from .pipeline import Pipeline
from .step import Context
from .task import TaskConfig
from .task_list import TaskList
from .template import template_names


def bind(
    tasks: TaskList,
    schema: pa.Schema,
    contexts: Mapping[str, Context],
    stored: Sequence[pa.Field] | None = None,
    with_row_index: bool = True,
) -> Pipeline:
    """Check the tasks against the input's columns, and return their steps. A mistake is an InputError.

    Args:
        tasks: What to ask.
        schema: The input's columns.
        contexts: Each step's, by its name.
        stored: The columns that the output already has after the input's, which it keeps.
        with_row_index: Whether the rows have a position.
    """
    if not tasks.is_named:
        return OnePrompt(tasks, schema, contexts, stored, with_row_index)
    from .named_steps import NamedSteps  # It loads DuckDB.

    return NamedSteps(tasks, schema, contexts, stored, with_row_index)


def needed_columns(tasks: TaskList) -> list[str]:
    """Return the names that the tasks may take from the input, before its columns are known."""
    names: list[str | None] = []
    for name, task in tasks.tasks.items():
        names += [*template_names(task.template), *(task.image_columns or ())]
        names += [task.messages_column, task.params_column, task.source_column]
        if task.where is not None:
            from .condition import column_names

            with tasks.blaming(name):
                names += column_names(task.where)
    own = {column.casefold() for name in tasks.tasks for column in (name, f"{name}_info")} if tasks.is_named else ()
    return [name for name in dict.fromkeys(names) if name and name.partition(".")[0].casefold() not in own]


def choose_defaults(task: TaskConfig, recorded: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the defaults for a task's unset settings: those `recorded` by its output, or else the current ones."""
    defaults = dict(recorded or {})
    if "temperature" in task.unset - defaults.keys() and (task.constraint or task.params_column):
        thinks = _thinks(msgspec.json.encode(task.engine), json.dumps(task.chat_template_kwargs, default=str))
        defaults["temperature"] = 1.0 if thinks else 0.0  # Greedy thinking tends to repeat itself.
    arguments = task.chat_template_kwargs
    opens_turn = arguments.get("add_generation_prompt", True) and not arguments.get("continue_final_message")
    if (
        task.answer_prefix is None
        and opens_turn
        and (task.params_column or (task.constraint and task.constraint.choice))
    ):
        defaults.setdefault("answer_prefix", CHOICE_PREFIX)
    return defaults


@functools.lru_cache(maxsize=16)
def _thinks(encoded_engine: bytes, template_arguments: str) -> bool:
    engine, arguments = msgspec.json.decode(encoded_engine, type=EngineConfig), json.loads(template_arguments)
    if not may_think(engine, arguments):
        return False
    from ...actors.engine.models.checkpoint import Checkpoint  # It loads transformers.

    try:
        return Checkpoint(engine).thinks(arguments)
    except RayformError:  # On a cluster, only the workers may have the model.
        return engine.reasoning_parser not in (None, NO_PARSER)
