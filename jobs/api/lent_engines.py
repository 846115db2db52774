"""Lets a `BatchJob` run on the engines of an `LLM` that is already running."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ...params import checks
from ...params.config import ENGINE_FIELDS_THAT_CHANGE_ANSWERS, EngineConfig
from ...params.errors import InputError
from ..runner.settings import Settings
from ..steps.task import TaskConfig

if TYPE_CHECKING:
    from ...cluster.client import Client
    from .llm import LLM

_READ_BY_THE_JOB = ("seed", "allowed_local_media_path", "allowed_media_domains")


def on_engines_of(llm: "LLM", settings: Settings) -> tuple[Settings, dict[str, "Client"]]:
    """Give the LLM's engine settings to the steps that use its model.

    Return the new settings, and the LLM's client by the name of each such step.
    """
    from .llm import LLM

    if not isinstance(llm, LLM):
        checks.refuse("llm", "an LLM", llm)
    running, tasks = llm._deployment.config, settings.steps.tasks
    # If no step uses the model, take all steps, so that the first one reports the mismatch.
    names = [name for name, task in tasks.items() if _resolved("model", task.engine.model) == running.model] or [*tasks]
    steps = settings.steps.replace({name: _on_engine(tasks[name], running) for name in names})
    settings = msgspec.structs.replace(settings, steps=llm._with_template(steps, names))
    return settings, dict.fromkeys(names, llm._deployment.client)


def require_same_parsers(llm: "LLM", tasks: Iterable[TaskConfig]) -> None:
    """Raise InputError if an output begun without a reasoning parser would resume on an LLM that uses one."""
    for task in tasks:
        is_changed = task.engine.reasoning_parser != llm._deployment.config.reasoning_parser
        if is_changed and (parser := llm._checkpoint.reasoning_parser(task.chat_template_kwargs)):
            raise InputError(
                f"the output was begun with no reasoning parser, and the llm has chosen {parser}; "
                "start the llm with reasoning_parser='none'"
            )


def _on_engine(task: TaskConfig, running: EngineConfig) -> TaskConfig:
    given: dict[str, Any] = {name: getattr(task.engine, name) for name in msgspec.to_builtins(task.engine)}
    named = [name for name in ("model", *ENGINE_FIELDS_THAT_CHANGE_ANSWERS) if name in given]
    for name in named:
        if _resolved(name, given[name]) != (value := getattr(running, name)):
            raise InputError(f"the job's {name} is {given[name]!r}, but the llm's is {value!r}; they must agree")
    engine = msgspec.structs.replace(
        running, **{name: given[name] for name in (*named, *_READ_BY_THE_JOB) if name in given}
    )
    return msgspec.structs.replace(task.with_defaults({"seed": running.seed}), engine=engine)


def _resolved(name: str, value: Any) -> Any:
    """Normalize an engine setting as a deployment does: a local model or tokenizer folder becomes absolute."""
    return str(Path(value).resolve()) if name in ("model", "tokenizer") and Path(value).is_dir() else value
