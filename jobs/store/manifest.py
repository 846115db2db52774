"""What makes a job this job and no other. A run resumes an output only if its manifest is the same.

Settings at their defaults are left out, so a version of rayform with more options still reads an old manifest.
Beside the job, the manifest holds the provenance of its output, which a resume takes over.
"""

import copy
import json
import time
import uuid
from collections.abc import Iterator
from datetime import datetime
from typing import Any, Self

import msgspec

from ...params.config import ENGINE_FIELDS_THAT_CHANGE_ANSWERS
from ...params.errors import InputError
from ..runner.settings import Settings
from ..sources.source import InputFile

FORMAT = 2
_FINISH = "finish_within_max_tokens"  # It is a field of the constraint, but allows the same answers.


class Retry(msgspec.Struct, kw_only=True):
    sampling_params: dict[str, Any]
    """As `retry_params` gives them."""
    finished: bool = False
    """Until then, a retry with the same params goes on with this one."""


class Provenance(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What an output's runs settle for all later ones."""

    id: str
    """It is in the footer of each part."""
    started_at: str
    """The time that a chat template sees, in ISO format."""
    model_identity: dict[str, str | None] | None = None
    """Known once an engine has run."""
    context: int | None = None
    """The model's, in tokens, if a run has looked it up. A report holds the prompts against it."""
    adopted_parts: dict[str, Any] = {}
    """The stamps that the parts of format 1 lack, by the hash of their footers."""
    task_state: dict[str, Any] = {}
    """What all rows share beside the task, such as the means of a calibration."""
    appended_from: list[int] = []
    """For each append, the place of its first file in `input`."""
    retries: list[Retry] = []
    """A part's footer has the number of the last that went over it, from 1."""
    input_versions: dict[str, str] = {}
    """Each file's version when it was last known to have its parts' rows."""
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


class Record(msgspec.Struct):
    """A manifest, in its three parts."""

    job: dict[str, Any]
    files: list[InputFile]
    """In the order of their rows."""
    provenance: Provenance

    @classmethod
    def of_manifest(cls, manifest: dict[str, Any], first_part_time: float) -> Self:
        job = {key: value for key, value in manifest.items() if key not in ("input", *Provenance.__struct_fields__)}
        files = msgspec.convert(manifest["input"], list[InputFile])
        provenance = Provenance.of_manifest(manifest, first_part_time)
        places = [0, *provenance.appended_from, len(files)]
        if places != sorted(set(places)) or not isinstance(job["task"]["sampling_params"], dict):
            raise InputError("it contradicts itself")
        return cls(job, files, provenance)

    def as_manifest(self) -> dict[str, Any]:
        return {**self.job, "input": msgspec.to_builtins(self.files), **msgspec.to_builtins(self.provenance)}


def job_of(settings: Settings, adapter_key: str | None = None) -> dict[str, Any]:
    engine = msgspec.to_builtins(settings.engine)
    manifest = {
        "format": FORMAT,
        "model": settings.engine.model,
        "engine": {name: engine[name] for name in ENGINE_FIELDS_THAT_CHANGE_ANSWERS if name in engine},
        **({"lora": adapter_key} if adapter_key else {}),
        "task": settings.task.as_data(),
        "limit": settings.limit,
        **({} if settings.sample_rows is None else {"sample_rows": settings.sample_rows}),
        "shard_rows": settings.shard_rows,
        **msgspec.to_builtins(settings.reading),
    }
    manifest["task"]["sampling_params"].pop("output_kind", None)
    return dict(json.loads(json.dumps(manifest)))


def retry_params(job: dict[str, Any]) -> dict[str, Any]:
    """The job's sampling params that a retry may change: those that shape neither the rows nor their columns."""
    params = dict(job["task"]["sampling_params"])
    params.pop("n", None)
    if (params.pop("structured_outputs", None) or {}).get(_FINISH):
        params[_FINISH] = True
    return params


def as_first_run(job: dict[str, Any], first: dict[str, Any]) -> dict[str, Any]:
    """`job`, with the first run's values of what a retry may change."""
    job, params, theirs = copy.deepcopy(job), job["task"]["sampling_params"], first["task"]["sampling_params"]
    ours = {name: copy.deepcopy(params[name]) for name in ("n", "structured_outputs") if name in params}
    if constraint := ours.get("structured_outputs"):
        constraint.pop(_FINISH, None)
        constraint |= {name: value for name, value in theirs.get("structured_outputs", {}).items() if name == _FINISH}
    job["task"]["sampling_params"] = {
        name: value for name, value in retry_params(first).items() if name != _FINISH
    } | ours
    return job


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """Between two jobs, each in a few words."""
    return list(_changed_settings(old | {"format": None}, new | {"format": None}))


def _changed_settings(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name in old | new:
        before, after = old.get(name), new.get(name)
        if name == "json":
            if json.dumps(before) != json.dumps(after):  # The order of a schema's keys is that of the answer's.
                yield "the JSON schema differs"
        elif name == "lora" and before and after and before != after:
            yield "the adapter differs"
        elif name in ("choice", "examples") and before and after:
            if json.dumps(before) != json.dumps(after):  # The model sees them in their order.
                yield f"{name} was {_shown(before)} and is now {_shown(after)}"
        elif isinstance(before, dict) and isinstance(after, dict):
            yield from _changed_settings(before, after)
        elif before != after:
            yield f"{name} was {_shown(before)} and is now {_shown(after)}"


def _shown(value: Any) -> str:
    text = "not set" if value is None else repr(value)
    return text if len(text) <= 80 else f"{text[:50]}...{text[-27:]}"
