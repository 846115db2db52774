"""Describes, for a report, the job that wrote an output and each of its steps."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Self

from ...params.structured import KINDS
from ..store.manifest import Manifest, StepRecord
from ..student.guarantee import Guarantee


@dataclass
class StepInfo:
    """One step's settings, from the manifest. They stay empty for an in-memory table, which has no manifest."""

    name: str
    model: str | None = None
    engine: dict[str, Any] = field(default_factory=dict)
    lora: str | None = None
    task: dict[str, Any] = field(default_factory=dict)
    retries: list[dict[str, Any]] = field(default_factory=list)
    """The sampling params of each retry."""
    context: int | None = None
    guarantees: list[Guarantee] = field(default_factory=list)
    """The agreement guarantee of the step's student classifier, for each run."""

    @classmethod
    def of_record(cls, name: str, record: StepRecord) -> Self:
        retries = [retry.sampling_params for retry in record.retries]
        context = record.context or record.engine.get("max_model_len")
        return cls(name, record.model, record.engine, record.lora, record.task, retries, context, record.guarantees)

    @property
    def params(self) -> dict[str, Any]:
        return self.task.get("sampling_params") or {}

    @property
    def constraint(self) -> dict[str, Any]:
        return self.params.get("structured_outputs") or {}

    @property
    def is_json(self) -> bool:
        return any(self.constraint.get(kind) is not None for kind in KINDS if kind.startswith("json"))

    @property
    def may_be_json(self) -> bool:
        return self.is_json or not self.task or self.task.get("params_column") is not None

    @property
    def max_tokens(self) -> int | None:
        """The largest max_tokens of the first run and any retries, or None if one of them had no limit."""
        limits: list[Any] = [params.get("max_tokens") for params in (self.params, *self.retries)]
        return max(limits) if all(limits) else None

    def settings(self) -> Iterator[tuple[str, Any]]:
        """Yield the name and value of each setting of the step, named as in a job file."""
        retries = {f"retry {number}": changed for number, changed in enumerate(self.retries, 1)}
        named = {"model": self.model, "lora": self.lora} | self.engine | self.task | self.params | self.constraint
        for name, value in (named | retries).items():
            if value is not None and name not in ("sampling_params", "structured_outputs"):
                yield name, value


@dataclass
class JobInfo:
    steps: dict[str, StepInfo]
    has_named_steps: bool
    prefix: str
    input_rows: int
    scope: dict[str, int] = field(default_factory=dict)
    """The job's `limit` and `sample_rows`, by name, if they are set."""
    files: dict[str, int] = field(default_factory=dict)
    """The size in bytes of each input file, by name."""
    input_folder: str | None = None
    """The input's folder as the manifest records it, from which the report reads PDFs to show their pages."""

    @classmethod
    def of_manifest(cls, manifest: Manifest) -> Self:
        scope = {"limit": manifest.limit, "sample_rows": manifest.sample_rows}
        return cls(
            {name: StepInfo.of_record(name, record) for name, record in manifest.steps.items()},
            manifest.has_named_steps,
            manifest.prefix,
            sum(file.rows for file in manifest.input),
            {name: rows for name, rows in scope.items() if rows is not None},
            {file.name: file.bytes for file in manifest.input},
            manifest.input_folder,
        )

    @property
    def rows(self) -> int:
        """The number of input rows that the finished output covers, after `limit` and `sample_rows`."""
        return min([self.input_rows, *self.scope.values()])

    def column_of(self, step: str) -> str:
        """Return the step whose columns hold `step`'s answers: the step itself, or the one that it replaces."""
        replaced = self.steps[step].task.get("replaces")
        return step if replaced is None else self.column_of(replaced)

    def settings(self, step: str) -> dict[str, str]:
        """Return a step's settings as text, with the differing settings of any steps that replace it."""
        named = dict(self.steps[step].settings())
        for other in self.steps.values():
            if other.name != step and self.column_of(other.name) == step:
                own = {name: value for name, value in other.settings() if value != named.get(name)}
                named |= {f"{other.name}: {name}": value for name, value in own.items()}
        return {name: _as_text(value) for name, value in (named | self.scope).items()}


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    text = json.dumps(value, ensure_ascii=False)
    is_flat = isinstance(value, list) and not any(isinstance(item, list | dict) for item in value)
    return text if len(text) <= 100 or is_flat else json.dumps(value, ensure_ascii=False, indent=2)
