"""Which files of a folder are the input."""

import os

import pytest

from rayform.jobs.sources.options import ReadOptions
from rayform.jobs.sources.source import Source
from tests.jobs.sources.test_source import write


def names(location, **arguments):
    return list(Source(str(location), scan=False, **arguments).versions)


def fill(folder, *files):
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("x")


@pytest.mark.parametrize("rows", [["_2024/a.md", "_index.md", "b.md"], ["_DSC0001.JPG"], ["_a.csv", "b.csv"]])
def test_only_the_markers_of_known_tools_are_skipped(tmp_path, rows):
    suffix = rows[0].rpartition(".")[2]
    work = [f"{folder}/a.{suffix}" for folder in ("_temporary/0", "__MACOSX", "_spark_metadata", ".git")]
    fill(tmp_path, *rows, *work, "_SUCCESS", "_committed_12", "_metadata", "_manifest.json", f"._a.{suffix}")
    assert names(tmp_path) == rows
    assert names(tmp_path / f"{rows[0][:2]}*")[0] == rows[0]


def test_a_name_with_an_underscore_does_not_choose_the_format(tmp_path):
    fill(tmp_path, "_notes.json", "a.csv")
    assert names(tmp_path) == ["a.csv"]


def test_names_may_be_excluded(tmp_path, caplog):
    fill(tmp_path, "_old/a.md", "b.md", "c.CSV")
    assert names(tmp_path, options=ReadOptions(input_exclude=["_*", "*.csv"])) == ["b.md"]
    assert "input_exclude leaves out 2 names" in caplog.text


def test_an_unfinished_output_is_no_input(tmp_path):
    write(tmp_path / "out/part-000000.parquet", id=[0])
    write(tmp_path / "out/_saved/a.parquet", id=[1])
    write(tmp_path / "in.parquet", id=[2])
    (tmp_path / "out/_manifest.json").write_text('{"format": 2, "shard_rows": 1}')
    for location in ("out", "out/*.parquet", "."):
        with pytest.raises(ValueError, match="out is the output of an unfinished job"):
            names(tmp_path / location)
    assert names(tmp_path / "**/*.parquet", output=str(tmp_path / "out")) == ["in.parquet"]
    (tmp_path / "out/_SUCCESS").touch()
    assert names(tmp_path / "out") == ["part-000000.parquet"]


def test_a_file_whose_name_is_not_utf8_is_named(tmp_path):
    fill(tmp_path, "a.txt", os.fsdecode(b"caf\xe9.bak"))
    assert names(tmp_path) == ["a.txt"]
    fill(tmp_path, os.fsdecode(b"caf\xe9.txt"))
    with pytest.raises(ValueError, match=r"caf\\xe9\.txt is not UTF-8; rename it"):
        names(tmp_path)
