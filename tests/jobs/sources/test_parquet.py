import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rayform.jobs.sources.source import Source
from tests.jobs.sources.test_source import read, write


def copied(folder, shard_rows):
    """The input's rows in shards, as a job would write them."""
    source, output = Source(str(folder)), folder / "_output"
    output.mkdir()
    spans = [range(at, min(at + shard_rows, source.rows)) for at in range(0, source.rows, shard_rows)]
    for number, table in enumerate(source.read(spans)):
        pq.write_table(table, output / f"{number}.parquet")
    return output


def categories(prefix, count):
    return pd.Categorical([f"{prefix}{number % count}" for number in range(200)])


def test_categories_may_differ_between_files(tmp_path):
    frames = [
        pd.DataFrame({"shop": categories(name, 100), "item": categories(name, items)})
        for name, items in (("a", 100), ("b", 200))
    ]
    for number, frame in enumerate(frames):
        frame.to_parquet(tmp_path / f"{number}.parquet")
    output, expected = copied(tmp_path, 300), pd.concat(frames).to_dict("list")
    assert pq.read_table(output).to_pydict() == pd.read_parquet(output).to_dict("list") == expected
    assert list(pd.read_parquet(output).dtypes) == ["category", "category"]


def test_nested_categories_may_differ_between_row_groups(tmp_path):
    def group(prefix):
        values = pa.array(categories(prefix, 100))
        offsets = range(len(values) + 1)
        return pa.table(
            {
                "list": pa.ListArray.from_arrays(offsets, values),
                "large": pa.LargeListArray.from_arrays(offsets, values),
                "fixed": pa.FixedSizeListArray.from_arrays(values, 1),
                "struct": pa.StructArray.from_arrays([values], ["a"]),
                "map": pa.MapArray.from_arrays(offsets, range(len(values)), values),
            }
        )

    groups = [group("a"), group("b")]
    with pq.ParquetWriter(tmp_path / "a.parquet", groups[0].schema) as writer:
        for table in groups:
            writer.write_table(table)
    assert pq.read_table(copied(tmp_path, 400)).to_pylist() == pa.concat_tables(groups).to_pylist()


def test_an_enum_of_polars_stays_one(tmp_path):
    frame = pl.DataFrame({"size": ["s", "l"]}, {"size": pl.Enum(["s", "m", "l"])})
    frame.write_parquet(tmp_path / "a.parquet", row_group_size=1)
    assert pl.read_parquet(copied(tmp_path, 2) / "0.parquet").schema == frame.schema


@pytest.mark.parametrize("name", ["ticket", None, "text", 7])
@pytest.mark.parametrize(
    "ids", [[range(700, 703), range(703, 706)], [range(9, 0, -3), [5, 1, 8]], [range(3), [7, 3, 4]]]
)
@pytest.mark.filterwarnings("ignore:The DataFrame has non-str index name")
def test_the_index_of_pandas_survives(tmp_path, ids, name):
    frames = [pd.DataFrame({"text": [f"row {n}" for n in part]}, pd.Index(part, name=name)) for part in ids]
    for number, frame in enumerate(frames):
        frame.to_parquet(tmp_path / f"{number}.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(copied(tmp_path, 4)), pd.concat(frames), check_index_type=False)


@pytest.mark.parametrize("second", [range(3), range(3, 6)])
def test_an_index_that_only_counts_rows_adds_no_column(tmp_path, second):
    for number, index in enumerate([range(3), second]):
        pd.DataFrame({"text": list("abc")}, index).to_parquet(tmp_path / f"{number}.parquet")
    assert read(tmp_path).column_names == ["text"]


def test_an_index_of_other_rows_than_the_files_is_ignored(tmp_path):
    table = pa.Table.from_pandas(pd.DataFrame({"text": list("abc")}, pd.RangeIndex(700, 703, name="ticket")))
    pq.write_table(table.slice(1), tmp_path / "a.parquet")
    assert read(tmp_path).to_pydict() == {"text": ["b", "c"]}


@pytest.mark.parametrize("notes", [b"{", b"\xff", b"[1]", b'{"index_columns": 1}'])
def test_damaged_notes_of_pandas_are_ignored(tmp_path, notes):
    pq.write_table(pa.table({"id": [1]}, metadata={"pandas": notes}), tmp_path / "a.parquet")
    assert read(tmp_path).to_pandas().to_dict("list") == {"id": [1]}


def six_rows_that_claim(path, rows):
    write(path, id=range(6))
    # In Thrift's compact form: the file's num_rows, doubled, and then its list of one row group.
    path.write_bytes(path.read_bytes().replace(b"\x16\x0c\x19\x1c", b"\x16%c\x19\x1c" % (2 * rows), 1))
    assert pq.read_metadata(path).num_rows == rows
    return path


@pytest.mark.parametrize("rows", [0, 4])
def test_a_footer_that_understates_the_rows_loses_none(tmp_path, rows):
    source = Source(str(six_rows_that_claim(tmp_path / "a.parquet", rows)))
    assert source.rows == 6
    assert next(source.read([range(6)]))["id"].to_pylist() == list(range(6))


def test_a_footer_that_overstates_the_rows_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"a\.parquet .* its footer and its row groups disagree: 8 rows, and 6"):
        Source(str(six_rows_that_claim(tmp_path / "a.parquet", 8)))


def test_large_rows_are_read_a_few_at_a_time(tmp_path):
    table = pa.table({"text": [f"{number:>1000000}" for number in range(100)]})
    pq.write_table(table, tmp_path / "a.parquet", write_batch_size=1)
    assert next(Source(str(tmp_path)).read([range(1)])).get_total_buffer_size() < 20e6
