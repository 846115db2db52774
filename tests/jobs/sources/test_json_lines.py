import gzip
import itertools
import json

import pytest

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
    with pytest.raises(ValueError, match=r"cannot read .*a\.jsonl\.gz as JSON Lines"):
        Source(str(tmp_path))
