"""`_manifest.json`: the settings and input that identify a job, and the choices that its first run fixed."""

import copy
import json
import uuid
from collections.abc import Collection, Iterator
from datetime import datetime
from typing import Any, Self

import msgspec

from ...params.class_schema import ClassSchema
from ...params.config import ENGINE_FIELDS_THAT_CHANGE_ANSWERS, EngineConfig
from ...params.fingerprint import fingerprint, rough_fingerprint
from ..sources.source import InputFile
from ..steps.task import TaskConfig
from ..steps.task_list import ONLY_STEP
from ..student.guarantee import Guarantee

FORMAT = 3
_NO_PART_OF_AN_ANSWER = ("where", "replaces", "output_prefix", "min_agreement", "min_recall", "student_model")
NO_CLASS = "no class"
_FINISH = "finish_within_max_tokens"  # It is a field of the constraint, but allows the same answers.


def recorded_engine(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the engine settings that change answers and differ from their defaults.

    msgspec's `omit_defaults` is not enough, since it keeps a string that only equals its default.
    """
    defaults = {field.name: field.default for field in msgspec.structs.fields(EngineConfig)}
    names = (name for name in ENGINE_FIELDS_THAT_CHANGE_ANSWERS if name in settings)
    return {name: settings[name] for name in names if settings[name] != defaults[name]}


class Retry(msgspec.Struct, kw_only=True):
    sampling_params: dict[str, Any]
    """The retry's sampling params, as `StepRecord.retry_params` returns them."""
    finished: bool = False
    """Whether the retry has finished. Until it has, a retry with the same params resumes it."""


class StudentRun(msgspec.Struct):
    guarantee: Guarantee
    answers: str
    """The digest of the file with the model's answers to the training and test rows."""


class StudentRecord(msgspec.Struct):
    weights: str | None = None
    """The digest of the classifier's file, once a run has had enough rows to train it."""
    model_identity: dict[str, str | None] | None = None
    """The identity of the student's embedding model, `student_model`."""
    runs: dict[str, StudentRun] = {}
    """The student's test results for the first run and each append, in order, keyed by `students.run_key`."""


class StepRecord(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One step's record in the manifest. Defaults are omitted, so a release with more options reads old manifests."""

    model: str
    engine: dict[str, Any]
    lora: str | None = None
    """The digest of the step's LoRA adapter, if it has one."""
    task: dict[str, Any]
    processors: str | None = None
    """The fingerprint of the logits processors."""
    validator: str | None = None
    """The fingerprint of the Pydantic class that all valid answers have passed, NO_CLASS, or None if unknown."""
    defaults: dict[str, Any] = {}
    """The defaults that the output began with, which hold for all its runs."""
    model_identity: dict[str, str | None] | None = None
    """The model's identity, such as its commit, recorded once the model has started."""
    context: int | None = None
    """The model's context length in tokens, once it has started."""
    task_state: dict[str, Any] = {}
    """The state that `Step.fit` returned, such as the means of a calibration."""
    student: StudentRecord | None = None
    retries: list[Retry] = []
    """The step's retries, in order. An output file's footer has the number, from 1, of the last that covered it."""

    @classmethod
    def of(cls, task: TaskConfig, adapter_key: str | None, defaults: dict[str, Any]) -> Self:
        settings, data = msgspec.to_builtins(task.engine), task.with_defaults(defaults).as_data()
        data["sampling_params"].pop("output_kind", None)
        engine, data = json.loads(json.dumps([recorded_engine(settings), data]))
        record = cls(model=task.engine.model, engine=engine, lora=adapter_key, task=data, defaults=defaults)
        if processors := task.sampling_params.logits_processors:
            record.processors = rough_fingerprint(processors)
        schema = task.constraint and task.constraint.json
        record.validator = fingerprint(schema.load_class()) if isinstance(schema, ClassSchema) else NO_CLASS
        return record

    @property
    def guarantees(self) -> list[Guarantee]:
        """The agreement guarantee of the step's student for each run, in order."""
        return [run.guarantee for run in self.student.runs.values()] if self.student else []

    def retry_params(self) -> dict[str, Any]:
        """Return the sampling params that a retry may change: those that affect neither the row count nor the
        columns.
        """
        params = dict(self.task["sampling_params"])
        params.pop("n", None)
        if self.processors:
            params["logits_processors"] = self.processors
        constraint = params.pop("structured_outputs", None) or {}
        return params | {name: constraint[name] for name in (_FINISH, "locale") if constraint.get(name)}

    def differences(self, new: Self, *, is_retry: bool) -> Iterator[str]:
        """Yield a short description of each difference from `new` that prevents resuming this step."""
        if self.lora and new.lora and self.lora != new.lora:
            yield "the adapter differs"
        if self.processors and new.processors and self.processors != new.processors and not is_retry:
            yield "the code or the data of a logits processor differs"
        # Adding a locale changes no valid answer's value. It only resolves ambiguous spellings.
        free = [_FINISH] if "locale" in self.retry_params() else [_FINISH, "locale"]
        old, now = (
            {"model": each.model, "engine": each.engine, "lora": None if self.lora and new.lora else each.lora}
            | {"task": each._without_retry_params(free) if is_retry else each.task}
            for each in (self, new)
        )
        yield from _changed_settings(old, now)

    def answer_differences(self, new: Self, ignored: Collection[str], *, is_retry: bool) -> Iterator[str]:
        """Yield each difference from `new` that could change an answer. `ignored` names model settings to skip."""

        def reduced(step: Self) -> Self:
            task = {name: value for name, value in step.task.items() if name not in _NO_PART_OF_AN_ANSWER}
            if (step.task["sampling_params"].get("structured_outputs") or {}).get("choice"):
                task.setdefault("answer_prefix", step.defaults.get("answer_prefix", ""))
            task["answer_prefix"] = task.get("answer_prefix") or None
            task["the rule for merging chunks"] = step.defaults.get("merge") if "chunk_tokens" in task else None
            if "params_column" in task:  # A row's own constraint takes these.
                task["defaults"] = {name: step.defaults.get(name) for name in ("temperature", "answer_prefix")}
                task["defaults"]["answer_prefix"] = step.task.get("answer_prefix", task["defaults"]["answer_prefix"])
            engine = {name: value for name, value in step.engine.items() if name not in ignored}
            return msgspec.structs.replace(
                step, model="" if "model" in ignored else step.model, engine=engine, task=task
            )

        yield from reduced(self).differences(reduced(new), is_retry=is_retry)
        if new.processors and not self.processors and not is_retry:
            yield "its logits processors are known only by their names"
        if self.task_state != new.task_state:
            yield "the calibration or the size of chunks differs"

    def _without_retry_params(self, constraint_fields: list[str]) -> dict[str, Any]:
        params = {name: copy.copy(self.task["sampling_params"].get(name)) for name in ("n", "structured_outputs")}
        for name in constraint_fields:
            (params["structured_outputs"] or {}).pop(name, None)
        return self.task | {"sampling_params": params}


class Manifest(msgspec.Struct, kw_only=True, omit_defaults=True):
    format: int
    """The format version that the manifest was read in. It is always written in the newest."""
    steps: dict[str, StepRecord]
    has_named_steps: bool = True
    limit: int | None
    sample_rows: int | None = None
    shard_rows: int
    reading: dict[str, Any] = {}
    """The options for reading the input."""
    input: list[InputFile] = []
    """The input files, in the order of their rows."""
    id: str
    """A random name for the output, which is also in the footer of each of its files."""
    started_at: str
    """The time that a chat template sees, in ISO format."""
    appended_from: list[int] = []
    """For each append, the index of its first file in `input`."""
    input_versions: dict[str, str] = {}
    """Each input file's version when it was last known to have the rows that the output was made from."""
    sample_digest: str | None = None
    """A digest of the sampled rows that the steps were fitted to, such as for calibration, if any were."""
    moved_from: dict[str, str] = {}
    """The original name of each moved input file, by its current name. Its path and partition cells keep the
    original.
    """
    new_schema: bytes | None = None
    """The serialized Arrow schema of the output files, set only while they are being rewritten to it."""
    input_folder: str | None = None
    """Where the report finds the input's PDFs, as `recorded_folder` gives it."""
    has_only_text_files: bool = False
    """Whether the input leaves out the documents that are not plain text."""
    adopted_parts: dict[str, Any] = {}
    """Footer metadata for output files that release 0.1 wrote without any, keyed by the hash of each file's footer."""

    def __post_init__(self) -> None:
        datetime.fromisoformat(self.started_at)
        places = [0, *self.appended_from, max(len(self.input), 1)]
        if places != sorted(set(places)) or not all(
            isinstance(step.task["sampling_params"], dict) for step in self.steps.values()
        ):
            raise ValueError("it contradicts itself")

    @classmethod
    def new(cls, **fields: Any) -> Self:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        return cls(format=FORMAT, id=uuid.uuid4().hex, started_at=now, **fields)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        """Read what `as_json` wrote. `migrations.read_manifest` reads any format."""
        known = (*cls.__struct_fields__, *StepRecord.__struct_fields__)
        fields = stored | {"reading": {name: value for name, value in stored.items() if name not in known}}
        if "steps" not in stored:
            fields |= {"steps": {ONLY_STEP: stored}, "has_named_steps": False}
        return msgspec.convert(fields, cls)

    def as_json(self) -> dict[str, Any]:
        """Return the manifest as it is stored. A job with one prompt has the keys of its step at the top."""
        stored: dict[str, Any] = msgspec.to_builtins(self) | {"format": FORMAT}
        if not stored.pop("has_named_steps", True):
            stored = {"format": FORMAT} | stored.pop("steps")[ONLY_STEP] | stored
        reading = stored.pop("reading", {})
        return stored | dict(reading)

    @property
    def first(self) -> StepRecord:
        """The first step. Its seed and its output_prefix apply to the whole job."""
        return next(iter(self.steps.values()))

    @property
    def lasting_reading(self) -> dict[str, Any]:
        """The recorded reading options that later runs inherit if they omit them, since a run may have chosen them."""
        lasting = ("input_exclude", "input_version", "csv_escape")
        return {name: value for name, value in self.reading.items() if name in lasting or isinstance(value, dict)}

    @property
    def prefix(self) -> str:
        return str(self.first.task.get("output_prefix", ""))

    def group_of(self, step: str) -> list[str]:
        """Return a step's name, followed by the steps that replace it directly or indirectly, in order."""
        group = [step]
        for name, record in self.steps.items():
            group += [name] * (record.task.get("replaces") in group)
        return group

    def differences(self, new: Self, *, is_retry: bool = False) -> list[str]:
        """Return a short description of each setting in which `new` differs from this job. Input files are ignored."""
        old_names, names = (list(each.steps) if each.has_named_steps else None for each in (self, new))
        if old_names != names:
            return list(_changed_settings({"steps": old_names}, {"steps": names}))
        changes = [
            f"in step {name!r}, " * self.has_named_steps + change
            for name, step in self.steps.items()
            for change in step.differences(new.steps[name], is_retry=is_retry)
        ]
        old, now = (
            {"limit": each.limit, "sample_rows": each.sample_rows, "shard_rows": each.shard_rows} | each.reading
            for each in (self, new)
        )
        return [*changes, *_changed_settings(old, now)]


def _changed_settings(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    for name in old | new:
        before, after = old.get(name), new.get(name)
        if name == "json":
            if json.dumps(before) != json.dumps(after):  # The order of a schema's keys is that of the answer's.
                yield "the JSON schema differs"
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
