"""The first promise: a program written against a release keeps working. Additions pass."""

import collections
import functools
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
from rayform import outputs, sampling_params
from rayform.actors.grammar.constraint import Constraint
from rayform.jobs.cli import main
from rayform.jobs.cli.job_file import read_job
from rayform.jobs.runner.submit import SubmittedJob
from rayform.jobs.store.summary import Summary
from rayform.lora import request
from rayform.params.config import EngineConfig
from rayform.params.outputs import ReplicaStats, Span, Stats
from tests.jobs.support import MODEL, numbered, write_input
from tests.support.quiet import ROOT

RELEASES = Path(__file__).parent
SURFACES = {path.parent.name: yaml.safe_load(path.read_text()) for path in sorted(RELEASES.glob("*/surface.yaml"))}
# Users get these from methods and never import them, so they may move.
RETURNED = {kind.__name__: kind for kind in (Constraint, ReplicaStats, Span, Stats, SubmittedJob, Summary)}
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
ENGINE_DEFAULTS = {name: value for each in SURFACES.values() for name, value in each["engine arguments"].items()}
TASK_ARGUMENTS = [name for each in SURFACES.values() for name in each["task arguments"]]
KEYWORDS = {"task": TASK_ARGUMENTS, "engine_arguments": ENGINE_DEFAULTS}
UPGRADE_STEPS = {("BatchJob", "shard_rows has another default"): "For the earlier files, set `shard_rows: 2000`."}
"""The deliberate breaks, each with its upgrade step in the changelog. Any other break fails."""
REQUIRED_WORDS = {"submit": ["--address", "a"], "report": ["out"], "run-batch": ["-i", "in", "-o", "out"]}


def entries(section):
    """Return the entries of this section in every release's surface.yaml, as test cases."""
    cases = []
    for release, surface in SURFACES.items():
        if isinstance(listed := surface[section], dict):
            cases += [pytest.param(name, value, id=f"{release}-{name}") for name, value in listed.items()]
        else:
            cases += [pytest.param(value, id=f"{release}-{index}") for index, value in enumerate(listed)]
    return cases


def find(name):
    owner, _, method = name.partition(".")
    modules = [module for module in (rayform, sampling_params, outputs, request) if owner in module.__all__]
    found = getattr(modules[0], owner) if modules else RETURNED[owner]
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
            is_spelled_out = name in KEYWORDS and new.keys() >= set(KEYWORDS[name])
            if not is_spelled_out and not any(each.kind is Parameter.VAR_KEYWORD for each in new.values()):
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


@pytest.mark.parametrize(("name", "exports"), entries("exports"))
def test_exports(name, exports):
    module = importlib.import_module(name)
    assert [each for each in exports if each not in module.__all__ or not hasattr(module, each)] == []


def test_a_constraint_error_is_a_value_error():
    assert issubclass(rayform.ConstraintError, ValueError)


@pytest.mark.parametrize(("name", "signature"), entries("signatures"))
def test_signatures(name, signature):
    changelog = (ROOT / "CHANGELOG.md").read_text()
    for each in breaks(signature, find(name)):
        assert UPGRADE_STEPS[name, each] in changelog


@pytest.mark.parametrize(("name", "fields"), entries("fields"))
def test_fields(name, fields):
    kind = find(name)
    assigned = kind.__init__.__code__.co_names if inspect.isfunction(kind.__init__) else ()
    assert [field for field in fields if not hasattr(kind, field) and field not in assigned] == []


def test_engine_arguments():
    ignored = SURFACES["0.2"]["ignored engine arguments"]
    default = EngineConfig.from_arguments("m")
    assert json.loads(json.dumps({name: getattr(default, name) for name in ENGINE_DEFAULTS})) == ENGINE_DEFAULTS
    assert EngineConfig.from_arguments(**vars(rayform.EngineArgs("m", **ENGINE_DEFAULTS, **ignored))) == default


@pytest.mark.parametrize("job", entries("job files"))
@pytest.mark.parametrize(("suffix", "dump"), [("yaml", yaml.safe_dump), ("json", json.dumps)])
def test_keys_of_a_job_file(job, suffix, dump, tmp_path):
    job = job | {"engine": ENGINE_DEFAULTS | job.get("engine", {})}
    path = tmp_path / f"job.{suffix}"
    path.write_text(dump(job))
    arguments = read_job(path)
    assert arguments.keys() >= job.keys()
    rayform.BatchJob(**arguments)  # It refuses a key that it does not know.


@pytest.mark.parametrize("name", ["run", "check", "submit"])
def test_a_job_file_is_optional(name):
    command = main.rayform.commands[name]
    assert any(isinstance(option, click.Argument) and not option.required for option in command.params)


@pytest.mark.parametrize("group", entries("flags"))
def test_commands_and_flags(group):
    flags = collections.defaultdict(list, group)
    for name in group["commands"]:
        value_of = functools.partial(parsed_flag, name)
        for kind, value in {"text": __file__, "integer": 1, "number": 0.5}.items():
            assert [flag for flag in flags[kind] if str(value_of(flag, str(value))) != str(value)] == []
        assert [flag for flag in flags["json"] if value_of(flag, '{"a": 1}') not in ('{"a": 1}', {"a": 1})] == []
        assert [flag for flag in flags["repeated"] if list(value_of(flag, "a", flag, "b")) != ["a", "b"]] == []
        assert [flag for flag in flags["switch"] + flags["bare"] if value_of(flag) is not True] == []
        assert [flag for flag in flags["switch"] if value_of(f"--no-{flag[2:]}") is not False] == []


def parsed_flag(name, flag, *words):
    command = main.rayform.commands[name]
    [option] = [option for option in command.params if flag in option.opts + option.secondary_opts]
    return command.make_context(name, [*REQUIRED_WORDS.get(name, []), flag, *words]).params[option.name]


@pytest.mark.parametrize("case", entries("output columns"))
def test_output_columns(case, tmp_path):
    write_input(tmp_path, numbered(1))
    places = {"model": MODEL, "input": tmp_path / "in.parquet", "output": tmp_path / "out"}
    rayform.BatchJob(**places, prompt="{text}", limit=0, **case["job"]).run()
    schema = pq.read_schema(tmp_path / "out/part-000000.parquet")
    assert {field.name: str(field.type) for field in schema}.items() >= case["columns"].items()
