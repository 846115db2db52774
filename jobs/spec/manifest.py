"""What makes a job this job and no other. A run resumes an output only if its manifest is the same.

Settings at their defaults are left out, so a version of rayform with more options still reads an old manifest.
Beside the job, the manifest holds the provenance of its output, which a resume takes over.
"""

import json
import time
import uuid
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Self

import msgspec

from ..inputs.source import InputFile
from .settings import Settings

FORMAT = 2

# The rest only decide where and how fast it runs. The engine's seed is in the task's sampling params by now.
ENGINE_FIELDS_THAT_CHANGE_ANSWERS = (
    "tokenizer",
    "revision",
    "tokenizer_revision",
    "dtype",
    "load_format",
    "max_model_len",
    "reasoning_parser",
    "mm_processor_kwargs",
    "quantization",
)


class Provenance(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What an output's first run settles for all later ones."""

    id: str
    """It is in the footer of each part."""
    started_at: str
    """The time that a chat template sees, in ISO format."""
    model_identity: dict[str, str | None] | None = None
    """Known once an engine has run."""
    adopted_parts: dict[str, Any] = {}
    """The stamps that the parts of format 1 lack, by the hash of their footers."""
    is_of_format_1: bool = False
    """Its parts are yet to be adopted. This is never stored."""

    @classmethod
    def new(cls, timestamp: float | None = None) -> Self:
        started_at = datetime.fromtimestamp(timestamp or time.time()).astimezone()
        return cls(id=uuid.uuid4().hex, started_at=started_at.isoformat(timespec="seconds"))

    @classmethod
    def of_manifest(cls, manifest: dict[str, Any], first_part_time: float) -> Self:
        if manifest["format"] == 1:
            return msgspec.structs.replace(cls.new(first_part_time), is_of_format_1=True)
        provenance = msgspec.convert(manifest, cls)
        datetime.fromisoformat(provenance.started_at)
        return provenance


def manifest_of(settings: Settings, files: list[InputFile]) -> dict[str, Any]:
    engine = msgspec.to_builtins(settings.engine)
    manifest = {
        "format": FORMAT,
        "model": settings.engine.model,
        "engine": {name: engine[name] for name in ENGINE_FIELDS_THAT_CHANGE_ANSWERS if name in engine},
        "task": settings.task.as_data(),
        "limit": settings.limit,
        "shard_rows": settings.shard_rows,
        **msgspec.to_builtins(settings.reading),
        "input": msgspec.to_builtins(files),
    }
    manifest["task"]["sampling_params"].pop("output_kind", None)
    return dict(json.loads(json.dumps(manifest)))


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Each in a few words."""
    if old.get("format") not in range(1, FORMAT + 1):
        return [f"its manifest has format {old.get('format')}, and this version of rayform reads up to {FORMAT}"]
    apart = dict.fromkeys(["format", "input", *Provenance.__struct_fields__])
    return [*_changed_settings(old | apart, new | apart), *_changed_files(old["input"], new["input"])]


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
    if len(old) == len(new) == 1:  # A lone file may move under another name.
        old = [old[0] | {"name": new[0]["name"]}]
    before, after = ({file["name"]: file for file in files} for files in (old, new))
    for name in before | after:
        if name not in before or name not in after:
            yield f"the input file {name} is {'gone' if name in before else 'new'}"
        elif before[name] != after[name]:
            sizes = [f"{file['rows']} rows in {file['bytes']} bytes" for file in (before[name], after[name])]
            yield f"the input file {name} " + (
                "was edited" if sizes[0] == sizes[1] else "had {} and has {}".format(*sizes)
            )
