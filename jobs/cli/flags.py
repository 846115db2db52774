"""The command line's flags. Each is made from the field that it sets, and has that field's docstring as its help."""

import ast
import inspect
import itertools
import json
import re
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import msgspec

from ...params.config import EngineConfig
from ...params.errors import InputError
from ...params.sampling import SamplingParams
from ...params.structured import KINDS, StructuredOutputsParams
from ..runner.settings import Settings
from ..sources.options import ReadOptions
from ..steps.task import DEFAULT_MAX_TOKENS, Task

Section = tuple[str, ...]


def _count_or_text(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


_CONSTRAINT: Section = ("sampling_params", "structured_outputs")
_GROUPS: list[tuple[str, type[msgspec.Struct], Section]] = [
    ("Job", Settings, ()),
    ("CSV and text", ReadOptions, ()),
    ("Prompt", Task, ()),
    ("Constraint", StructuredOutputsParams, _CONSTRAINT),
    ("Sampling", SamplingParams, ("sampling_params",)),
    ("Engine", EngineConfig, ("engine",)),
]
_FILE = {"type": click.Path(path_type=Path), "metavar": "FILE"}
_SPECIAL: dict[str, dict[str, Any]] = {
    "input": {"metavar": "PATH"},
    "output": {"metavar": "FOLDER"},
    "json": {
        "metavar": "FILE",
        "help": "The JSON Schema of every answer, or a Pydantic class as module:Class.",
    },
    "grammar": _FILE | {"help": "A file with a grammar in GBNF or Lark."},
    "choice": {"multiple": True, "help": "A possible answer. Repeat the flag for each."},
    "json_object": {"help": "Any JSON object."},
    "max_tokens": {"help": f"The most tokens in an answer: {DEFAULT_MAX_TOKENS}, or what the context leaves."},
    "seed": {"help": "Fixes every row's noise. The default is 0."},
    "stop": {"multiple": True, "help": "Text that ends an answer. Repeat the flag for each."},
    "skip_special_tokens": {"help": "Leave special tokens out of the text. It is on by default."},
    "spaces_between_special_tokens": {"help": "Space the special tokens that are kept. It is on by default."},
    "include_stop_str_in_output": {"help": "Keep the stop text at the end of the answer."},
    "disable_any_whitespace": {"help": "Space JSON as json.dumps does. It is on by default."},
    "disable_additional_properties": {
        "help": "Close every object. By default, only those that list their properties are closed."
    },
    "replicas": {"metavar": "N|MIN:MAX", "help": "How many copies of the model run; MIN:MAX follows the backlog."},
    "secrets": {
        "multiple": True,
        "metavar": "NAME",
        "help": "An environment variable, such as HF_TOKEN, that the cluster gets in private. Repeat it for each.",
    },
    "chat_template_kwargs": {"metavar": "JSON", "help": 'For the chat template: {"enable_thinking": false}.'},
    "image_columns": {
        "multiple": True,
        "metavar": "NAME",
        "help": "A column of images: bytes, paths or URLs. They go before the text. Repeat the flag for each.",
    },
    "examples": {"metavar": "FILE"},
    "source_column": {"metavar": "NAME"},
    "chunk_tokens": {"type": _count_or_text, "metavar": "N|auto"},
    "limit_mm_per_prompt": {"metavar": "JSON"},
    "mm_processor_kwargs": {"metavar": "JSON"},
    "allowed_local_media_path": {"metavar": "FOLDER"},
    "allowed_media_domains": {
        "multiple": True,
        "metavar": "HOST",
        "help": "A host from which an image may be fetched by its URL. Repeat the flag for each.",
    },
}
_NAMES = {"json": "--json-schema", "image_columns": "--image-column"}
_NO_FLAG = {"structural_tag", "detokenize", "source"}  # A job accepts one value of each, or sets it for each row.


class Flag(click.Option):
    def __init__(self, field: str, group: str, section: Section, **attributes: Any) -> None:
        name = _NAMES.get(field, f"--{field.replace('_', '-')}")
        if attributes.get("type") is bool:
            name = f"{name}/--no-{name[2:]}"
        super().__init__([name, field], default=None, **attributes)
        self.field, self.group, self.section = field, group, section

    def get_help_record(self, ctx: click.Context) -> tuple[str, str]:
        return f"{self.opts[0]} {'' if self.is_flag else self.make_metavar(ctx)}".rstrip(), self.help or ""


def job_flags() -> list[Flag]:
    flags: dict[str, Flag] = {}
    for group, struct, section in _GROUPS:
        for field, attributes in _scalar_fields(struct):
            if field == "model":
                flags = {field: Flag(field, "Job", (), **attributes), **flags}
            elif field not in flags:  # The engine's seed would only be the default of the sampling seed.
                flags[field] = Flag(field, group, section, **attributes)
    return list(flags.values())


def job_arguments(job_file: Path | None, flags: list[Flag], values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `BatchJob`: those of the job file, with the flags over them."""
    from .job_file import read_grammar, read_job, read_schema

    readers: dict[str, Any] = {"json": read_schema, "grammar": read_grammar}
    arguments = {} if job_file is None else read_job(job_file)
    given = {flag: values[flag.field] for flag in flags if values[flag.field] not in (None, ())}
    _drop_alternatives(arguments, {flag.field for flag in given})
    for flag, value in given.items():
        if flag.metavar == "JSON":
            value = _json_object(flag, value)
        _section(arguments, flag.section)[flag.field] = readers[flag.field](value) if flag.field in readers else value
    engine = _section(arguments, ("engine",))
    if isinstance(engine.get("replicas"), str):
        engine["replicas"] = _replicas(engine["replicas"])
    return arguments


def _drop_alternatives(arguments: dict[str, Any], fields: set[str]) -> None:
    """A flag's prompt or constraint takes the place of the file's, even if that is of another kind."""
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


def _replicas(text: str) -> int | tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)(?::(\d+))?", text)):
        raise InputError(f"replicas must be N or MIN:MAX, got {text!r}")
    return int(match[1]) if match[2] is None else (int(match[1]), int(match[2]))


def _json_object(flag: Flag, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{flag.opts[0]} is not valid JSON: {error}") from None


def _scalar_fields(struct: type[msgspec.Struct]) -> Iterator[tuple[str, dict[str, Any]]]:
    docs = _docstrings(struct)
    for field in msgspec.structs.fields(struct):
        kinds = set(typing.get_args(field.type) or [field.type]) - {type(None)}
        attributes: dict[str, Any] = {"help": docs.get(field.name, "").replace("`", "")}
        if kinds in ({bool}, {int}, {float}, {str}) and typing.get_origin(field.type) is not list:
            if field.name not in _NO_FLAG:
                yield field.name, attributes | {"type": kinds.pop()} | _SPECIAL.get(field.name, {})
        elif field.name in _SPECIAL:
            yield field.name, attributes | _SPECIAL[field.name]


def _docstrings(struct: type) -> dict[str, str]:
    """Python keeps no docstring of a field, so they are read from the source."""
    definition = ast.parse(inspect.getsource(struct)).body[0]
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): str(doc.value.value)
        for field, doc in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(doc, ast.Expr) and isinstance(doc.value, ast.Constant)
    }
