"""Turns the arguments of a job, table or dataset into its list of tasks, each with its defaults filled in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import msgspec

from ...params import checks
from ...params.config import EngineConfig
from ...params.errors import InputError
from ...params.sampling import SamplingParams
from ...params.spelling import require_known
from ...params.structured import KINDS
from .task import CONSTRAINT_FIELDS, FOR_EMBED, SAMPLING_FOR_EMBED, TaskConfig

MAX_STEPS = 256
ONLY_STEP = "model"
"""The name of the step in a job with one prompt."""

Steps = Mapping[str, Mapping[str, Any]]

_RESERVED_NAMES = ("row_index", "sample_index", "valid", "error", "student")
_OF_ONE_MODEL = ("revision", "tokenizer", "tokenizer_revision", "reasoning_parser", "chat_template", "hf_overrides")
"""Engine arguments that a step with a model of its own does not inherit."""
_NOT_INHERITED = dict.fromkeys(["where", "min_agreement", "min_recall", "student_model"])
"""Arguments that a step does not take from the one that it replaces."""


class TaskList(msgspec.Struct):
    """The tasks of a job by the names of their steps, in order."""

    tasks: dict[str, TaskConfig]
    is_named: bool
    """Whether the job has named `steps`. Otherwise it has one step, whose answer is spread over many columns."""

    @property
    def first(self) -> TaskConfig:
        """The first task. Its seed and its output_prefix apply to the whole job."""
        return next(iter(self.tasks.values()))

    def target(self, name: str) -> str:
        """Return the step whose columns hold the answers of step `name`."""
        return name if (replaced := self.tasks[name].replaces) is None else self.target(replaced)

    def replacers(self, name: str) -> list[str]:
        """Return the steps that replace step `name`, directly or indirectly, in order."""
        return [each for each in self.tasks if each != name and self.target(each) == name]

    def replace(self, tasks: Mapping[str, TaskConfig]) -> "TaskList":
        return TaskList(self.tasks | dict(tasks), self.is_named)

    def as_arguments(self) -> dict[str, Any]:
        """Return JSON values from which `read_tasks` makes these tasks again, apart from any Pydantic classes."""
        steps = {name: task.as_arguments() for name, task in self.tasks.items()}
        if not self.is_named:
            return steps[ONLY_STEP]
        for step in steps.values():
            del step["output_prefix"]
        return {"steps": steps, "output_prefix": self.first.output_prefix}

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Prefix the message of any InputError raised inside with the step's name, if the job has named steps."""
        try:
            yield
        except InputError as error:
            if self.is_named:
                error.args = (f"step {name!r}: {error}",)
            raise


def read_tasks(arguments: Mapping[str, Any]) -> TaskList:
    """Validate task arguments and return the tasks. With `steps`, the other arguments are every step's defaults."""
    defaults = dict(arguments)
    if (steps := defaults.pop("steps", None)) is None:
        for name in ("where", "replaces"):
            if defaults.get(name) is not None:
                raise InputError(f"{name} needs steps, since a job with one prompt answers every row")
        return TaskList({ONLY_STEP: TaskConfig.from_arguments(defaults)}, is_named=False)
    if not isinstance(steps, Mapping) or not 0 < len(steps) <= MAX_STEPS:
        checks.refuse("steps", f"a dict from names to tasks, with 1 to {MAX_STEPS} of them", steps)
    result, complete = TaskList({}, is_named=True), dict[str, dict[str, Any]]()
    for name, own in steps.items():
        with result.blaming(name):
            _check_name(name, complete)
            if not isinstance(own, Mapping):
                checks.refuse("a step", "a dict or a Task", own)
            if "output_prefix" in own:
                raise InputError("output_prefix is the whole job's, so set it beside steps")
            if (replaced := own.get("replaces")) is not None:
                require_known("earlier step", [replaced], list(complete))
            complete[name] = _over(own, defaults if replaced is None else complete[replaced] | _NOT_INHERITED)
            task = result.tasks[name] = TaskConfig.from_arguments(complete[name])
            if task.sampling_params.n > 1 or not task.merge_chunks:
                raise InputError("steps give one row for each input row, so n > 1 and merge_chunks=False are refused")
    return result


def read_tasks_for(engine: EngineConfig, arguments: Mapping[str, Any]) -> TaskList:
    """Validate task arguments as `read_tasks` does, for a model that is already running with the config `engine`."""
    steps = arguments.get("steps")
    for task in (arguments, *(steps.values() if isinstance(steps, Mapping) else ())):
        if isinstance(task, Mapping) and (task.get("model") or task.get("engine")):
            raise InputError("model and engine are for a BatchJob; here every step runs on this LLM")
    settings = msgspec.structs.asdict(engine)
    return read_tasks({**arguments, "model": settings.pop("model"), "engine": settings})


def step_arguments(arguments: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each step's arguments by name, from the result of `TaskList.as_arguments`."""
    return arguments.get("steps") or {ONLY_STEP: arguments}


def _check_name(name: object, earlier: Mapping[str, Any]) -> None:
    if not isinstance(name, str) or not name.isidentifier():
        checks.refuse("a step's name", "letters, digits and underscores, so that SQL and templates can use it", name)
    taken = {each.casefold() for step in earlier for each in (step, f"{step}_info")}.union(_RESERVED_NAMES)
    if not taken.isdisjoint([name.casefold(), f"{name}_info".casefold()]):
        raise InputError("its name is that of another column of the output; choose another")


def _over(own: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return a step's defaults overridden by its `own` arguments. Dicts are merged key by key."""
    base = dict(defaults)
    if own.get("prompt") is not None or own.get("messages_column") is not None:
        base |= {"embed": None, "pooling_params": None}
    if own.get("prompt") is not None:
        base["messages_column"] = None
    if own.get("messages_column") is not None:
        base |= {"prompt": None, "system": None, "examples": None}
    if own.get("model", base.get("model")) != base.get("model") and isinstance(base.get("engine") or {}, Mapping):
        engine = {name: value for name, value in (base.get("engine") or {}).items() if name not in _OF_ONE_MODEL}
        base |= {"engine": engine, "lora": None}
    if isinstance(params := base.get("sampling_params"), SamplingParams):
        base["sampling_params"] = msgspec.structs.asdict(params)
    if own.get("embed") is not None:
        base = {name: value for name, value in base.items() if name in FOR_EMBED}
        if isinstance(params := base.get("sampling_params"), Mapping):
            base["sampling_params"] = {name: params[name] for name in SAMPLING_FOR_EMBED if name in params}
    merged = base | dict(own)
    for name, value in own.items():
        if isinstance(value, Mapping) and isinstance(base.get(name), Mapping):
            merged[name] = {**base[name], **value}
    if isinstance(params := own.get("sampling_params", {}), Mapping) and isinstance(base.get("sampling_params"), dict):
        merged["sampling_params"] = _with_constraint(params, base["sampling_params"])
    return merged


def _with_constraint(own: Mapping[str, Any], base: Mapping[str, Any]) -> dict[str, Any]:
    """Merge a step's sampling params over the defaults. The step's constraint, or its null, replaces the default one.

    If one side's `structured_outputs` has only options, and no `json`, `choice` or the like, they apply to the other
    side's constraint.
    """
    options: dict[str, Any] = {}
    constraint: Any = None
    stated = [own[name] for name in CONSTRAINT_FIELDS if name in own]
    is_dropped = bool(stated) and all(value is None for value in stated)
    for params in () if is_dropped else (base, own):
        for value in (params[name] for name in CONSTRAINT_FIELDS if params.get(name) is not None):
            if isinstance(value, Mapping) and all(value.get(kind) is None for kind in KINDS):
                options |= {name: option for name, option in value.items() if name not in KINDS}
            else:
                constraint = msgspec.structs.asdict(value) if isinstance(value, msgspec.Struct) else value
                options = {name: value for name, value in options.items() if name not in constraint}
    merged = {name: value for name, value in {**base, **own}.items() if name not in CONSTRAINT_FIELDS}
    if constraint is None:
        return merged
    fields = {name: value for name, value in (constraint | options).items() if value is not None}
    return merged | {"guided_decoding" if "backend" in constraint else "structured_outputs": fields}
