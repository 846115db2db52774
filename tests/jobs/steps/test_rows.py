import datetime
import json
from decimal import Decimal

import pyarrow as pa
import pytest

from tests.jobs.steps.support import requests_of

YES_OR_NO = {"structured_outputs": {"choice": ["yes", "no"]}}


def requests(columns, **task):
    return requests_of(columns, task)


@pytest.mark.parametrize(
    ("cell", "text"),
    [
        (pa.array(["a"], pa.string_view()), "a"),
        (pa.array(["a"]).dictionary_encode(), "a"),
        (pa.array(["é".encode()]), "é"),
        (pa.array([2**53 + 1]), "9007199254740993"),
        (pa.array([0.1], pa.float32()), "0.1"),
        (pa.array([Decimal("19.90")]), "19.90"),
        (pa.array([True]), "true"),
        (pa.array([datetime.date(2031, 7, 9)]), "2031-07-09"),
        (pa.array([{"a": ["é", None]}]), '{"a": ["é", null]}'),
    ],
)
def test_a_cell_becomes_text(cell, text):
    [request] = requests({"x": cell}, prompt="<{x}>", system="{x}")
    assert request.prompt.messages == [{"role": "system", "content": "{x}"}, {"role": "user", "content": f"<{text}>"}]


@pytest.mark.parametrize("cell", [pa.nulls(1), [float("nan")], [b"\xff"], pa.array([2**62], pa.timestamp("s"))])
def test_a_cell_without_text_fails_its_row(cell):
    [row] = requests({"x": cell}, prompt="{x}")
    assert "column 'x'" in row.outputs[0].error


def test_messages_come_as_structs_or_as_json_text():
    good = [{"role": "user", "content": "hi"}]
    rows = [good, [{"role": "user", "content": "x", "name": "n"}], None, [], [{"role": "user"}], [{"content": "x"}]]
    for column in (rows, [json.dumps(row) for row in rows]):
        first, _, *bad = requests({"m": column}, messages_column="m")
        assert first.prompt.messages == good
        assert all("column 'm'" in row.outputs[0].error for row in bad)


def test_a_row_overrides_only_what_it_sets():
    rows = [{"max_tokens": 8.0}, {"structured_outputs": {"regex": "a+"}}, None, {"temperature": -1}]
    for column in (rows, [json.dumps(row) for row in rows]):
        task = {"prompt": "hi", "params_column": "p", "sampling_params": YES_OR_NO | {"top_k": 5}}
        short, regex, plain, bad = requests({"p": column}, **task)
        assert (short.params.max_tokens, short.params.top_k, short.params.structured_outputs.kind) == (8, 5, "choice")
        assert (regex.params.max_tokens, regex.params.structured_outputs.kind) == (1024, "regex")
        assert (plain.params.seed, plain.params.top_k) == (0, 5)
        assert "temperature" in bad.outputs[0].error


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "not valid JSON"), ("[1]", "expected an object"), ('{"max_token": 1}', "did you mean 'max_tokens'")],
)
def test_bad_params_fail_their_row(text, message):
    [row] = requests({"p": [text]}, prompt="hi", params_column="p")
    assert message in row.outputs[0].error


def test_show_schema_adds_each_rows_own_schema():
    schema = {"type": "string", "description": "A café"}
    params = [json.dumps({"structured_outputs": {"json": schema}}), None]
    own, shared = requests(
        {"p": params}, prompt="hi", system="Be brief.", params_column="p", show_schema=True, sampling_params=YES_OR_NO
    )
    assert own.prompt.messages[0]["content"].startswith("Be brief.\n\n")
    assert own.prompt.messages[0]["content"].endswith(json.dumps(schema, ensure_ascii=False))
    assert shared.prompt.messages[0]["content"].endswith("yes\nno")
