"""The command line's flags. Each is made from the field that it sets, and has that field's docstring as its help."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import msgspec

from ...params.config import EngineConfig
from ...params.flags import flag_type, json_object
from ...params.keywords import field_docs
from ...params.sampling import SamplingParams
from ...params.structured import KINDS, StructuredOutputsParams
from ..runner.settings import Settings
from ..sources.options import ReadOptions
from ..steps.task import DEFAULT_MAX_TOKENS, TaskConfig

Section = tuple[str, ...]

_CONSTRAINT: Section = ("sampling_params", "structured_outputs")
_GROUPS: list[tuple[str, type[msgspec.Struct], Section]] = [
    ("Job", Settings, ()),
    ("Input", ReadOptions, ()),
    ("Prompt", TaskConfig, ()),
    ("Constraint", StructuredOutputsParams, _CONSTRAINT),
    ("Sampling", SamplingParams, ("sampling_params",)),
    ("Engine", EngineConfig, ("engine",)),
]
_SPECIAL: dict[str, dict[str, Any]] = {
    "input": {"metavar": "PATH"},
    "output": {"metavar": "FOLDER"},
    "reuse": {"metavar": "FOLDER"},
    "input_exclude": {"metavar": "GLOB"},
    "csv_skip_lines": {"type": int},
    "json": {"type": str, "metavar": "FILE", "help": "Every answer's JSON Schema, or a Pydantic class: module:Class."},
    "grammar": {"type": Path, "metavar": "FILE", "help": "A file with a grammar in GBNF or Lark."},
    "choice": {"type": str, "multiple": True, "help": "A possible answer."},
    "json_object": {"help": "Any JSON object."},
    "max_tokens": {"help": f"The most tokens in an answer: {DEFAULT_MAX_TOKENS}, or what the context leaves."},
    "seed": {"help": "The random seed, from which each row's own is derived. The default is 0."},
    "stop": {"help": "Text that ends an answer."},
    "skip_special_tokens": {"help": "Leave special tokens out of the text. It is on by default."},
    "spaces_between_special_tokens": {"help": "Space the special tokens that are kept. It is on by default."},
    "include_stop_str_in_output": {"help": "Keep the stop text at the end of the answer."},
    "disable_any_whitespace": {"help": "Space JSON as json.dumps does. It is on by default."},
    "disable_additional_properties": {
        "help": "Close every object. By default, only those that list their properties are closed."
    },
    "replicas": {"metavar": "N|MIN:MAX", "help": "How many copies of the model run; MIN:MAX follows the backlog."},
    "secrets": {"metavar": "NAME", "help": "An environment variable, such as HF_TOKEN, sent to the cluster privately."},
    "chat_template_kwargs": {"help": 'For the chat template: {"enable_thinking": false}.'},
    "image_columns": {"metavar": "NAME", "help": "A column of images: bytes, paths or URLs. They go before the text."},
    "examples": {"type": str, "metavar": "FILE"},
    "source_column": {"metavar": "NAME"},
    "chunk_tokens": {"metavar": "N|auto"},
    "allowed_local_media_path": {"metavar": "FOLDER"},
    "allowed_media_domains": {"metavar": "HOST", "help": "A host from which an image may be fetched by its URL."},
}
_NAMES = {"json": "--json-schema", "image_columns": "--image-column"}
_NO_FLAG = {"structural_tag", "detokenize", "source"}  # A job accepts one value of each, or sets it for each row.
_NO_FLAG |= {
    "steps",
    "replaces",
    "unset",
    "engine",
    "sampling_params",
    "structured_outputs",
}  # These structure a job file.


class Flag(click.Option):
    def __init__(self, field: str, group: str, section: Section, **attributes: Any) -> None:
        name = _NAMES.get(field, f"--{field.replace('_', '-')}")
        if attributes["type"] is bool:
            name = f"{name}/--no-{name[2:]}"
        elif attributes["type"] is json_object:
            attributes["metavar"] = "JSON"
        super().__init__([name, field], default=None, **attributes)
        self.field, self.group, self.section = field, group, section

    def get_help_record(self, ctx: click.Context) -> tuple[str, str] | None:
        usage = f"{self.opts[0]} {'' if self.is_flag else self.make_metavar(ctx)}".rstrip()
        return None if self.hidden else (usage, (self.help or "") + " Repeat the flag for each." * self.multiple)


def job_flags() -> list[Flag]:
    """Make a flag for each setting of a job. If two settings share a name, the earlier group's gets the flag."""
    model = dict(_flag_attributes(EngineConfig))["model"]
    flags = {"model": Flag("model", "Job", (), **model)}
    for group, struct, section in _GROUPS:
        for field, attributes in _flag_attributes(struct):
            flags.setdefault(field, Flag(field, group, section, **attributes))
    return list(flags.values())


def job_arguments(job_file: Path | None, flags: list[Flag], values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments of `BatchJob`: those of the job file, overridden by the flags."""
    from .job_file import read_grammar, read_job, read_schema

    readers: dict[str, Any] = {"json": read_schema, "grammar": read_grammar}
    arguments = {} if job_file is None else read_job(job_file)
    given = {flag: values[flag.field] for flag in flags if values[flag.field] not in (None, ())}
    _drop_alternatives(arguments, {flag.field for flag in given})
    for flag, value in given.items():
        _section(arguments, flag.section)[flag.field] = readers[flag.field](value) if flag.field in readers else value
    return arguments


def _drop_alternatives(arguments: dict[str, Any], fields: set[str]) -> None:
    """Remove a job file's prompt or constraint if a flag in `fields` replaces it, even with one of another kind."""
    if fields.intersection(("prompt", "messages_column")):
        arguments.pop("embed", None)
    if "embed" in fields:
        arguments.update(prompt=None, messages_column=None)
    if "prompt" in fields:
        arguments.pop("messages_column", None)
    if "messages_column" in fields:
        arguments.update(prompt=None, system=None, examples=None)
    if fields.intersection(KINDS):
        _section(arguments, ("sampling_params",)).pop("guided_decoding", None)
        _section(arguments, _CONSTRAINT).update(dict.fromkeys(KINDS))


def _section(arguments: dict[str, Any], section: Section) -> dict[str, Any]:
    for key in section:
        arguments[key] = arguments.get(key) or {}
        arguments = arguments[key]
    return arguments


def _flag_attributes(struct: type[msgspec.Struct]) -> Iterator[tuple[str, dict[str, Any]]]:
    docs = field_docs(struct)
    for field in msgspec.structs.fields(struct):
        attributes: dict[str, Any] = {"help": docs.get(field.name, "").replace("`", "")}
        if flag := flag_type(field.type):
            attributes |= {"type": flag.convert, "multiple": flag.is_list}
        attributes |= _SPECIAL.get(field.name, {})
        if "type" in attributes and field.name not in _NO_FLAG:
            yield field.name, attributes
