"""The text of a cell, for every type of Arrow, pandas and Polars."""

import datetime as dt
import json
import subprocess
import sys
import uuid
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePosixPath

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from PIL import Image

from rayform.jobs.api.frames import frame_of
from rayform.jobs.media.reader import MediaReader
from rayform.jobs.sources.cells import MAX_CELL_BYTES, NullCell, cell_text, require_small
from rayform.jobs.steps.row_images import read_cell
from rayform.params.config import EngineConfig
from tests.jobs.sources.test_source import read
from tests.jobs.support import MODEL, data_url, png

CATEGORY = pa.dictionary(pa.int32(), pa.string())


@pytest.mark.parametrize(
    ("kind", "wrap"),
    [
        *(
            (kind, str)
            for kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), CATEGORY, pa.json_())
        ),
        *((pa.list_(kind), lambda text: ["", text]) for kind in (pa.string(), pa.string_view(), CATEGORY)),
        (pa.large_list(pa.struct({"content": pa.string()})), lambda text: [{"content": text}]),
        (pa.struct({"a": pa.int8(), "b": pa.string()}), lambda text: {"a": 1, "b": text}),
        (pa.map_(pa.string(), pa.string()), lambda text: {"a": text}),
    ],
    ids=lambda value: str(value) if isinstance(value, pa.DataType) else "",
)
def test_only_the_large_cell_of_a_column_is_refused(kind, wrap):
    small, large, null = pa.array([wrap("a"), wrap("a" * (MAX_CELL_BYTES + 1)), None], kind)
    require_small("text", small)
    require_small("text", null)
    with pytest.raises(
        ValueError, match=r"column 'text' has a cell of 16,777,2\d\d bytes, and the limit is 16,777,216"
    ):
        require_small("text", large)


DAY, MOMENT, ID = dt.date(2031, 1, 2), dt.datetime(2031, 1, 2, 3, 4, 5), uuid.UUID(int=7)
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DECIMALS = (pa.decimal32, pa.decimal64, pa.decimal128, pa.decimal256)
LISTS = (pa.list_, pa.large_list, pa.list_view, pa.large_list_view, lambda kind: pa.list_(kind, 2))
ARROW = [
    *((pa.array([value, None], kind), text) for kind, value, text in [
        (pa.bool_(), True, "true"),
        *((name, 7, "7") for name in INTEGERS),
        *((name, 0.1, "0.1") for name in ("float16", "float32", "float64")),
        *((kind(9, 8), Decimal(0), "0.00000000") for kind in DECIMALS),
        (pa.decimal128(5, -2), Decimal(1200), "1200"),
        *((kind, "NA é", "NA é") for kind in (pa.string(), pa.large_string(), pa.string_view(), CATEGORY)),
        *((kind, b"abc", "abc") for kind in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(3))),
        *((kind, DAY, "2031-01-02") for kind in (pa.date32(), pa.date64())),
        *((kind, MOMENT.time(), "03:04:05") for kind in (pa.time32("s"), pa.time64("us"), pa.time64("ns"))),
        (pa.time64("ns"), 1, "00:00:00.000000001"),
        *((pa.timestamp(unit), MOMENT, "2031-01-02 03:04:05") for unit in ("s", "ms", "us", "ns")),
        (pa.timestamp("us", "Europe/Oslo"), MOMENT, "2031-01-02 04:04:05+01:00"),
        (pa.duration("s"), 90, "0:01:30"),
        (pa.month_day_nano_interval(), (1, 2, 3), "MonthDayNano(months=1, days=2, nanoseconds=3)"),
        *((kind(pa.float32()), [0.1, float("nan")], "[0.1, null]") for kind in LISTS),
        (pa.list_(pa.binary()), [b"a"], '["a"]'),
        (pa.struct({"a": pa.decimal128(9, 8), "b": pa.string()}), {"a": Decimal(0)}, '{"a": "0.00000000", "b": null}'),
        (pa.map_(pa.date32(), pa.float32()), [(DAY, 0.1)], '{"2031-01-02": 0.1}'),
        (pa.json_(), '{"a": 1}', '{"a": 1}'),
        (pa.uuid(), ID.bytes, str(ID)),
        (pa.bool8(), 1, "true"),
        (pa.fixed_shape_tensor(pa.int8(), [2, 2]), [1, 2, 3, 4], "[[1, 2], [3, 4]]"),
    ]),
    (pa.array([0.1, None], "float32").dictionary_encode(), "0.1"),
    (pc.run_end_encode(pa.array([0.1, None], "float32")), "0.1"),
    (pa.UnionArray.from_sparse(pa.array([0, 1], "int8"), [pa.array([7, 7]), pa.array(["a", None])]), "7"),
    (pa.UnionArray.from_dense(pa.array([0, 1], "int8"), pa.array([0, 0], "int32"), [pa.array([7]), pa.nulls(1)]), "7"),
]  # fmt: skip
PANDAS = [
    *((pd.Series([7, None], dtype=name.title().replace("Uint", "UInt")), "7") for name in INTEGERS),
    *((pd.Series([0.1, None], dtype=name), "0.1") for name in ("float16", "float32", "Float32", "Sparse[float]")),
    *((pd.Series(["NA", None], dtype=name), "NA") for name in (str, "string", "string[pyarrow]", "category", object)),
    (pd.Series([True, None], dtype="boolean"), "true"),
    (pd.Series([1 + 2j, None], dtype=complex), "(1+2j)"),
    (pd.Series([MOMENT, None]), "2031-01-02 03:04:05"),
    (pd.Series([MOMENT, None]).dt.tz_localize("Europe/Oslo"), "2031-01-02 03:04:05+01:00"),
    (pd.Series([dt.timedelta(1, 90), None]), "1 days 00:01:30"),
    (pd.Series(["2031-01", None], dtype="period[M]"), "2031-01"),
    (pd.Series(["2031Q2", None], dtype="period[Q]").astype("category"), "2031Q2"),
    (pd.Series([pd.Interval(0.0, 1.5), None], dtype="interval"), "(0.0, 1.5]"),
    (pd.cut(pd.Series([3, None]), [0, 5, 10]), "(0, 5]"),
    (pd.Series([Decimal(0), None], dtype=pd.ArrowDtype(pa.decimal128(9, 8))), "0.00000000"),
]
POLARS = [
    (pl.Series([value, None], dtype=kind), text)
    for kind, value, text in [
        *((getattr(pl, f"{sign}Int{bits}"), 7, "7") for sign in ("", "U") for bits in (8, 16, 32, 64, 128)),
        *((kind, 0.1, "0.1") for kind in (pl.Float16, pl.Float32, pl.Float64)),
        *((kind, "NA", "NA") for kind in (pl.String, pl.Categorical, pl.Enum(["NA"]))),
        (pl.Boolean, False, "false"),
        (pl.Binary, b"abc", "abc"),
        (pl.Decimal(9, 8), Decimal(0), "0.00000000"),
        (pl.Date, DAY, "2031-01-02"),
        (pl.Time, MOMENT.time(), "03:04:05"),
        (pl.Datetime("ms", "UTC"), MOMENT, "2031-01-02 03:04:05+00:00"),
        (pl.Duration("us"), dt.timedelta(seconds=90), "0:01:30"),
        *((kind, [0.1], "[0.1]") for kind in (pl.List(pl.Float32), pl.Array(pl.Float32, 1))),
        (pl.Struct({"a": pl.Int8}), {"a": 1}, '{"a": 1}'),
        (pl.Object, Fraction(1, 3), "1/3"),
    ]
]


def texts(cells):
    def text(cell):
        try:
            return cell_text("x", cell)
        except NullCell:
            return None

    return list(map(text, cells))


@pytest.mark.parametrize(
    ("kind", "cases"), [(pa.table, ARROW), (pd.DataFrame, PANDAS), (pl.DataFrame, POLARS)], ids=["arrow", "pd", "pl"]
)
def test_every_type_reads_as_it_prints_and_its_missing_value_is_null(kind, cases):
    assert [texts(frame_of(kind({"x": column}), ["x"]).rows["x"]) for column, _ in cases] == [
        [text, None] for _, text in cases
    ]


@pytest.mark.parametrize(
    "printed",
    [
        [(1, "1"), (2.5, "2.5")],
        [(True, "true"), (1, "1"), ("a", "a"), (b"b", "b")],
        [(2**70, str(2**70)), (np.float32(0.1), "0.1"), (np.bool_(True), "true")],
        [(Decimal("1.5"), "1.5"), (Decimal("2.25"), "2.25")],
        [(DAY, "2031-01-02"), (MOMENT, "2031-01-02 03:04:05")],
        [(MOMENT.replace(tzinfo=dt.UTC), "2031-01-02 03:04:05+00:00"), (MOMENT, "2031-01-02 03:04:05")],
        [({"a": 1}, '{"a": 1}'), ({"c": None, "b": 2}, '{"c": null, "b": 2}')],
        [([1], "[1]"), ((0.5, pd.NA), "[0.5, null]"), ({"b", "a"}, '["a", "b"]'), (np.eye(1), "[[1.0]]")],
        [(pd.Period("2031-01"), "2031-01"), (ID, str(ID)), (PurePosixPath("a/b"), "a/b")],
        [(object(), None), ("\ud800", None), (b"\xff", None), ("a", "a")],
        [("NA", "NA"), *((gap, None) for gap in (None, np.nan, pd.NA, pd.NaT, np.datetime64("NaT"), Decimal("NaN")))],
    ],
)
def test_an_object_reads_the_same_whatever_the_other_rows_hold(printed):
    values, expected = map(list, zip(*printed, strict=True))
    for frame in (pd.DataFrame({"x": pd.Series(values, dtype=object)}), pl.Series("x", values, pl.Object).to_frame()):
        assert texts(frame_of(frame, ["x"]).rows["x"]) == expected


def test_a_field_of_objects_with_no_common_type():
    frame = pd.DataFrame({"x": [{"a": {"b": 1}, "c": 1}, {"a": {"b": 2.5}, "c": "one"}, None]})
    assert texts(frame_of(frame, ["x.a.b"]).rows["x.a.b"]) == ["1", "2.5", None]


def test_objects_with_optional_keys_stay_a_struct_that_where_can_name_in_any_case():
    column = frame_of(pd.DataFrame({"x": [{"a": 1}, {"a": 2, "b": [{"c": 3}]}]}), ["X"]).rows["x"]
    assert pa.types.is_struct(column.type)
    assert texts(column) == ['{"a": 1}', '{"a": 2, "b": [{"c": 3}]}']


def test_a_column_that_the_task_does_not_use_is_never_converted():
    class Untouchable:
        def __str__(self):
            pytest.fail("it was converted")

    frame = pd.DataFrame([["a", Untouchable(), 1, 2]], columns=["text", "other", "twice", "twice"])
    wrapped = frame_of(frame, ["text"])
    assert wrapped.rows.to_pylist() == [{"text": "a", "other": None, "twice": None}]
    assert list(wrapped.beside([0], pa.table({"answer": [1]}))) == [*frame, "answer"]


def test_images_in_memory_are_read_as_their_files_are(tmp_path):
    (tmp_path / "a.png").write_bytes(red := png("red"))
    media = MediaReader(EngineConfig(model=MODEL))
    with Image.open(tmp_path / "a.png") as image:
        for cells in ([image, image], [image, data_url(red), red], [[image], {"bytes": red}]):
            column = frame_of(pd.DataFrame({"x": cells}), ["x"]).rows["x"]
            assert [read_cell("x", cell, media) for cell in column] == [[red]] * len(cells)


def test_a_period_in_parquet_is_a_period_in_a_fresh_process(tmp_path):
    pd.DataFrame({"x": pd.period_range("2031-01", periods=2, freq="M")}).to_parquet(tmp_path / "in.parquet")
    program = """import sys
from rayform.jobs.sources import cells, source
print(*(cells.cell_text("x", cell) for cell in next(source.Source(sys.argv[1]).read([range(2)]))["x"]))"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True) == "2031-01 2031-02\n"


def test_an_object_of_json_lines_has_only_its_own_keys(tmp_path):
    objects = [{"note": None, f"key {row}": [{f"inner {row}": row}]} for row in range(5)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps({"x": each}) + "\n" for each in objects))
    table = read(tmp_path / "in.jsonl")
    pq.write_table(table, tmp_path / "next.parquet")
    assert texts(table["x"]) == texts(read(tmp_path / "next.parquet")["x"]) == list(map(json.dumps, objects))


def test_schema_metadata_is_kept_unless_files_disagree_or_it_lists_all_columns(tmp_path):
    def save(name, labels):
        features = datasets.Features({"label": datasets.ClassLabel(names=labels)})
        table = datasets.Dataset.from_dict({"label": [0]}, features).data.table
        more = {b"units": b"kg", b"org.apache.spark.sql.parquet.row.metadata": b"{}"}
        pq.write_table(table.replace_schema_metadata(table.schema.metadata | more), tmp_path / name)

    save("a.parquet", ["bad", "good"])
    save("b.parquet", ["bad", "good"])
    table = read(tmp_path).append_column("answer", [["x", "y"]])
    assert table.schema.metadata.keys() == {b"huggingface", b"units"}
    assert datasets.Dataset(table).features["label"].names == ["bad", "good"]
    save("c.parquet", ["good", "bad"])
    assert read(tmp_path).schema.metadata == {b"units": b"kg"}
