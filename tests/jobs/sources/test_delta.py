"""Delta tables as an input, against the library's own scan."""

import datetime as dt
import importlib.util
import json
import pickle
import random
import struct
import zlib

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from pyroaring import BitMap

from rayform.jobs.sources.options import ReadOptions
from rayform.jobs.sources.source import Source
from tests.jobs.runner.support import run_here  # noqa: F401
from tests.jobs.support import output, shard_files


def rows(location, **options):
    source = pickle.loads(pickle.dumps(Source(str(location), options=ReadOptions(**options))))
    return next(source.read([range(source.rows)])).to_pylist()


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


def commit(folder, *actions):
    version = DeltaTable(folder).version() + 1
    (folder / f"_delta_log/{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def first_action(folder, kind):
    lines = (folder / f"_delta_log/{0:020}.json").read_text().splitlines()
    return next(action[kind] for action in map(json.loads, lines) if kind in action)


@pytest.mark.parametrize("mapping", ["none", "name", "id"])
def test_every_version_has_the_rows_that_the_library_reads(tmp_path, mapping):
    def batch(start, **more):
        ids = range(start, start + 6)
        shops, days = ["a b%", "007", None] * 2, [dt.date(2031, 1, 2)] * 6
        return pa.table({"id": ids, "the shop": shops, "day": days, "items": [[{"a b": each}] for each in ids]} | more)

    generator, folder = random.Random(0), tmp_path / "my table"
    settings = {"partition_by": ["the shop", "day"]}
    write_deltalake(folder, batch(0), configuration={"delta.columnMapping.mode": mapping}, **settings)
    write_deltalake(folder, batch(6), mode="append", **settings)
    DeltaTable(folder).delete(f"id % 5 = {generator.randrange(5)}")
    DeltaTable(folder).update({"id": "id + 100"}, predicate="id < 4")
    if mapping == "none":
        write_deltalake(folder, batch(12, note=["new"] * 6), mode="append", schema_mode="merge", **settings)
        DeltaTable(folder).optimize.compact()
    for version in range(DeltaTable(folder).version() + 1):
        expected = pa.table(DeltaTable(folder, version).scan()).to_pylist()
        assert by_id(rows(folder, input_version=version)) == by_id(expected)
    source = Source(str(folder))
    assert source.table_version == version
    assert [source.path_of(file.name) for file in source.files] == sorted(DeltaTable(folder).file_uris())


def test_rows_in_a_deletion_vector_never_run(tmp_path):
    folder, deleted = tmp_path / "my table", [0, 3, 4, 700, 1500]
    table = pa.table({"id": range(2000), "shop": ["a b%"] * 2000})
    write_deltalake(folder, table, partition_by=["shop"], configuration={"delta.enableDeletionVectors": "true"})
    bitmap = struct.pack("<IQI", 1681511377, 1, 0) + BitMap(deleted).serialize()
    (vector := tmp_path / "vector.bin").write_bytes(
        b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    )
    place = {"storageType": "p", "pathOrInlineDv": vector.as_uri(), "offset": 1, "sizeInBytes": len(bitmap)}
    add = first_action(folder, "add")
    removal = {"path": add["path"], "dataChange": True}
    commit(folder, {"remove": removal}, {"add": add | {"deletionVector": place | {"cardinality": len(deleted)}}})
    assert [row["id"] for row in rows(folder)] == [each for each in range(2000) if each not in deleted]


def test_a_resume_reads_the_version_that_the_job_began_with(tmp_path, run_here, caplog):  # noqa: F811
    write_deltalake(tmp_path / "in", pa.table({"text": list("abcde")}))
    run_here()
    first = output(tmp_path)
    assert json.loads((tmp_path / "out/_manifest.json").read_text())["input_version"] == 0
    shard_files(tmp_path)[1].unlink()
    DeltaTable(tmp_path / "in").delete("text = 'd'")
    assert run_here().resumed_rows == 3
    assert output(tmp_path) == first
    assert "reading version 0 of the table" in caplog.text
    with pytest.raises(ValueError, match=r"append does not apply.*--reuse .*/out"):
        run_here(append=True)
    with pytest.raises(ValueError, match="input_version was 0 and is now 1"):
        run_here(input_version=1)
    DeltaTable(tmp_path / "in").vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(ValueError, match=r"version 0 .*vacuumed"):
        run_here()
    run_here(overwrite=True)
    assert output(tmp_path)["text"].to_pylist() == list("abce")


def test_a_version_that_was_vacuumed_says_so(tmp_path):
    for text in "ab":
        write_deltalake(tmp_path, pa.table({"text": [text]}), mode="overwrite")
    DeltaTable(tmp_path).vacuum(0, dry_run=False, enforce_retention_duration=False)
    for version in (0, 9):
        with pytest.raises(ValueError, match=rf"(?s)version {version}.*vacuumed.*--reuse"):
            rows(tmp_path, input_version=version)
    assert rows(tmp_path) == [{"text": "b"}]


@pytest.mark.parametrize("feature", ["variantType", "teleportation"])
def test_a_feature_that_cannot_be_read_is_refused_by_name(tmp_path, feature):
    write_deltalake(tmp_path, pa.table({"text": ["a"]}))
    versions = {"minReaderVersion": 3, "minWriterVersion": 7}
    commit(tmp_path, {"protocol": versions | {"readerFeatures": [feature], "writerFeatures": [feature]}})
    with pytest.raises(ValueError, match=feature):
        rows(tmp_path)


def test_without_the_library_the_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "_delta_log").mkdir()
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ValueError, match=r"pip install 'rayform\[delta\]'"):
        rows(tmp_path)
