"""`rayform run-batch`, which accepts the same flags as vLLM's command of that name."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click

from ...params.config import EngineConfig
from ...params.errors import InputError, RunError
from ...params.flags import json_object, json_or_text
from ...params.harmless import HARMLESS_TYPES
from ..batch_api.settings import BatchSettings
from ..files.paths import model_location, without_secrets
from ..files.typed_files import read_text
from .flags import Flag, job_arguments, job_flags
from .printable import echo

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
_WITHOUT_EFFECT = {"max_log_len": int, "enable_prompt_tokens_details": bool, "enable_force_include_usage": bool}


class RunBatchCommand(click.Command):
    def __init__(self, set_verbosity: Callable[[bool], None]) -> None:
        self._set_verbosity = set_verbosity
        own = list(_own_flags())
        of_engine = (flag for flag in job_flags() if flag.field == "model" or flag.section == ("engine",))
        self._flags = [flag for flag in of_engine if flag.field not in {each.name for each in own}]
        taken = {flag.name for flag in (*own, *self._flags)}
        # vLLM's flags that rayform lacks. `EngineConfig` refuses the values that would change a result.
        for name, kind in (HARMLESS_TYPES | _WITHOUT_EFFECT).items():
            if name not in taken:
                section = () if name in _WITHOUT_EFFECT else ("engine",)
                self._flags.append(Flag(name, "", section, type=bool if kind is bool else json_or_text, hidden=True))
        super().__init__("run-batch", params=[*own, *self._flags], help=HELP, epilog=EPILOG)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return super().parse_args(ctx, list(_respelled(args)))

    def invoke(self, ctx: click.Context) -> None:
        self._set_verbosity(ctx.params["verbose"])
        settings = self.settings(ctx)
        from ..batch_api.runner import run_batch

        tally = run_batch(settings)
        echo(*tally.lines(), f"Output: {without_secrets(settings.output_file)}")
        if tally.failed and tally.failed == tally.requests:
            raise RunError("every request failed")

    def settings(self, ctx: click.Context) -> BatchSettings:
        values = ctx.params
        arguments = job_arguments(None, self._flags, values)
        if "model" not in arguments:
            raise InputError("--model is required")
        engine = arguments.get("engine", {}) | {"seed": values["seed"]}
        config = EngineConfig.from_arguments(model_location(arguments["model"]), **engine)
        template = values["chat_template"] and {"chat_template": read_text(values["chat_template"], "chat template")}
        return BatchSettings(
            input_file=values["input_file"],
            output_file=values["output_file"],
            engine=config,
            served_model_names=values["served_model_name"],
            lora_modules=dict(map(_lora_module, values["lora_modules"])),
            chat_template_kwargs=(values["default_chat_template_kwargs"] or {}) | (template or {}),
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
    yield flag("--chat-template", "A Jinja template, in place of the model's.", type=Path, metavar="FILE")
    yield flag("--default-chat-template-kwargs", "For every chat's template.", type=json_object, metavar="JSON")
    yield flag("--seed", "The random seed of requests that have none. The default is 0.", default=0)
    yield flag("--response-role", "", type=click.Choice(["assistant"]), hidden=True)
    yield flag("--verbose", "Show what Ray and transformers log, and tracebacks.", is_flag=True)


def _respelled(words: list[str]) -> Iterator[str]:
    """Rewrite vLLM's spellings for click: short forms, underscores in a flag, and several values after one flag."""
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


def _lora_module(text: str) -> tuple[str, str]:
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        module = json_object(text)
        name, path = str(module.get("name", "")), str(module.get("path", ""))
    if not (name and path):
        raise InputError(f"each of --lora-modules must be NAME=PATH, got {text!r}")
    return name, model_location(path)
