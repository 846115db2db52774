"""Iceberg tables as an input, against the library's own scan."""

import datetime as dt

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyiceberg import manifest
from pyiceberg.catalog.memory import InMemoryCatalog
from pyiceberg.typedef import Record

from rayform.jobs.sources.source import Source
from tests.jobs.sources.test_delta import by_id, rows

ROWS = pa.table({"id": range(6), "text": list("abcdef"), "day": [dt.date(2031, month, 2) for month in (1, 2)] * 3})


@pytest.fixture
def table(tmp_path):
    with InMemoryCatalog("tests", warehouse=tmp_path.as_uri()) as catalog:
        catalog.create_namespace("shop")
        table = catalog.create_table("shop.reviews", ROWS.schema)
        table.append(ROWS)
        yield table


def test_every_snapshot_has_the_rows_that_the_library_reads(table):
    first = table.current_snapshot().snapshot_id
    table.delete("id = 1")
    with table.update_spec() as update:
        update.add_identity("text")
    table.append(ROWS.set_column(0, "id", [range(6, 12)]))
    with table.update_schema() as update:
        update.rename_column("day", "date")
    expected = table.scan().to_arrow().to_pylist()
    assert len(expected) == 11
    assert by_id(rows(table.metadata_location)) == by_id(expected)
    assert rows(table.metadata_location, input_version=first) == ROWS.to_pylist()
    assert Source(table.metadata_location).table_version == table.current_snapshot().snapshot_id
    expired = table.maintenance.expire_snapshots().by_id(first)
    expired.commit()
    with pytest.raises(ValueError, match=rf"at version {first}.*expired.*--reuse"):
        rows(table.metadata_location, input_version=first)


def add_delete_file(table, path, content, monkeypatch):
    """pyiceberg reads delete files but writes none, so its manifest writer is told that this one holds deletes."""
    arguments = {"file_path": str(path), "file_format": manifest.FileFormat.PARQUET, "partition": Record()}
    file = manifest.DataFile.from_args(content=content, record_count=3, file_size_in_bytes=1, **arguments)
    file.spec_id = 0
    with monkeypatch.context() as patch, table.transaction() as transaction:
        patch.setattr(manifest.ManifestWriterV2, "content", lambda self: manifest.ManifestContent.DELETES)
        with transaction.update_snapshot().fast_append() as append:
            append.append_data_file(file)


def test_deleted_positions_never_run_and_equality_deletes_are_refused(table, tmp_path, monkeypatch):
    [task] = table.scan().plan_files()
    pq.write_table(pa.table({"file_path": [task.file.file_path] * 3, "pos": [0, 4, 4]}), path := tmp_path / "deletes")
    add_delete_file(table, path, manifest.DataFileContent.POSITION_DELETES, monkeypatch)
    assert [row["id"] for row in rows(table.metadata_location)] == [1, 2, 3, 5]
    add_delete_file(table, tmp_path / "more", manifest.DataFileContent.EQUALITY_DELETES, monkeypatch)
    with pytest.raises(ValueError, match="equality deletes"):
        rows(table.metadata_location)


def test_its_folder_is_refused_and_other_metadata_is_no_table(table, tmp_path):
    with pytest.raises(ValueError, match=r"is an Iceberg table.*name its current metadata/\*\.metadata\.json"):
        rows(table.location())
    (tmp_path / "train.metadata.json").write_text('{"id": 1}')
    assert rows(tmp_path / "train.metadata.json") == [{"id": 1}]
