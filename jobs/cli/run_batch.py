"""`rayform run-batch`, which takes its flags as vLLM's command of that name does."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from ...params.config import EngineConfig
from ...params.errors import InputError, RunError
from ..batch_api.settings import BatchSettings
from ..files.paths import model_location, scrubbed
from .flags import job_arguments, job_flags
from .printable import printable

HELP = """Answer a file of OpenAI batch requests. The same command resumes it.

\b
Example:
  rayform run-batch -i requests.jsonl -o results.jsonl --model HuggingFaceTB/SmolLM2-135M-Instruct
"""
EPILOG = "Each switch has a --no- form. Exit status: 0 finished, 1 failed or none answered, 2 bad arguments or input."

_SHORT_FORMS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
}
_LISTS = ("--served-model-name", "--lora-modules", "--allowed-media-domains")
_WITHOUT_EFFECT = ("max_log_len", "enable_prompt_tokens_details", "enable_force_include_usage")


class RunBatchCommand(click.Command):
    def __init__(self, set_verbosity: Callable[[bool], None]) -> None:
        self._set_verbosity = set_verbosity
        self._flags = [flag for flag in job_flags() if flag.field == "model" or flag.section == ("engine",)]
        settings = {"ignore_unknown_options": True, "allow_extra_args": True}
        super().__init__("run-batch", settings, params=[*_own_flags(), *self._flags], help=HELP, epilog=EPILOG)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(_respelled(args)))

    def invoke(self, ctx: click.Context) -> None:
        self._set_verbosity(ctx.params["verbose"])
        settings = self.settings(ctx)
        from ..batch_api.runner import run_batch

        tally = run_batch(settings)
        for line in [*tally.lines(), f"Output: {scrubbed(settings.output_file)}"]:
            click.echo(printable(line))
        if tally.failed and tally.failed == tally.requests:
            raise RunError("every request failed")

    def settings(self, ctx: click.Context) -> BatchSettings:
        values = ctx.params
        arguments = job_arguments(None, self._flags, values)
        if "model" not in arguments:
            raise InputError("--model is required")
        engine = arguments["engine"] | _other_engine_arguments(ctx.args) | {"seed": values["seed"]}
        config = EngineConfig.from_arguments(model_location(arguments["model"]), **engine)
        return BatchSettings(
            input_file=values["input_file"],
            output_file=values["output_file"],
            engine=config,
            served_model_names=values["served_model_name"],
            lora_modules=dict(map(_lora_module, values["lora_modules"])),
            chat_template_kwargs=_template_arguments(values["chat_template"], values["default_chat_template_kwargs"]),
            output_tmp_dir=values["output_tmp_dir"],
            overwrite=values["overwrite"],
        )


def _own_flags() -> Iterator[click.Option]:
    def flag(names: str, text: str, **attributes: Any) -> click.Option:
        return click.Option(names.split(), help=text, **attributes)

    yield flag("-i --input-file", "The requests, as JSON Lines: a path or a URI.", required=True, metavar="FILE")
    yield flag("-o --output-file", "It appears once every request has its result.", required=True, metavar="FILE")
    yield flag("--output-tmp-dir", "Where results wait until then. By default beside the output.", metavar="FOLDER")
    yield flag("--overwrite", "Drop the results of an unfinished run.", is_flag=True)
    yield flag("--served-model-name", "What requests may call the model.", multiple=True, metavar="NAME...")
    yield flag("--lora-modules", "Adapters, which a request names as its model.", multiple=True, metavar="NAME=PATH...")
    template = click.Path(exists=True, dir_okay=False, path_type=Path)
    yield flag("--chat-template", "A Jinja template, in place of the model's.", type=template, metavar="FILE")
    yield flag("--default-chat-template-kwargs", 'For every chat: {"enable_thinking": false}.', metavar="JSON")
    yield flag("--seed", "Fixes the noise of requests that have no seed. The default is 0.", default=0)
    yield flag("--response-role", "", type=click.Choice(["assistant"]), hidden=True)
    yield flag("--verbose", "Show what Ray and transformers log, and tracebacks.", is_flag=True)


def _respelled(words: list[str]) -> Iterator[str]:
    """vLLM takes underscores in a flag, and several values after one."""
    listing, is_first = None, False
    for word in words:
        if re.match(r"--?[a-zA-Z]", word):
            name, equals, value = word.partition("=")
            name = _SHORT_FORMS.get(name, name.replace("_", "-") if name.startswith("--") else name)
            listing, is_first = name if name in _LISTS else None, not equals
            yield name + equals + value
        else:
            yield from [listing, word] if listing and not is_first else [word]
            is_first = False


def _other_engine_arguments(words: list[str]) -> dict[str, Any]:
    """vLLM's flags that rayform lacks. `EngineConfig` takes those that cannot change a result, and names the rest."""
    arguments: dict[str, Any] = {}
    name = None
    for word in words:
        if word.startswith("--"):
            flag, equals, word = word[2:].partition("=")
            name = flag.removeprefix("no-").replace("-", "_")
            arguments[name] = not flag.startswith("no-")
            if not equals:
                continue
        if name is None:
            raise InputError(f"run-batch has no use for {word!r}; --help lists its flags")
        arguments[name] = word
        with suppress(ValueError):
            arguments[name] = json.loads(word)
        name = None
    return {name: value for name, value in arguments.items() if name not in _WITHOUT_EFFECT}


def _lora_module(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        module = _json_object("--lora-modules", text)
        name, path = str(module.get("name", "")), str(module.get("path", ""))
    if not (name and path):
        raise InputError(f"each of --lora-modules must be NAME=PATH, got {text!r}")
    return name, model_location(path)


def _template_arguments(template: Path | None, defaults: str | None) -> dict[str, Any]:
    arguments = _json_object("--default-chat-template-kwargs", defaults or "{}")
    return arguments | ({"chat_template": template.read_text("utf-8-sig")} if template else {})


def _json_object(flag: str, text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise InputError(f"{flag} must be a JSON object, got {text!r:.200}")
