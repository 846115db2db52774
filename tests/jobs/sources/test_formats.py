"""What a new input format needs: one module."""

import pickle

import pyarrow as pa
import pytest

from rayform.jobs.sources import image_files, listing
from rayform.jobs.sources.base import Format
from rayform.jobs.sources.source import Source


class Numbers(Format):
    name = "numbers"
    suffixes = "num"
    rank = 99

    @classmethod
    def is_opaque(cls, path):
        return True

    def scan(self, paths):
        return [1] * len(paths), pa.schema({"text": pa.string()})

    def tables(self, path):
        with self.filesystem.open_input_stream(path) as file:
            text = file.read().decode()
        if not text.isdigit():
            self.faults[path, 0] = "not a number"
        yield pa.table({"text": [text]})


@pytest.fixture
def numbers(monkeypatch):
    monkeypatch.setattr(image_files, "Numbers", Numbers, raising=False)
    for name in ("_classes", "formats"):
        monkeypatch.setattr(listing, name, getattr(listing, name).__wrapped__)


def test_a_class_in_the_package_is_found_by_its_suffix_and_may_fail_a_row_while_reading_it(numbers, tmp_path):
    for name, text in {"a.NUM": "1", "b.num": "", "c.num": "3", "README": "x"}.items():
        (tmp_path / name).write_text(text)
    source = pickle.loads(pickle.dumps(Source(str(tmp_path))))
    faults = source.faults
    assert not faults
    assert [file.tail_sha256 for file in source.files] == [""] * 3
    assert next(source.read([range(3)]))["text"].to_pylist() == ["1", "", "3"]
    assert faults == {1: "not a number"}
    assert [row for row in range(-1, 5) if row in faults] == [1]
