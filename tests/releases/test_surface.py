"""The first promise: a program written against a release keeps working. Additions pass."""

import importlib
import inspect
import json
from inspect import Parameter
from pathlib import Path

import click
import msgspec
import pyarrow.parquet as pq
import pytest
import yaml

import rayform
from rayform import sampling_params
from rayform.actors.grammar.constraint import Constraint
from rayform.jobs.cli import main
from rayform.jobs.cli.job_file import read_job
from rayform.jobs.runner.submit import SubmittedJob
from rayform.jobs.store.summary import Summary
from rayform.params.config import EngineConfig
from rayform.params.outputs import Logprob, ReplicaStats, Stats
from tests.jobs.support import MODEL, numbered, write_input

SURFACE = yaml.safe_load((Path(__file__).parent / "0.1/surface.yaml").read_text())
# Users get these from methods and never import them, so they may move.
RETURNED = {kind.__name__: kind for kind in (Constraint, Logprob, ReplicaStats, Stats, SubmittedJob, Summary)}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def find(name):
    owner, _, method = name.partition(".")
    found = RETURNED.get(owner) or getattr(rayform, owner, None) or getattr(sampling_params, owner)
    return getattr(found, method) if method else found


def parameters_of(function):
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    for field in msgspec.structs.fields(function) if hasattr(function, "__struct_fields__") else ():
        if field.default_factory is not msgspec.NODEFAULT:
            parameters[field.name] = parameters[field.name].replace(default=field.default_factory())
    return parameters


def breaks(signature, function):
    """The ways in which a call that fitted `signature` would fail, or mean something else, with `function`."""
    old = parameters_of(eval(f"lambda {signature[1:-1]}: None", vars(sampling_params).copy()))
    new = parameters_of(function)
    for position, (name, before) in enumerate(old.items()):
        after = new.get(name)
        if before.kind is Parameter.VAR_KEYWORD:
            if not any(each.kind is Parameter.VAR_KEYWORD for each in new.values()):
                yield f"**{name} is gone"
        elif after is None or after.kind not in (before.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{name} cannot be passed as before"
        elif before.kind in POSITIONAL and list(new).index(name) != position:
            yield f"{name} has moved"
        elif before.default is not Parameter.empty and after.default != before.default:
            yield f"{name} has another default"
    for name, after in new.items():
        variadic = after.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        if name not in old and not variadic and after.default is Parameter.empty:
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a=0, b=1, c=2, *, d=3, **more: None, []),
        (lambda a, b=1, *, c=2: None, ["**rest is gone"]),
        (lambda a, *, b=1, c=2, **rest: None, ["b cannot be passed as before"]),
        (lambda a, b=1, **rest: None, ["c cannot be passed as before"]),
        (lambda a, d=0, b=1, *, c=2, **rest: None, ["b has moved"]),
        (lambda a, b, *, c=3, **rest: None, ["b has another default", "c has another default"]),
        (lambda a, b=1, *, c=2, d, **rest: None, ["d is new and required"]),
    ],
)
def test_a_break_is_told_from_an_addition(function, expected):
    assert list(breaks("(a, b=1, *, c=2, **rest)", function)) == expected


@pytest.mark.parametrize("name", SURFACE["exports"])
def test_exports(name):
    module = importlib.import_module(name)
    assert [each for each in SURFACE["exports"][name] if each not in module.__all__ or not hasattr(module, each)] == []


def test_a_constraint_error_is_a_value_error():
    assert issubclass(rayform.ConstraintError, ValueError)


@pytest.mark.parametrize("name", SURFACE["signatures"])
def test_signatures(name):
    assert list(breaks(SURFACE["signatures"][name], find(name))) == []


@pytest.mark.parametrize("name", SURFACE["fields"])
def test_fields(name):
    kind = find(name)
    assigned = kind.__init__.__code__.co_names if inspect.isfunction(kind.__init__) else ()
    assert [field for field in SURFACE["fields"][name] if not hasattr(kind, field) and field not in assigned] == []


def test_engine_arguments():
    defaults = SURFACE["engine arguments"]
    for config in (EngineConfig.from_arguments("m"), EngineConfig.from_arguments("m", **defaults)):
        assert {name: getattr(config, name) for name in defaults} == defaults


@pytest.mark.parametrize("job", SURFACE["job files"])
@pytest.mark.parametrize(("suffix", "dump"), [("yaml", yaml.safe_dump), ("json", json.dumps)])
def test_keys_of_a_job_file(job, suffix, dump, tmp_path):
    job = job | {"engine": SURFACE["engine arguments"] | job.get("engine", {})}
    path = tmp_path / f"job.{suffix}"
    path.write_text(dump(job))
    arguments = read_job(path)
    assert arguments.keys() >= job.keys()
    rayform.BatchJob(**arguments)  # It refuses a key that it does not know.


@pytest.mark.parametrize("name", SURFACE["commands"])
def test_commands_and_flags(name):
    command, flags = main.rayform.commands[name], SURFACE["flags"]
    options = {spelling: option for option in command.params for spelling in option.opts + option.secondary_opts}
    assert {*SURFACE["commands"][name], *(flag for group in flags.values() for flag in group)} <= options.keys()
    assert any(isinstance(option, click.Argument) and not option.required for option in command.params)

    def parsed(flag, *words):
        address = ["--address", "a"] if name == "submit" else []
        return command.make_context(name, [*address, flag, *words]).params[options[flag].name]

    for kind, value in {"text": "1", "integer": 1, "number": 0.5}.items():
        assert [flag for flag in flags[kind] if str(parsed(flag, str(value))) != str(value)] == []
    assert [flag for flag in flags["repeated"] if list(parsed(flag, "a", flag, "b")) != ["a", "b"]] == []
    assert [flag for flag in flags["switch"] if (parsed(flag), parsed(f"--no-{flag[2:]}")) != (True, False)] == []


def test_output_columns(tmp_path):
    write_input(tmp_path, numbered(1))
    params = {"logprobs": 1, "prompt_logprobs": 1, "structured_outputs": {"choice": ["a", "b"], "score_choices": True}}
    places = {"model": MODEL, "input": tmp_path / "in.parquet", "output": tmp_path / "out"}
    rayform.BatchJob(**places, prompt="{text}", sampling_params=params, limit=0).run()
    schema = pq.read_schema(tmp_path / "out/part-000000.parquet")
    assert {field.name: str(field.type) for field in schema}.items() >= SURFACE["output columns"].items()
