"""CSV and TSV files, as spreadsheets, programs and people write them."""

import csv
import io
import pickle
import random

import pyarrow as pa
import pytest

from rayform.jobs.sources import csv_rows
from rayform.jobs.sources.options import ReadOptions
from rayform.jobs.sources.source import Source

HEADER = ["id", "name", "amount", "text"]
ROWS = [
    ["007", "Zoë", "1.50", 'The "blue" mug, in two pieces'],
    ["8", "NA", "1,234", "Late; but good\nand cheap"],
    ["9", "null", "", " 2031-01-02 "],
    ["10", "Bo", "1e3", "Fine"],
]
CLEAN = {name: list(column) for name, column in zip(HEADER, zip(*ROWS, strict=True), strict=True)}


def written(rows=(HEADER, *ROWS), **dialect):
    text = io.StringIO(newline="")
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


@pytest.fixture
def source(tmp_path):
    def of(content, name="in.csv", needed=("text",), **options):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return Source(str(tmp_path / name), needed_columns=needed, options=ReadOptions(**options))

    return of


def cells(source):
    return next(source.read([range(source.rows)])).to_pydict()


FORMS = {
    "plain": written(),
    "semicolons": written(delimiter=";"),
    "tabs": written(delimiter="\t"),
    "bars": written(delimiter="|"),
    "Excel's UTF-8": "\ufeff" + written(delimiter=";", lineterminator="\r\n"),
    "all quoted": "\ufeff" + written(quoting=csv.QUOTE_ALL),
    "no last line end": written().rstrip("\n"),
    "empty rows": written([[], HEADER, ROWS[0], [], ["  "], *ROWS[1:], [""] * 4, []]),
    "an empty last column": written([[*row, ""] for row in (HEADER, *ROWS)]),
    "an empty first column": written([["", *row] for row in (HEADER, *ROWS)]),
    "Excel's hint": "sep=;\n" + written(delimiter=";"),
    "names in capitals": written([[*HEADER[:3], "TEXT"], *ROWS]),
    "Excel's Unicode Text": written(delimiter="\t").encode("utf-16"),
    "spaces around names": written([[f"{name} " for name in HEADER], *ROWS]),
}


@pytest.mark.parametrize("form", FORMS)
def test_cells_stay_as_they_were_typed(source, form, caplog):
    assert cells(source(FORMS[form])) == CLEAN
    assert caplog.messages == []


@pytest.mark.parametrize(
    "title",
    ["Orders\n\n", "Orders,,,\n,,,\n", "Orders\n", "Exported,2031-01-02\nBy,the shop\n\n", "# Orders, 2031\n\n"],
)
def test_a_title_is_skipped_aloud(source, title, caplog):
    assert cells(source(title + written())) == CLEAN
    assert f"line {title.count(chr(10)) + 1} is taken as the header" in caplog.text


@pytest.mark.parametrize(("suffix", "codec"), [("gz", "gzip"), ("bz2", "bz2"), ("zst", "zstd")])
def test_compression(source, tmp_path, suffix, codec):
    with pa.output_stream(tmp_path / "packed", codec) as stream:
        stream.write(written(delimiter="\t").encode())
    assert cells(source((tmp_path / "packed").read_bytes(), f"in.TSV.{suffix}")) == CLEAN


@pytest.mark.parametrize(
    ("content", "cause", "option", "expected"),
    [
        (written().encode("cp1252"), "line 2 is not UTF-8.*--input-encoding", {"input_encoding": "cp1252"}, CLEAN),
        (written(delimiter="\t").encode("utf-16-le"), "not UTF-8.*utf-16-le", {"input_encoding": "utf-16-le"}, CLEAN),
        ("a,b,c,d\n" + written(), "line 1 above it is as full as a row.*to 1", {"csv_skip_lines": 1}, CLEAN),
        ("Text\n\n" + written(), "to 2 if line 3 is the header", {"csv_skip_lines": 2}, CLEAN),
        ("A note\n" * 20 + written(), "none of its first 20 lines", {"csv_skip_lines": {"in.csv": 20}}, CLEAN),
        (written(delimiter="^"), "csv_delimiter", {"csv_delimiter": "^"}, CLEAN),
        (
            'text,b,c\n"open,1,2\nx,y,5"\n',
            "quotes join lines that each look like a row",
            {"csv_quotes": False},
            {"text": ['"open', "x"], "b": ["1", "y"], "c": ["2", '5"']},
        ),
        (
            'text\tb\n"x"\t1\n5" nail\t2\n',
            "text at line 3.*--no-csv-quotes",
            {"csv_quotes": False},
            {"text": ['"x"', '5" nail'], "b": ["1", "2"]},
        ),
        (
            'text\tb\n"Open\t1\nends"\t2\n',
            "quotes join lines that each look like a row.*--no-csv-quotes",
            {"csv_quotes": False},
            {"text": ['"Open', 'ends"'], "b": ["1", "2"]},
        ),
    ],
)
def test_what_is_ambiguous_names_the_option_that_settles_it(source, content, cause, option, expected):
    with pytest.raises(ValueError, match=cause):
        source(content)
    assert cells(source(content, **option)) == expected


@pytest.mark.parametrize(
    ("content", "rows", "warning"),
    [
        (written() + "Total,,2235.50,\n", 5, "looks like totals"),
        (("\ufeff" + written()) * 2, 9, "the header comes again at line 7"),
    ],
)
def test_a_row_that_may_not_be_data_is_kept_aloud(source, content, rows, warning, caplog):
    assert source(content).rows == rows
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text\nfine\nlate\ngood;cheap\nbad;dear\n", ["fine", "late", "good;cheap", "bad;dear"]),
        ("text,\nfine,\nlate,\ngood,a note\nbad,\n", ["fine", "late", "good", "bad"]),
        ("id,text\n1,fine\n2,late\n\nid,text,n\n3,good,1\n", ["fine", "late", "text,n", "good,1"]),
        (",,text\na,x,good\nb,y,bad\n", ["good", "bad"]),
        ("Reviews of May\ntext\ngood\nbad\n", ["good", "bad"]),
        ('# made in May\nid , text\n1 , good\n2 , "a, b"\n', ["good", "a, b"]),
        ("Who,,What,\nid,name,text,n\n1,Bo,good,2\n", ["good"]),
    ],
)
def test_the_header_is_the_first_line_with_the_jobs_columns(source, content, texts):
    assert cells(source(content))["text"] == texts


def test_a_file_without_the_jobs_columns_shows_its_start_and_the_nearest_name(source):
    with pytest.raises(ValueError, match=r"(?s)named 'text'; did you mean 'texts'.*'Orders'\n.*'id;texts'"):
        source("Orders\nid;texts\n1;a\n")


def test_a_job_that_needs_no_column_takes_the_first_line(source):
    assert cells(source("\na;b\n1;2\n", needed=())) == {"a": ["1"], "b": ["2"]}
    with pytest.raises(ValueError, match="either commas or semicolons"):
        source("a,b;c\n1,2;3\n", needed=())


def test_a_name_that_looks_like_json_counts_only_if_the_file_has_it(source):
    opened = source("Survey\nid;Q1: what's wrong?\n1;late\n", needed=['"a": 1', "Q1: what's wrong?"])
    assert cells(opened) == {"id": ["1"], "Q1: what's wrong?": ["late"]}


def test_a_partition_need_not_be_in_the_header(tmp_path):
    (tmp_path / "day=1").mkdir()
    (tmp_path / "day=1/a.csv").write_text("text\nx\n")
    assert cells(Source(str(tmp_path), needed_columns=["day", "text"])) == {"text": ["x"], "day": [1]}


@pytest.mark.parametrize("text", ['The "large" one', '"a", b', 'size 5"', '5", blue', 'one\n"two"\nend', 'a\\"b'])
def test_quotes_escaped_by_a_backslash_are_never_misread(source, text):
    escaped = text.replace("\\", "\\\\").replace('"', '\\"')
    content = f'id,text\n1,"{escaped}"\n2,"C:\\\\, ok"\n'
    with pytest.raises(ValueError, match="line 2 has a backslash before a quote; set csv_escape"):
        source(content)
    assert cells(source(content, csv_escape="backslash"))["text"] == [text, "C:\\, ok"]


def test_a_byte_order_mark_wins_over_the_encoding(tmp_path):
    for encoding in ("cp1252", "utf-8-sig", "utf-16"):
        (tmp_path / f"{encoding}.csv").write_bytes("text\nCafé\n".encode(encoding))
    assert cells(Source(str(tmp_path), options=ReadOptions(input_encoding="cp1252"))) == {"text": ["Café"] * 3}


def test_a_file_without_a_header(source):
    with pytest.raises(ValueError, match="--no-csv-header"):
        source(written(ROWS))
    assert cells(source("Good, but late\nFine\n", csv_header=False)) == {"column_1": ["Good, but late", "Fine"]}
    assert list(cells(source(written(ROWS), csv_header=False)).items()) == [
        (f"column_{number}", column) for number, column in enumerate(CLEAN.values(), 1)
    ]


def test_the_commas_of_a_file_of_one_column_are_text(source):
    texts = ["Good, but late", "Fine", "Small, cheap, and blue", "Broken; sadly"]
    assert cells(source("\n".join(["text", *texts]))) == {"text": texts}
    assert cells(source(written([["text"], *zip(texts, strict=True)]))) == {"text": texts}


def test_a_broken_row_keeps_its_text_and_harms_no_other(source, caplog):
    opened = source('id,text\n1,fine\n2,good, but late\n3,"never closed\n4\n5,"He said ""hi"""\n6,"Hi" she said\n')
    assert cells(opened) == {
        "id": ["1", "2", "3", "4", "5", "6"],
        "text": ["fine", "good, but late", '"never closed', None, 'He said "hi"', '"Hi" she said'],
    }
    assert list(opened.faults) == [1, 2]
    assert "line 3 of in.csv has 3 cells for 2 columns" in opened.faults[1]
    assert "line 4 of in.csv opens a quote" in opened.faults[2]
    assert "cells are missing, first at line 5" in caplog.text


def test_columns_without_a_name_of_their_own_are_named_by_position(source):
    opened = source(",a,a\n0,x,y\n1,z,w\n", needed=["a", "column_1"])
    assert cells(opened) == {
        "column_1": ["0", "1"],
        "a": ["x", "z"],
        "a_3": ["y", "w"],
    }


def test_the_files_of_a_folder_may_differ_in_delimiter_and_columns(tmp_path, caplog):
    (tmp_path / "a.csv").write_text("id,text\n1,x\n")
    (tmp_path / "b.csv").write_text("id;text\n")
    (tmp_path / "c.tsv").write_text("text\tnote\tid\ny\tn\t2\nz\tn\t3\t4\n")
    (tmp_path / "README.md").write_text("Notes")
    opened = pickle.loads(pickle.dumps(Source(str(tmp_path))))
    assert cells(opened) == {"id": ["1", "2", "3\t4"], "text": ["x", "y", "z"], "note": [None, "n", "n"]}
    assert list(opened.faults) == [2]
    assert "a.csv lacks the column 'note'" in caplog.text


def test_any_table_that_python_writes_is_read_back(source):
    generator = random.Random(0)
    pieces = ["a", "7", "é", "🦩", " ", ",", ";", "\t", "|", '"', "\n", "\r\n", "\r", "\\", "\ufeff", "\u2028"]
    for _ in range(200):
        names = [f"c{number}" for number in range(generator.randint(2, 4))]
        rows = [
            ["".join(generator.choices(pieces, k=generator.randint(0, 5))) for _ in names]
            for _ in range(generator.choice([1, 3, 200]))
        ]
        rows = [row for row in rows if "".join(row).strip(" \t\r\n")]
        delimiter, quoting = generator.choice(",;\t|"), generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        text = written([names, *rows], delimiter=delimiter, quoting=quoting, lineterminator="\r\n")
        opened = source(text, needed=names[:1], csv_quotes=True)
        assert (opened.rows, opened.faults) == (len(rows), {}), text
        assert not rows or list(map(list, zip(*cells(opened).values(), strict=True))) == rows, text


def test_a_quote_that_nothing_closes_cannot_fill_the_memory(source, monkeypatch):
    monkeypatch.setattr(csv_rows, "MAX_ROW_CHARACTERS", 2**20)
    content = 'id,text\n1,fine\n2,"open\n' + "3,some more text\n" * 200_000
    with pytest.raises(ValueError, match=r"the row at line 3 is longer than the limit.*--no-csv-quotes"):
        source(content)


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("in.csv", "```csv\na,b\n1,2\n```\n", {}, "Markdown fence"),
        ("in.csv", "\n\n", {}, "no header and no rows"),
        ("in.csv", "a,b\n", {"csv_skip_lines": 5}, "no row follows its first 5 lines"),
        ("in.jsonl", "{}", {"csv_delimiter": ";"}, "csv_delimiter does not apply"),
        ("in.csv", "a\n", {"csv_delimiter": "ab"}, "csv_delimiter must be one ASCII sign"),
        ("in.csv", "a\n", {"csv_escape": "/"}, "csv_escape must be backslash or quote"),
        ("in.csv", "a\n", {"input_encoding": "base64"}, "input_encoding must be the name of an encoding"),
    ],
)
def test_refusals(source, name, content, options, cause):
    with pytest.raises(ValueError, match=cause):
        source(content, name, **options)


def test_a_delimiter_makes_a_table_of_excels_unicode_text(source):
    content = written(delimiter="\t").encode("utf-16")
    assert cells(source(content, "in.txt", csv_delimiter="tab", input_encoding="utf-16")) == CLEAN
