"""What makes a job this job and no other. A run resumes an output only if its manifest is the same.

Settings at their defaults are left out, so a version of rayform with more options still reads an old manifest.
"""

import json
from collections.abc import Iterator
from typing import Any

import msgspec

from ..inputs.source import InputFile
from .settings import Settings

FORMAT = 1

# The rest only decide where and how fast it runs. The engine's seed is in the task's sampling params by now.
ENGINE_FIELDS_THAT_CHANGE_ANSWERS = (
    "tokenizer",
    "revision",
    "dtype",
    "load_format",
    "max_model_len",
    "reasoning_parser",
)


def manifest_of(settings: Settings, files: list[InputFile]) -> dict[str, Any]:
    engine = msgspec.to_builtins(settings.engine)
    manifest = {
        "format": FORMAT,
        "model": settings.engine.model,
        "engine": {name: engine[name] for name in ENGINE_FIELDS_THAT_CHANGE_ANSWERS if name in engine},
        "task": settings.task.as_data(),
        "limit": settings.limit,
        "shard_rows": settings.shard_rows,
        "input": msgspec.to_builtins(files),
    }
    manifest["task"]["sampling_params"].pop("output_kind", None)
    return dict(json.loads(json.dumps(manifest)))


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Each in a few words."""
    if old.get("format") != FORMAT:
        return [f"its manifest has format {old.get('format')}, and this version of rayform reads format {FORMAT}"]
    return [
        *_changed_settings(old | {"input": None}, new | {"input": None}),
        *_changed_files(old.get("input", []), new["input"]),
    ]


def _changed_settings(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name in old | new:
        before, after = old.get(name), new.get(name)
        if name == "json":
            if json.dumps(before) != json.dumps(after):  # The order of a schema's keys is that of the answer's.
                yield "the JSON schema differs"
        elif isinstance(before, dict) and isinstance(after, dict):
            yield from _changed_settings(before, after)
        elif before != after:
            yield f"{name} was {_shown(before)} and is now {_shown(after)}"


def _shown(value: Any) -> str:
    text = "not set" if value is None else repr(value)
    return text if len(text) <= 80 else f"{text[:50]}...{text[-27:]}"


def _changed_files(old: list[dict[str, Any]], new: list[dict[str, Any]]) -> Iterator[str]:
    before, after = ({file["name"]: file for file in files} for files in (old, new))
    for name in before | after:
        if name not in before or name not in after:
            yield f"the input file {name} is {'gone' if name in before else 'new'}"
        elif before[name] != after[name]:
            sizes = [f"{file['rows']} rows in {file['bytes']} bytes" for file in (before[name], after[name])]
            yield f"the input file {name} " + (
                "was edited" if sizes[0] == sizes[1] else "had {} and has {}".format(*sizes)
            )
