"""Digests and sizes of cells, and shards too large for Arrow's 32-bit offsets."""

import hashlib
import struct

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from rayform.jobs.cli.preview import first_rows
from rayform.jobs.sources.tables import Digest, row_bytes, take
from rayform.jobs.steps import pipeline
from tests.jobs.store.test_folder import views, write_all
from tests.jobs.support import output, plan, shard_files, write_input


def digest(*tables):
    total = Digest()
    for table in tables:
        total.add(table)
    return str(total)


def test_a_digest_is_what_earlier_versions_stored():
    streams = [struct.pack("<2q", 2, 1), b"\1\0\1", b"abc"]  # Lengths, validity and values.
    expected = hashlib.sha256(b"".join(hashlib.sha256(stream).digest() for stream in streams)).hexdigest()[:32]
    assert digest(pa.table({"text": ["ab", None, "c"]})) == expected


@pytest.mark.parametrize("name", views().column_names)
def test_a_digest_follows_the_values_and_not_their_chunks(name):
    table = views().select([name])
    assert digest(pa.concat_tables([table.slice(0, 1), table.slice(1, 0), table.slice(1)])) == digest(table)
    assert digest(table.slice(0, 2), table.slice(2)) == digest(table)
    assert digest(take(table, [1, 2])) == digest(table.slice(1))
    assert row_bytes(table.slice(1)).tolist() == row_bytes(table).tolist()[1:]
    if name != "nothing":
        assert digest(pa.concat_tables([table.slice(1), table.slice(0, 1)])) != digest(table)


def test_a_digest_does_not_follow_the_layout():
    text = pa.array(["a", None, "", "a"] * 100)
    layouts = [text, text.cast(pa.large_string()), text.cast(pa.string_view()), text.dictionary_encode()]
    assert len({digest(pa.table({"x": layout})) for layout in layouts}) == 1
    hidden = [pa.StructArray.from_arrays([[1, under]], ["n"], mask=pa.array([False, True])) for under in (2, 3)]
    assert len({digest(pa.table({"x": column})) for column in hidden}) == 1


@pytest.mark.parametrize(
    ("one", "other"),
    [(["ab", "c"], ["a", "bc"]), (["", None], [None, ""]), ([[1], [2]], [[1, 2], []]), ([[], None], [None, []])],
)
def test_a_digest_tells_where_cells_end(one, other):
    assert digest(pa.table({"x": one})) != digest(pa.table({"x": other}))


CELL = "x" * 5000
LARGE = {
    "text": pa.array([CELL] * 12),
    "list": pa.array([["", CELL]] * 12),
    "struct": pa.array([{"a": [{"b": CELL}]}] * 12),
    "map": pa.array([[("k", CELL)]] * 12, pa.map_(pa.string(), pa.string())),
    "view": pa.array([{"v": CELL}] * 12, pa.struct({"v": pa.string_view()})),
    "dictionary": pa.array([CELL] * 12).dictionary_encode(),
    "vector": pa.array([[0.5] * 625] * 12),
    "answer": pa.array(range(12)),
}


@pytest.mark.parametrize("kind", LARGE)
def test_no_row_group_outgrows_its_limit_wherever_the_bytes_are(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(pipeline, "PIECE_BYTES", 16_000)
    write_input(tmp_path, {"id": range(12), "cell": LARGE[kind]}, row_group_size=12 if kind == "view" else 5)
    job = plan(tmp_path, prompt="{id}", shard_rows=7, sampling_params={"n": 4})
    write_all(job, CELL if kind == "answer" else "yes", finish=True)
    footers = map(pq.read_metadata, shard_files(tmp_path))
    assert max(footer.row_group(group).num_rows for footer in footers for group in range(footer.num_row_groups)) <= 3
    table = output(tmp_path)
    assert table["cell"].to_pylist() == [cell for cell in LARGE[kind].to_pylist() for _ in range(4)]
    assert table["id"].to_pylist() == table["row_index"].to_pylist() == [row for row in range(12) for _ in range(4)]
    assert table["sample_index"].to_pylist() == list(range(4)) * 12


def test_eight_samples_of_large_cells_pass_two_gibibytes(tmp_path):
    rows, cell = 1400, "x" * 200_000
    write_input(tmp_path, {"id": range(rows), "text": pa.chunked_array([pa.array([cell] * 100)] * 14)})
    job = plan(tmp_path, prompt="{id}", sampling_params={"n": 8})
    write_all(job, finish=True)
    [part] = map(pq.ParquetFile, shard_files(tmp_path))
    groups = (part.read_row_group(group)["text"] for group in range(part.num_row_groups))
    assert sum(pc.sum(pc.binary_length(group)).as_py() for group in groups) == rows * 8 * len(cell) > 2**31
    assert next(first_rows(job)) == "row 0"
