import sys

import pytest

from rayform.actors.grammar.answers import JsonChecker
from rayform.jobs.cli.flags import job_arguments, job_flags
from rayform.jobs.cli.job_file import read_schema
from rayform.jobs.runner.settings import Settings
from rayform.params.class_schema import ClassSchema
from rayform.params.structured import StructuredOutputsParams

MODULE = """
from __future__ import annotations
import pydantic
from invoice_rules import LIMIT

class Invoice(pydantic.BaseModel):
    total: int

    @pydantic.field_validator("total")
    @classmethod
    def small(cls, total):
        assert total < LIMIT, "over the limit"
        return total
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "invoices.py").write_text(MODULE)
    (tmp_path / "invoice_rules.py").write_text("LIMIT = 10")
    (tmp_path / "unfinished.py").write_text("import json\nimport no_such_library")
    (tmp_path / "types.py").write_text("")
    path = list(sys.path)
    yield tmp_path
    assert sys.path == path
    for name in ("invoices", "invoice_rules"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("name", ["invoices:Invoice", "./invoices.py:Invoice"])
@pytest.mark.parametrize("is_flag", [False, True])
def test_a_named_class_takes_its_validators_to_the_workers(folder, monkeypatch, name, is_flag):
    constraint = "" if is_flag else f"sampling_params:\n  structured_outputs:\n    json: {name}"
    (folder / "job.yaml").write_text(f"model: m\ninput: i\noutput: o\nprompt: p\n{constraint}")
    if is_flag:
        monkeypatch.chdir(folder)
    flags = job_flags()
    values = {flag.field: None for flag in flags} | {"json": name if is_flag else None}
    task = Settings.from_arguments(job_arguments(folder / "job.yaml", flags, values)).steps.first
    sent = ClassSchema(task.sampling_params.structured_outputs.schema(), task.pickled_class())
    del sys.modules["invoices"], sys.modules["invoice_rules"]  # A worker has neither.
    checker = JsonChecker(StructuredOutputsParams(json=sent))
    assert checker.error('{"total": 9}') is None
    assert "over the limit" in checker.error('{"total": 10}')


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("invoices:invoice", "has no class 'invoice'; did you mean 'Invoice'"),
        ("invoices:LIMIT", "must be a Pydantic class"),
        ("invoices.py", "as in invoices.py:Invoice"),
        ("invoice:Invoice", "found no module 'invoice' in"),
        ("other/invoices.py:Invoice", "there is no file"),
        ("unfinished:A", r"No module named 'no_such_library' \(unfinished.py, line 2\)"),
        ("types:A", "Python has another module named 'types'"),
    ],
)
def test_a_mistake_is_explained(folder, name, message):
    with pytest.raises(ValueError, match=message):
        read_schema(name, folder)


def test_a_file_whose_name_has_a_colon_is_still_a_file(tmp_path):
    (tmp_path / "v1:Invoice").write_text('{"type": "integer"}')
    assert read_schema("v1:Invoice", tmp_path) == {"type": "integer"}
