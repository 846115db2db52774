import gzip
import threading

import pytest

from rayform.jobs.documents import limits
from rayform.jobs.sources import documents
from rayform.jobs.sources.options import ReadOptions
from rayform.jobs.sources.source import Source
from tests.jobs.documents.support import drawn, word


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def read(location, encoding=None):
    """The columns that an output would keep, and each row's fault."""
    source = Source(str(location), options=ReadOptions(input_encoding=encoding))
    [table] = source.read([range(source.rows)])
    return table.select(source.schema.names).to_pydict(), [source.faults.get(row) for row in range(source.rows)]


def test_each_text_file_is_a_row_with_its_path_and_its_text(tmp_path):
    files = {"a.TXT": b"one", "b.md": "# Zoë\r\n\r\na,b\r\n".encode("utf-8-sig"), "LICENSE": b"not Parquet"}
    write(tmp_path, files | {"year=2031/c.txt.gz": gzip.compress(b"packed")})
    assert read(tmp_path)[0] == {
        "path": ["a.TXT", "b.md", "year=2031/c.txt.gz"],
        "text": ["one", "# Zoë\r\n\r\na,b\r\n", "packed"],
        "year": [None, None, 2031],
    }
    assert read(tmp_path / "*.md")[0]["path"] == ["b.md"]


def test_a_folder_may_mix_documents_and_has_pages_only_with_pdfs(tmp_path):
    files = {"a.PDF": drawn("one", "two"), "b.docx": word("three"), "c.htm": b"<h1>four", "d.txt": b"five"}
    write(tmp_path, files | {"~$b.docx": b"Word's lock file"})
    assert read(tmp_path)[0] == {
        "path": list(files),
        "text": ["one\n\ntwo", "three", "# four", "five"],
        "pages": [[0, 5], None, None, None],
    }
    assert list(read(tmp_path / "b.docx")[0]) == ["path", "text"]


def test_the_job_decides_between_documents_and_the_files_beside_them(tmp_path):
    write(tmp_path, {"a.html": b"<img src=a_files/logo.png>", "a_files/logo.png": b"PNG", "b.txt": b"x\ty\n1\t2\n"})
    assert list(Source(str(tmp_path), needed_columns=["text"]).versions) == ["a.html", "b.txt"]
    assert list(Source(str(tmp_path)).versions) == ["a_files/logo.png"]
    assert Source(f"{tmp_path}/*.*", options=ReadOptions(csv_delimiter="tab")).schema.names == ["x", "y"]


def test_a_bad_file_fails_only_its_row(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "MAX_CELL_BYTES", 2**20)
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2**21)
    causes = {
        "a.txt": ("Zoë".encode("cp1252"), "a.txt is not UTF-8 text"),
        "b.txt": (b"x" * 2**21, "b.txt is larger than the limit of 1 MiB"),
        "c.txt": ("Plain English".encode("utf-16-le"), "if it is UTF-16"),
        "d.txt": ("Добрый день".encode("utf-16-be"), "if it is UTF-16"),
        "e.pdf": (drawn("secret", encrypt="password"), "cannot read e.pdf: it is encrypted"),
        "f.pdf": (b"", "cannot read f.pdf: it is empty"),
        "g.pdf": (bytes(2**22), "g.pdf is larger than the limit of 2 MiB"),
        "h.docx": (word("cut off")[:999], "cannot read h.docx: it is damaged"),
        "i.txt.gz": (gzip.compress(b"cut off")[:15], "cannot read i.txt.gz: it is damaged"),
    }
    write(tmp_path, {name: content for name, (content, _) in causes.items()} | {"z.pdf": drawn("fine")})
    columns, (*faults, last) = read(tmp_path)
    assert (columns["text"], last) == ([None] * len(causes) + ["fine"], None)
    for fault, (_, cause) in zip(faults, causes.values(), strict=True):
        assert cause in fault


def test_an_input_of_which_no_file_is_text_is_refused(tmp_path):
    write(tmp_path, {"a.txt": "Zoë".encode("cp1252")})
    with pytest.raises(ValueError, match=r"a\.txt is not UTF-8 text.*--input-encoding"):
        Source(str(tmp_path))


@pytest.mark.parametrize("encoding", [None, "cp1252"])
def test_a_byte_order_mark_or_a_declaration_decides_the_encoding(tmp_path, encoding):
    text = "Café €5"
    files = {
        "marked-8.txt": text.encode("utf-8-sig"),
        "marked-16.txt": text.encode("utf-16"),
        "marked-16-be.txt": f"\ufeff{text}".encode("utf-16-be"),
        "marked.html": f"<meta charset=latin1>{text}".encode("utf-16"),
        "declared.html": f'<meta http-equiv=Content-Type content="text/html; charset=latin1">{text}'.encode("cp1252"),
        "declared-8.html": f"<meta charset='UTF-8'>{text}".encode(),
        "plain.txt": text.encode(encoding or "utf-8"),
        "plain.html": text.encode(encoding or "utf-8"),
    }
    write(tmp_path, files)
    assert read(tmp_path, encoding)[0]["text"] == [text] * len(files)


def test_only_the_rows_that_are_read_are_parsed_each_once_and_side_by_side(tmp_path, monkeypatch):
    parsed, both_under_way = [], threading.Barrier(2, timeout=60)

    def parse(suffix, content):
        parsed.append(content)
        both_under_way.wait()
        return documents.Document(content.decode())

    monkeypatch.setattr(documents, "parse", parse)
    write(tmp_path, {f"{number}.docx": b"%d" % number for number in range(9)})
    source = Source(str(tmp_path))
    assert not parsed
    assert [table["text"].to_pylist() for table in source.read([[1], range(4, 7)])] == [["1"], ["4", "5", "6"]]
    assert sorted(parsed) == [b"1", b"4", b"5", b"6"]
