"""`Settings`: all of a job's arguments, validated."""

import os
import re
from collections.abc import Mapping
from typing import Any, Self

import msgspec

from ...params import checks
from ...params.config import EngineConfig
from ...params.errors import InputError
from ...params.sampling import SamplingParams
from ...params.spelling import require_known
from ...params.structured import StructuredOutputsParams
from ..files.paths import absolute, scrubbed
from ..sources.options import ReadArguments, ReadOptions
from ..steps.task import TaskArguments
from ..steps.task_list import TaskList, read_tasks

SUBMITTED_FILE = "job.json"
"""The settings of a submitted job travel in this file, inside the uploaded package."""

_SECTIONS: dict[str, type[msgspec.Struct]] = {
    "engine": EngineConfig,
    "sampling_params": SamplingParams,
    "sampling_params.structured_outputs": StructuredOutputsParams,
}


class JobArguments(TaskArguments, ReadArguments, total=False):
    """The optional keyword arguments of `BatchJob`. `Settings`, `TaskConfig` and `ReadOptions` document each."""

    shard_rows: int | None
    limit: int | None
    overwrite: bool
    sample_rows: int | None
    append: bool
    retry: bool
    min_valid: float | None
    reuse: str | os.PathLike[str] | None


class Settings(msgspec.Struct, kw_only=True):
    steps: TaskList
    reading: ReadOptions
    input: str
    """The input: a file, a folder or a glob of tables, documents or images, local or at a URI such as s3://bucket."""
    output: str
    """The folder for the Parquet files. Running the job again resumes it."""
    shard_rows: int | None = None
    """How many rows of the input go into each file. The default is 2,000, and up to 10,000 for many small rows."""
    limit: int | None = None
    """Run only this many of the first rows."""
    overwrite: bool = False
    """Delete an earlier job's files from the output, and start over."""
    sample_rows: int | None = None
    """Run only a random sample of this many rows, which the seed fixes."""
    append: bool = False
    """Add the input files that the output has not seen."""
    retry: bool = False
    """Run again the samples that are not valid. Sampling params may differ from the first run's."""
    min_valid: float | None = None
    """Fail unless this share of the latest append or first run is valid, such as 0.95. By default one row is enough."""
    reuse: str | None = None
    """Another job's output, whose valid answers are copied where the step, its model and its cells are the same."""

    def __post_init__(self) -> None:
        self.input, self.output = _location("input", self.input), _location("output", self.output)
        self.reuse = None if self.reuse is None else _location("reuse", self.reuse)
        self.shard_rows = checks.optional_integer("shard_rows", self.shard_rows, 1)
        self.limit = checks.optional_integer("limit", self.limit, 0)
        self.sample_rows = checks.optional_integer("sample_rows", self.sample_rows, 1)
        if self.limit is not None and self.sample_rows is not None:
            raise InputError("limit takes the first rows and sample_rows random ones; set only one of them")
        for name in ("overwrite", "append", "retry"):
            setattr(self, name, checks.flag(name, getattr(self, name)))
        if self.overwrite and (self.append or self.retry):
            name = "append" if self.append else "retry"
            raise InputError(f"overwrite deletes the rows that {name} keeps; set only one of them")
        if self.append and (self.limit is not None or self.sample_rows is not None):
            name = "sample_rows" if self.limit is None else "limit"
            raise InputError(f"append adds every row of each new file, so it cannot go with {name}")
        if self.min_valid is not None:
            self.min_valid = checks.number("min_valid", self.min_valid, 0, 1)

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> Self:
        """Validate the arguments of `BatchJob`, which are also the keys of a job file, and build the settings."""
        of_tasks = ["model", "engine", "steps", *TaskArguments.__annotations__]
        _require_top_level(arguments, ["input", "output", *of_tasks, *JobArguments.__annotations__])
        given = {name: value for name, value in arguments.items() if value is not None}
        for name in ("model", "input", "output")["steps" in given :]:
            if name not in given:
                raise InputError(f"the job has no {name}; set it with --{name} or in the job file")
        steps = read_tasks({name: given.pop(name) for name in of_tasks if name in given})
        reading = ReadOptions(**{name: given.pop(name) for name in ReadOptions.__struct_fields__ if name in given})
        return cls(steps=steps, reading=reading, **given)

    def as_arguments(self) -> dict[str, Any]:
        """Return JSON values from which `from_arguments` makes these settings again."""
        fields = msgspec.structs.asdict(self)
        steps, reading = fields.pop("steps").as_arguments(), msgspec.to_builtins(fields.pop("reading"))
        steps.pop("replaces", None)
        return {**fields, **reading, **steps}


def _require_top_level(arguments: Mapping[str, Any], known: list[str]) -> None:
    for name in arguments.keys() - known:
        for section, kind in _SECTIONS.items():
            if name in kind.__struct_fields__:
                raise InputError(f"{name} belongs under {section}")
        if name == "json_schema":
            raise InputError("json_schema belongs under sampling_params.structured_outputs, as json")
    require_known("argument", arguments, known)


def _location(field: str, value: object) -> str:
    location = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(location, bytes | list | tuple | set | dict):  # They may hold URIs, and so secrets.
        raise InputError(f"{field} must be one path or URI, got a value of type {type(location).__name__}")
    if not isinstance(location, str) or not location or "\0" in location:
        checks.refuse(field, "a path or a URI", value)
    if re.match(r"(s3|gs|gcs|abfss?|hdfs):/(?!/)", location):
        raise InputError(f"the {field} {scrubbed(location)} needs two slashes; give a URI as text, not as a Path")
    return absolute(location)
