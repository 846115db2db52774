import pytest

from rayform.jobs.sources.source import Source
from tests.jobs.sources.test_source import read, write

LOGS = [
    ("Delta", "_delta_log/00000000000000000000.json"),
    ("Hudi", ".hoodie/hoodie.properties"),
    ("Iceberg", "metadata/v2.metadata.json"),
    ("Iceberg", "metadata/00001-8c3f0d52-71aa-4b1e-9d20-5e6f7a8b9c0d.gz.metadata.json"),
]


def table_with(tmp_path, log):
    write(tmp_path / "lake/table/data/day=1/a.parquet", id=[0])
    (tmp_path / "lake/table" / log).parent.mkdir()
    (tmp_path / "lake/table" / log).write_text("{}")
    (tmp_path / "link").symlink_to("lake/table/data")


@pytest.mark.parametrize(("kind", "log"), LOGS)
def test_a_table_is_refused_from_above_and_from_inside(tmp_path, kind, log):
    table_with(tmp_path, log)
    inside = ["lake/table/data", "lake/table/data/day=1", "lake/table/data/*/*.parquet", "link"]
    for pattern in ["lake", "lake/**/*.parquet", "lake/*/data", "lake/*/data/day=1/a.parquet", *inside]:
        with pytest.raises(ValueError, match=f"lake/table is an? {kind} table"):
            Source(f"{tmp_path}/{pattern}")
    assert len(read(tmp_path / "lake/table/data/day=1/a.parquet")) == 1


def test_a_folder_named_metadata_makes_no_table(tmp_path):
    table_with(tmp_path, "metadata/train.metadata.json")
    assert len(read(tmp_path / "lake")) == len(read(tmp_path / "lake/table/data")) == 1
