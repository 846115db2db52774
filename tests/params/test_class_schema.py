"""A Pydantic class stays with its schema through copies, and reaches processes that cannot import it."""

import copy
import importlib
import json
import pickle
import subprocess
import sys
import threading

import msgspec
import pydantic
import pytest

from rayform import ConstraintError, SamplingParams, StructuredOutputsParams
from rayform.actors.grammar.compiler import compile_grammar
from rayform.actors.grammar.constraint import Constraint
from rayform.cluster.packing import pack
from rayform.jobs.steps.task import restore_class
from rayform.params import wire
from rayform.params.class_schema import ClassSchema
from rayform.params.requests import Request, TextPrompt
from rayform.sampling_params import GuidedDecodingParams
from tests.actors.grammar.support import vocabulary_of
from tests.jobs.steps.support import task_of


def refusing(banned):
    """Each call makes another class with the same name and schema."""
    lock = threading.Lock()  # noqa: F841 (Pydantic remembers this variable, which cannot be pickled)

    class Count(pydantic.BaseModel):
        n: int

        @pydantic.field_validator("n")
        @classmethod
        def allowed(cls, n):
            if n in banned:
                raise ValueError(f"{n} is banned")
            return n

    return Count


def params_of(model):
    return SamplingParams(structured_outputs=StructuredOutputsParams(json=model))


def on_a_worker(params):
    constraint, vocabulary = wire.decode_constraint(wire.pack_params(params)[1]), vocabulary_of()
    return Constraint(pickle.loads(pickle.dumps(compile_grammar(constraint, vocabulary))), vocabulary)


def through_data(params):
    task = task_of({"prompt": "", "sampling_params": params})
    arguments = json.loads(json.dumps(task.as_data()))
    restore_class(arguments, task.pickled_class())
    return task_of(arguments).sampling_params


ROUTES = {
    "as it is": params_of,
    "clone": lambda model: params_of(model).clone(),
    "pickle": lambda model: pickle.loads(pickle.dumps(params_of(model))),
    "guided_decoding": lambda model: SamplingParams(guided_decoding=GuidedDecodingParams(json=model)),
    "dict": lambda model: SamplingParams(structured_outputs={"json": model}),
    "its schema": lambda model: params_of(copy.copy(StructuredOutputsParams(json=model).json)),
    "a submitted job": lambda model: through_data(params_of(model)),
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_the_class_stays_with_its_schema(route):
    constraint = on_a_worker(route(refusing({1})))
    assert constraint.validates('{"n": 2}')
    assert constraint.error('{"n": 1}') == "Count rejects the answer at #/n: Value error, 1 is banned"


def test_as_data_it_is_the_plain_schema():
    model = refusing({1})
    with_class, plain = params_of(model), params_of(model.model_json_schema())
    assert with_class == plain and msgspec.json.encode(with_class) == msgspec.json.encode(plain)
    tasks = [task_of({"prompt": "", "sampling_params": params}) for params in (with_class, plain)]
    assert json.dumps(tasks[0].as_data()) == json.dumps(tasks[1].as_data())


def test_each_class_and_each_state_of_its_data_has_a_key_of_its_own():
    def key(model):
        return wire.pack_params(params_of(model))[0].constraint_key

    model = refusing(banned := {1})
    before = key(model)
    assert key(model) == before
    banned.add(2)
    assert len({before, key(model), key(refusing({3})), key(model.model_json_schema())}) == 4


def test_a_later_state_of_a_class_leaves_an_earlier_constraint_alone():
    model = refusing(banned := {1})
    first = pickle.loads(pickle.dumps(params_of(model)))
    banned.add(2)
    second = pickle.loads(pickle.dumps(params_of(model)))
    assert [constraint.validates('{"n": 2}') for constraint in [on_a_worker(first), on_a_worker(second)]] == [
        True,
        False,
    ]


def test_many_requests_pickle_their_class_once():
    class Counted(set):
        picklings = 0

        def __reduce__(self):
            Counted.picklings += 1
            return set, (list(self),)

    model = refusing(Counted({1}))
    submission, _, failures = pack([(row, Request(TextPrompt(""), params_of(model))) for row in range(20)], 0)
    assert (Counted.picklings, len(submission.constraints), failures) == (1, 1, [])


def test_a_class_from_the_users_own_files_needs_no_files_on_the_worker(tmp_path, monkeypatch):
    (tmp_path / "my_rules.py").write_text("def even(n):\n    assert n % 2 == 0, 'odd'\n    return n\n")
    (tmp_path / "my_models.py").write_text(
        "import pydantic, typing, my_rules\n"
        "class Inner(pydantic.BaseModel):\n"
        "    n: typing.Annotated[int, pydantic.AfterValidator(lambda n: my_rules.even(n))]\n"
        "class Outer(pydantic.BaseModel):\n"
        "    inner: Inner\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    program = (
        "import sys; from rayform.params.wire import decode_constraint\n"
        "model = decode_constraint(sys.stdin.buffer.read()).json.load_class()\n"
        "model(inner={'n': 2}); print('even'); model(inner={'n': 1})"
    )
    _, data = wire.pack_params(params_of(importlib.import_module("my_models").Outer))
    done = subprocess.run([sys.executable, "-c", program], input=data, capture_output=True)
    assert done.stdout == b"even\n" and b"Assertion failed, odd" in done.stderr


def test_a_class_that_cannot_travel_is_refused_in_one_line():
    with pytest.raises(ValueError, match=r"^the class Count cannot be sent .*lock.* pass Count.model_json_schema\(\)$"):
        task_of({"prompt": "", "sampling_params": params_of(refusing([threading.Lock()]))})
    for pickled, message in [
        (b"2.7\n", "comes from Python 2.7"),
        ("{}.{}\n".format(*sys.version_info).encode() + b"cnot_installed\nModel\n.", "cannot be loaded.*not_installed"),
    ]:
        with pytest.raises(ConstraintError, match=message):
            on_a_worker(params_of(ClassSchema({}, pickled)))
