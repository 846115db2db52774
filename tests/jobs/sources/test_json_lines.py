import gzip
import itertools
import json
import random

import pytest

from rayform.jobs.sources import json_lines
from rayform.jobs.sources.source import Source
from tests.jobs.sources.test_source import read


def test_a_byte_that_is_not_utf8_is_found_in_its_line(tmp_path):
    (tmp_path / "a.jsonl").write_bytes('{"a": "é"}\n'.encode() * 5 + '{"a": "é"}'.encode("cp1252"))
    with pytest.raises(ValueError, match="line 6 is not UTF-8"):
        Source(str(tmp_path))


def test_files_from_windows_may_be_joined_into_one(tmp_path):
    (tmp_path / "a.jsonl").write_bytes('{"a": "Å\x85"}\r\n'.encode("utf-8-sig") * 2 + "".encode("utf-8-sig"))
    assert read(tmp_path).to_pydict() == {"a": ["Å\x85"] * 2}


def test_powershells_utf16_is_read_by_its_mark(tmp_path):
    (tmp_path / "a.jsonl").write_bytes('{"a": "é"}\r\n{"a": "b"}'.encode("utf-16"))
    assert read(tmp_path).to_pydict() == {"a": ["é", "b"]}


def test_a_line_of_millions_of_values_is_refused_before_it_is_parsed(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"a": []}\n{"a": [' + "[]," * 6_000_000 + "[]]}")
    with pytest.raises(ValueError, match="line 2 has more than the limit of 16 MiB outside its strings"):
        Source(str(tmp_path))


def test_the_same_characters_are_fine_in_a_string(tmp_path):
    text = '"' + "[]," * 6_000_000
    (tmp_path / "a.jsonl").write_text(json.dumps({"a": text}) + '\n{"a": "b"}')
    assert read(tmp_path)["a"].to_pylist() == [text, "b"]


def test_keys_that_are_data_make_no_endless_columns(tmp_path):
    (tmp_path / "a.jsonl").write_text("".join(f'{{"id{number}": "text"}}\n' for number in range(20_000)))
    with pytest.raises(ValueError, match="line 16385 brings the input past the limit of 16,384 columns"):
        Source(str(tmp_path))


@pytest.mark.parametrize(
    ("line", "cause"),
    [("// a note", "no comment at column 1"), ('{"a": 1,}', "comma before the }"), ('{"a": 1', "at column 8")],
)
def test_what_is_nearly_json_is_explained(tmp_path, line, cause):
    (tmp_path / "a.jsonl").write_text(f"{{}}\n{line}\n")
    with pytest.raises(ValueError, match=f"line 2 is not one JSON object: .*{cause}"):
        Source(str(tmp_path))


def test_only_half_a_surrogate_pair_is_refused(tmp_path):
    for parts in itertools.product([r"\uD83D", r"\ude42", r"\\", "ud83d"], repeat=3):
        line = f'{{"a": "{"".join(parts)}"}}'
        (tmp_path / "a.jsonl").write_text(line)
        text = json.loads(line)["a"]
        if any(0xD800 <= ord(character) < 0xE000 for character in text):
            with pytest.raises(ValueError, match="line 1 has half of a surrogate pair"):
                Source(str(tmp_path))
        else:
            assert read(tmp_path)["a"].to_pylist() == [text]


def test_a_damaged_archive_is_named(tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"a": 1}\n' * 100)[:-12])
    with pytest.raises(ValueError, match=r"cannot read .*a\.jsonl\.gz as JSON"):
        Source(str(tmp_path))


def test_an_array_gives_the_rows_of_the_same_objects_on_lines(tmp_path, monkeypatch):
    generator = random.Random(0)
    values = [None, True, -1.5e-7, 2**60, "", 'é🦩"], {\\', [1, {"b": []}], {"c": "x" * 50}]
    for _ in range(60):
        monkeypatch.setattr(json_lines, "READ_CHARACTERS", generator.choice([2, 7, 2**16]))
        rows = [{key: generator.choice(values) for key in "ab"} for _ in range(generator.randint(1, 6))]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        text = json.dumps(rows, indent=generator.choice([None, 2]), ensure_ascii=generator.random() < 0.5)
        (tmp_path / "a.json").write_text(f" \n{text}\n", generator.choice(["utf-8", "utf-8-sig", "utf-16"]))
        assert read(tmp_path / "a.json") == read(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"a": 1},\n]', "line 2: remove the comma"),
        ('[{"a": 1}\n{"a": 2}]', "line 2 lacks a comma"),
        ('[\n{"a": 1}', "line 2 ends the file before"),
        ('[{"a": 1},\n{"a":\n"b', "line 3 is not valid JSON"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2 goes on after the array"),
        ('[\n["a"]]', "item at line 2 is not an object"),
        ('[{"a": 1, "a": 2}]', "'a' appears twice"),
        ('{\n"rows": [{"a": 1}]}', "holds one array of objects"),
    ],
)
def test_a_bad_array_is_refused_by_its_line(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(ValueError, match=cause):
        Source(str(tmp_path))
