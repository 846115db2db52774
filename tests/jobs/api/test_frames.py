"""`map_table`, on an engine that echoes its prompts."""

import datetime
import decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from rayform.cluster.deployment import Deployment
from rayform.params.config import EngineConfig
from tests.jobs.steps.support import answer_table
from tests.jobs.support import MODEL
from tests.support.stub import Stub

KINDS = [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
COUNT = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


@pytest.fixture(scope="module")
def answered(private_ray):
    with Deployment(EngineConfig(model=MODEL, cpus_per_replica=1), Stub()) as deployment:
        yield lambda table, **task: answer_table(
            deployment.client, table, deployment.config, **{"prompt": "{text}"} | task
        )


def listed(table, name):
    return [None if value is pd.NA or value != value else value for value in pa.array(table[name]).to_pylist()]


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_kind_comes_back_in_order_and_a_bad_row_fails_alone(answered, kind, caplog):
    texts = [f"row {number}" for number in range(600)]
    table = kind({"id": range(602), "text": [None, "!fail", *texts]})
    result = answered(table)
    assert type(result) is type(table)
    assert table.shape == (602, 2)
    assert listed(result, "id") == listed(result, "row_index") == list(range(602))
    assert listed(result, "generated_text") == [None, None, *texts]
    assert listed(result, "error")[:3] == ["column 'text' is null", "the prompt asked to fail", None]
    assert "602 rows: 600 valid, 2 failed" in caplog.text


@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_is_a_row_and_no_rows_still_get_the_columns(answered, kind):
    table = kind({"text": ["a", "b"]})
    result = answered(table, sampling_params={"n": 2}, output_prefix="x_")
    assert listed(result, "text") == listed(result, "x_generated_text") == ["a", "a", "b", "b"]
    assert listed(result, "x_sample_index") == [0, 1, 0, 1]
    assert answered(table[:0]).shape == (0, result.shape[1])


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(700, 703),
        pd.Index(["b", "a", "b"], name="key"),
        pd.MultiIndex.from_tuples([(2, "x"), (1, "y"), (2, "x")], names=["text", None]),
        pd.date_range("2031-01-02", periods=3, tz="Europe/Oslo"),
    ],
)
def test_pandas_keeps_its_index_and_its_own_columns(answered, index):
    own = {"mixed": [1, "a", None], "objects": [object()] * 3, 7: pd.Categorical(["u", "v", "u"])}
    frame = pd.DataFrame({"text": ["p", "q", "r"], **own, "count": pd.array([1, None, 3], "Int8")}, index)
    result = answered(frame)
    pd.testing.assert_frame_equal(result.iloc[:, :5], frame, check_column_type=False)
    assert result["generated_text"].tolist() == ["p", "q", "r"]
    assert answered(frame, sampling_params={"n": 2}).index.equals(index.repeat(2))


def test_a_template_reads_what_pandas_holds(answered):
    frame = pd.DataFrame(
        {
            "mixed": [1, "a"],
            "customer": [{"name": "Ann"}, {"name": "Bo"}],
            "tags": [np.array([1, 2]), np.array([3])],
            "price": [decimal.Decimal("1.50"), decimal.Decimal("2.25")],
            "day": [datetime.date(2031, 1, 2)] * 2,
        },
        pd.Index(["k", "l"], name="key"),
    )
    assert answered(frame, prompt="{key} {mixed} {customer.name} {tags} {price} {day}")["generated_text"].tolist() == [
        "k 1 Ann [1, 2] 1.50 2031-01-02",
        "l a Bo [3] 2.25 2031-01-02",
    ]


def test_a_template_reads_what_polars_holds(answered):
    frame = pl.DataFrame({"customer": [{"name": "Ann"}], "tags": [["x"]]}).with_columns(
        kind=pl.Series(["u"], dtype=pl.Categorical), size=pl.Series(["s"], dtype=pl.Enum(["s"]))
    )
    result = answered(frame, prompt="{customer.name} {tags} {kind} {size}")
    assert result["generated_text"].to_list() == ['Ann ["x"] u s']
    assert result.select(frame.columns).equals(frame)


def test_an_arrow_stream_comes_back_as_a_table(answered):
    for stream in (duckdb.sql("SELECT unnest(['a', 'b']) AS text"), pa.table({"text": ["a", "b"]}).to_reader(1)):
        result = answered(stream)
        assert isinstance(result, pa.Table)
        assert listed(result, "generated_text") == ["a", "b"]


def test_parsed_keeps_its_integers_beside_a_row_that_failed(answered):
    texts = [f'{{"n": {2**53 + 1}}}', "!fail"]
    task = {"sampling_params": {"structured_outputs": {"json": COUNT}}}
    assert answered(pd.DataFrame({"text": texts}), **task)["parsed"].tolist() == [{"n": 2**53 + 1}, None]
    assert answered(pl.DataFrame({"text": texts}), **task)["parsed"].struct.field("n").to_list() == [2**53 + 1, None]


@pytest.mark.parametrize("kind", KINDS[:3])
def test_conversations_and_params_come_from_columns(answered, kind):
    chats = [[{"role": "user", "content": text}] for text in "ab"]
    table = kind({"chat": chats, "params": [{"n": 2}, {"n": None}]})
    result = answered(table, prompt=None, messages_column="chat", params_column="params")
    assert listed(result, "generated_text") == ["a", "a", "b"]


@pytest.mark.parametrize(
    ("table", "task", "cause"),
    [
        (pl.LazyFrame({"text": ["a"]}), {}, r"got a LazyFrame; call its collect\(\)"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), {}, "2 columns named 'text'"),
        (pd.DataFrame({"Text": ["a"]}), {}, "did you mean 'Text'"),
        (pd.DataFrame({"text": ["a"], "valid": [True]}), {}, "set output_prefix"),
        (pa.table({"text": ["a"]}), {"promt": "x"}, "did you mean 'prompt'"),
    ],
)
def test_refusals(answered, table, task, cause):
    with pytest.raises(ValueError, match=cause):
        answered(table, **task)
