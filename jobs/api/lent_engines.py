"""A job on the engines of an `LLM` that is up already."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ...params import checks
from ...params.config import ENGINE_FIELDS_THAT_CHANGE_ANSWERS
from ...params.errors import InputError
from ..runner.settings import Settings

if TYPE_CHECKING:
    from ...cluster.client import Client
    from .llm import LLM

_READ_BY_THE_JOB = ("seed", "allowed_local_media_path", "allowed_media_domains")


def on_engines_of(llm: "LLM", settings: Settings) -> tuple[Settings, "Client"]:
    """The job with the LLM's engine settings, which its manifest must record. One that contradicts them is refused."""
    from .llm import LLM

    if not isinstance(llm, LLM):
        checks.refuse("llm", "an LLM", llm)
    deployment = llm._deployment
    given: dict[str, Any] = {name: getattr(settings.engine, name) for name in msgspec.to_builtins(settings.engine)}
    named = [name for name in ("model", *ENGINE_FIELDS_THAT_CHANGE_ANSWERS) if name in given]
    for name in named:
        if _resolved(name, given[name]) != (running := getattr(deployment.config, name)):
            raise InputError(f"the job's {name} is {given[name]!r}, but the llm's is {running!r}; they must agree")
    own = {name: given[name] for name in (*named, *_READ_BY_THE_JOB) if name in given}
    engine = msgspec.structs.replace(deployment.config, **own)
    arguments = llm._with_set_template(settings.task.chat_template_kwargs)
    task = msgspec.structs.replace(settings.task, chat_template_kwargs=arguments)
    return msgspec.structs.replace(settings, engine=engine, task=task), deployment.client


def _resolved(name: str, value: Any) -> Any:
    """As a deployment spells it."""
    return str(Path(value).resolve()) if name in ("model", "tokenizer") and Path(value).is_dir() else value
