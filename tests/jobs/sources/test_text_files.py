import gzip

import pytest

from rayform.jobs.sources import text_files
from rayform.jobs.sources.options import ReadOptions
from rayform.jobs.sources.source import Source
from tests.jobs.sources.test_source import read


def test_each_file_is_a_row_with_its_path_and_its_text(tmp_path):
    (tmp_path / "year=2031").mkdir()
    (tmp_path / "year=2031/c.txt.gz").write_bytes(gzip.compress(b"packed"))
    (tmp_path / "b.md").write_bytes("# Zoë\r\n\r\na,b\r\n".encode("utf-8-sig"))
    (tmp_path / "a.TXT").write_text("one")
    (tmp_path / "LICENSE").write_text("not Parquet")
    assert read(tmp_path).to_pydict() == {
        "path": ["a.TXT", "b.md", "year=2031/c.txt.gz"],
        "text": ["one", "# Zoë\r\n\r\na,b\r\n", "packed"],
        "year": [None, None, 2031],
    }
    assert read(tmp_path / "*.md")["path"].to_pylist() == ["b.md"]


def test_a_file_that_is_not_text_or_is_too_large_fails_only_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_CELL_BYTES", 2**20)
    for name, content in {"a.txt": b"fine", "b.txt": "Zoë".encode("cp1252"), "c.txt": b"x" * 2**21}.items():
        (tmp_path / name).write_bytes(content)
    faults = Source(str(tmp_path)).faults
    assert list(faults) == [1, 2]
    assert faults[1].startswith("b.txt is not UTF-8 text")
    assert faults[2] == "c.txt is larger than the limit of 1 MiB"
    assert read(tmp_path)["text"].to_pylist() == ["fine", None, None]
    assert read(tmp_path, options=ReadOptions(input_encoding="cp1252"))["text"].to_pylist() == ["fine", "Zoë", None]


def test_an_input_of_which_no_file_is_text_is_refused(tmp_path):
    (tmp_path / "a.txt").write_bytes("Zoë".encode("utf-16"))
    with pytest.raises(ValueError, match=r"a\.txt is not UTF-8 text.*--input-encoding"):
        Source(str(tmp_path))
