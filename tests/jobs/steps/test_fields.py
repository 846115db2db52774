"""Templates that reach into structs, and the column that a row's quotes come from."""

import json

import pyarrow as pa
import pytest

from tests.jobs.steps.support import answer_table, error_of
from tests.jobs.steps.test_rows import requests

QUOTE = {"type": "string", "x-quote": True}
QUOTED = {"structured_outputs": {"json": QUOTE}}
CUSTOMERS = [{"name": "Ann", "home": {"zip code": 7}}, {"name": None, "home": None}, None]


def test_a_template_reaches_into_structs():
    good, no_name, nobody = requests({"customer": CUSTOMERS}, prompt="{customer.name} {customer.home.zip code}")
    assert good.prompt.messages[0]["content"] == "Ann 7"
    assert error_of(no_name) == error_of(nobody) == "column 'customer.name' is null"


def test_a_column_with_a_dot_in_its_name_comes_first():
    [row] = requests({"a": [{"b": "field"}], "a.b": ["column"]}, prompt="{a.b} {a}")
    assert row.prompt.messages[0]["content"] == 'column {"b": "field"}'


@pytest.mark.parametrize(
    ("prompt", "message"), [("{customer.nam}", "did you mean 'customer.name'"), ("{customer.__class__}", "lacks")]
)
def test_only_fields_can_be_named(prompt, message):
    with pytest.raises(ValueError, match=message):
        requests({"customer": CUSTOMERS}, prompt=prompt)


@pytest.mark.parametrize(
    ("task", "source"),
    [
        ({"prompt": "{text} Again: {text}"}, "one"),
        ({"prompt": "{mail.body}"}, "two"),
        ({"prompt": "{text} {id}", "source_column": "mail.body"}, "two"),
        ({"prompt": "{id}"}, "3"),
        ({"messages_column": "chat", "source_column": "text"}, "one"),
    ],
)
def test_each_row_quotes_its_own_source(task, source):
    columns = {"text": ["one"], "mail": [{"body": "two"}], "id": [3], "chat": [[{"role": "user", "content": "?"}]]}
    [row] = requests(columns, sampling_params=QUOTED, **task)
    assert row.params.structured_outputs.source == source


def test_only_the_rows_whose_own_schema_has_quotes_get_a_source():
    params = [json.dumps(QUOTED), json.dumps({"structured_outputs": {"json": {"type": "string"}}})]
    quoted, plain = requests({"text": ["a", "b"], "p": params}, prompt="{text}", params_column="p")
    assert (quoted.params.structured_outputs.source, plain.params.structured_outputs.source) == ("a", None)


def test_a_null_source_fails_its_row():
    [row] = requests({"id": [1], "text": pa.nulls(1)}, prompt="{id}", source_column="text", sampling_params=QUOTED)
    assert error_of(row) == "column 'text' is null"


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"prompt": "{a} {b}"}, "needs source_column .* names 'a' and 'b'"),
        ({"prompt": "{a}", "source_column": "A"}, "did you mean 'a'"),
        ({"prompt": "{a}", "source_column": "b", "chunk_tokens": 9}, "the prompt must name it as {b}"),
        ({"prompt": "{a}", "chunk_tokens": 9, "chunk_overlap": 9}, "less than chunk_tokens"),
        ({"prompt": "{a}", "chunk_tokens": "many"}, "an integer or 'auto'"),
        ({"prompt": "{a}", "chunk_overlap": 9}, "chunk_overlap needs chunk_tokens"),
        ({"prompt": "{a}", "chunk_tokens": 9, "sampling_params": {}}, "not free text; set merge_chunks=False"),
        ({"prompt": "{a}", "calibrate": True}, "calibrate needs choice and score_choices"),
    ],
)
def test_a_mistake_is_explained(task, message):
    with pytest.raises(ValueError, match=message):
        answer_table(None, pa.table({"a": ["x"], "b": ["y"]}), **{"sampling_params": QUOTED} | task)
