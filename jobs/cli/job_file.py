"""Reads a job file, and the schema or grammar that it or a flag names."""

from pathlib import Path
from typing import Any

from ...params.errors import InputError
from ...params.labels import label_name
from ..files.paths import absolute, model_location
from ..files.typed_files import read_json, read_text, read_yaml
from ..runner.settings import JobArguments
from ..steps.task import CONSTRAINT_FIELDS, StepArguments
from .classes import CLASS_NAME, load_class


class _Job(JobArguments, StepArguments):
    """The keys of a job file. Their annotations decide the types of unquoted YAML values."""

    input: str
    output: str
    steps: dict[str, StepArguments]


def read_job(path: Path) -> dict[str, Any]:
    """Read a YAML or JSON job file as the arguments of `BatchJob`. Paths in it are relative to the file."""
    job = read_json(path, "job file") if path.suffix.lower() == ".json" else read_yaml(path, "job file", _Job)
    if not isinstance(job, dict):
        raise InputError(f"{path} must hold keys and values, such as `model: NAME`")
    steps = _section(job, "steps")
    for task in (job, *(_section(steps, name) for name in steps)):
        _resolve_paths(task, path.parent)
    return job


def _resolve_paths(job: dict[str, Any], folder: Path) -> None:
    """Make the paths of a job or one of its steps absolute, and read the schema or grammar that it names."""
    engine, params = _section(job, "engine"), _section(job, "sampling_params")
    for section, key in (
        (job, "input"),
        (job, "output"),
        (job, "reuse"),
        (job, "examples"),
        (engine, "allowed_local_media_path"),
    ):
        # An empty allowed_local_media_path allows no folder, as in vLLM.
        if isinstance(section.get(key), str) and (section is job or section[key]):
            section[key] = absolute(section[key], folder)
    for section, key in ((job, "model"), (job, "lora"), (job, "student_model"), (engine, "tokenizer")):
        if isinstance(section.get(key), str):
            section[key] = model_location(section[key], folder)
    if isinstance(template := engine.get("chat_template"), str) and "{" not in template:
        engine["chat_template"] = absolute(template, folder)
    for constraint in (_section(params, name) for name in CONSTRAINT_FIELDS):
        if isinstance(schema := constraint.get("json"), str) and not schema.lstrip().startswith("{"):
            constraint["json"] = read_schema(schema, folder)
        if isinstance(labels := constraint.get("choice"), list):  # In a JSON file too, choices are text.
            constraint["choice"] = [label_name(each) if isinstance(each, int | float) else each for each in labels]
        if isinstance(grammar := constraint.get("grammar"), str) and ":" not in grammar:  # Every rule has a colon.
            constraint["grammar"] = read_grammar(Path(absolute(grammar, folder)))


def read_schema(name: str | Path, folder: Path = Path()) -> Any:
    """Return the JSON Schema in the file `name`, or the class that `name` gives as `module:Class`."""
    path = folder / Path(name).expanduser()
    if (match := CLASS_NAME.fullmatch(str(name))) and not path.exists():
        return load_class(match["module"], match["name"], folder)
    if path.suffix == ".py":
        raise InputError(f"name the class in {name} too, as in {name}:Invoice")
    schema = read_json(path, "schema")
    if not isinstance(schema, dict | bool):
        raise InputError(f"the schema {path} must hold a JSON object")
    return schema


def read_grammar(path: Path) -> str:
    return read_text(path, "grammar")


def _section(parent: dict[str, Any], key: str) -> dict[str, Any]:
    section = parent.get(key)
    if not isinstance(section, dict | None):
        raise InputError(f"{key} must hold keys and values, got {section!r:.80}")
    return section or {}
