import datetime
import gzip
import os
import random
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayform.jobs.sources.source import Source


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


def read(location, **options):
    source = Source(str(location), **options)
    return next(source.read([range(source.rows)]))


def test_any_spans_of_any_layout_are_the_right_rows(tmp_path):
    generator, start = random.Random(0), 0
    for number, rows in enumerate([0, 1, 1500, 0, 512, 700]):
        table = pa.table({"id": pa.array(range(start, start + rows), pa.int64())})
        pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=generator.choice([100, 512, 10_000]))
        start += rows
    source = Source(str(tmp_path))
    for _ in range(30):
        size = generator.choice([1, 7, 512, 1000, 5000])
        spans = [range(at, min(at + size, start)) for at in range(0, start, size) if generator.random() < 0.6]
        assert [table["id"].to_pylist() for table in source.read(spans)] == [list(span) for span in spans]


def test_one_huge_row_group_is_read_in_little_memory(tmp_path):
    generator = random.Random(0)
    write(tmp_path / "huge.parquet", text=[generator.randbytes(500).hex() for _ in range(60_000)])
    before = pa.total_allocated_bytes()
    shards = Source(str(tmp_path)).read(range(at, at + 1000) for at in range(0, 60_000, 1000))
    assert max(pa.total_allocated_bytes() for _ in shards) - before < 15e6


def test_markers_and_other_files_beside_the_data_are_skipped(tmp_path):
    write(tmp_path / "part-0.snappy.parquet", id=[0])
    write(tmp_path / "sub" / "000001_0", id=[1])
    write(tmp_path / "_temporary" / "part-9.parquet", id=[9])
    write(tmp_path / "out" / "part-000000.parquet", id=[9])
    for name in ("_SUCCESS", ".part-0.snappy.parquet.crc", "sub_$folder$", "README.md", "schema.json"):
        (tmp_path / name).write_text("x")
    (tmp_path / "empty.parquet").touch()
    assert read(tmp_path, output=str(tmp_path / "out"))["id"].to_pylist() == [0, 1]


@pytest.mark.parametrize(
    ("pattern", "ids"),
    [
        ("a[1].parquet", [0]),
        ("a[12].parquet", [1]),
        ("*.parquet", [1, 0]),
        ("d[x]/*.parquet", [2]),
        ("*/b.parquet", [2]),
        ("**/*.parquet", [1, 0, 2, 3]),
        ("d*", [2, 3]),
        ("d[x]/", [2, 3]),
    ],
)
def test_a_name_that_exists_is_no_glob(tmp_path, pattern, ids):
    for number, name in enumerate(["a[1].parquet", "a1.parquet", "d[x]/b.parquet", "d[x]/e/c.parquet"]):
        write(tmp_path / name, id=[number])
    assert read(f"{tmp_path}/{pattern}")["id"].to_pylist() == ids


@pytest.mark.parametrize("writer", ["pandas", "polars", "duckdb"])
def test_hive_partitions_become_columns(tmp_path, writer):
    table = pa.table({"id": [0, 1], "year": [2030, 2031], "zip": ["02134", "a/b c"]})
    folder, keys = tmp_path / "data", ["year", "zip"]
    if writer == "pandas":
        table.to_pandas().to_parquet(folder, partition_cols=keys)
    elif writer == "polars":
        pl.from_arrow(table).write_parquet(folder, partition_by=keys)
    else:
        duckdb.from_arrow(table).write_parquet(str(folder), partition_by=keys)
    assert read(folder).to_pylist() == table.to_pylist()


def test_files_that_differ_in_layout_merge(tmp_path):
    write(tmp_path / "0.parquet", text=pa.nulls(1), tags=[[]], extra=[1])
    write(tmp_path / "1.parquet", text=pa.array(["a"]).dictionary_encode(), tags=[["x"]])
    pl.DataFrame({"tags": [["y"]], "text": ["b"]}).write_parquet(tmp_path / "2.parquet")
    pd.DataFrame({"text": []}).to_parquet(tmp_path / "3.parquet")
    assert read(tmp_path).to_pydict() == {
        "text": [None, "a", "b"],
        "tags": [[], ["x"], ["y"]],
        "extra": [1, None, None],
    }


def test_files_that_disagree_on_a_type_are_named(tmp_path):
    write(tmp_path / "a.parquet", id=[2**53 + 1])
    write(tmp_path / "b.parquet", id=[0.5])
    with pytest.raises(ValueError, match=r"'id' is int64 in a\.parquet, but double in b\.parquet"):
        Source(str(tmp_path))


def test_sparks_far_dates_survive(tmp_path):
    never = datetime.datetime(9999, 12, 31)
    table = pa.table({"until": [never]}, metadata={"org.apache.spark.sql.parquet.row.metadata": "{}"})
    pq.write_table(table, tmp_path / "a.parquet", flavor="spark", use_deprecated_int96_timestamps=True)
    rows = read(tmp_path)
    assert rows["until"].to_pylist() == [never]
    assert not rows.schema.metadata


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"PAR1 cut short", r"cannot read .*a\.parquet as Parquet"),
        ("a.dat", b"id,text\n1,a\n", r"cannot read .*a\.dat as Parquet"),
        ("a.parquet", b"", "is empty"),
        ("a.jsonl", b'{"a": 1}\n\n{"a": \n', "line 3 is not one JSON object"),
        ("a.jsonl", b'[{"a": 1}]', "one object on each line"),
        ("a.jsonl", b'{"a": 1, "a": 2}', "line 1: the key 'a' appears twice"),
        ("a.jsonl", b'{"a": "\\ud83d"}', "line 1 has half of a surrogate pair"),
        ("a.jsonl", '{"a": "é"}'.encode("cp1252"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Source(str(tmp_path / name))


def test_a_delta_table_is_refused(tmp_path):
    write(tmp_path / "a.parquet", id=[0])
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta"):
        Source(str(tmp_path))


def test_json_lines_as_people_save_them(tmp_path):
    lines = ['{"text": "café\u2028", "day": "2031-01-02"}', "", '{"day": "2031-01-03", "text": "\\ud83d\\ude42"}  ']
    content = ("\ufeff" + "\r\n".join(lines)).encode()
    (tmp_path / "a.jsonl").write_bytes(content)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(content))
    assert read(tmp_path).to_pydict() == {"text": ["café\u2028", "🙂"] * 2, "day": ["2031-01-02", "2031-01-03"] * 2}


def test_json_lines_keep_every_value(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"big": 9007199254740993, "wide": 9007199254740993, "mixed": "a", "o": {"a": [1]}, "p": {"z": 1, "a": 2}}\n'
        + '{"big": null}\n' * 600
        + '{"wide": 0.5, "mixed": 7, "o": {"a": [2.5], "b": {}}, "late": true}\n'
    )
    first, *_, last = read(tmp_path, text_columns=["p"]).to_pylist()
    assert list(first.values()) == [2**53 + 1, "9007199254740993", "a", {"a": [1], "b": None}, '{"z": 1, "a": 2}', None]
    assert list(last.values()) == [None, "0.5", "7", {"a": [2.5], "b": "{}"}, None, True]


@pytest.mark.parametrize("change", [Path.unlink, lambda path: os.utime(path, (0, 0))])
def test_a_file_that_was_touched_or_deleted_is_noticed(tmp_path, change):
    for name in "ab":
        write(tmp_path / f"{name}.parquet", id=[0])
    source = Source(str(tmp_path))
    assert not source.has_changed()
    change(tmp_path / "b.parquet")
    assert source.has_changed()
