"""`rayform export`, read back with other libraries."""

import csv
import datetime
import json
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pytest
from openpyxl.utils.escape import unescape

from rayform.jobs.export import formats
from tests.jobs.report.support import constrained, not_valid, valid, write_output
from tests.jobs.support import numbered

PLACE = {"type": "object", "properties": {"city": {"type": "string"}}}
SCHEMA = {"type": "object", "properties": {"place": PLACE, "tags": {"type": "array", "items": {"type": "string"}}}}
FORMULAS = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\t=1", " =1", "-1+1"]
TEXTS = ["007", "-5", "-1.480,00", "{=1}", "<r>x</r>", 'é,"李"\nb', "bell \a", "http://example.com"]


def read(path):
    if path.suffix == ".xlsx":
        return [list(row) for row in openpyxl.load_workbook(path).active.values]
    with path.open(encoding="utf-8-sig", newline="") as file:
        if path.suffix == ".csv":
            return list(csv.reader(file))
        rows = list(map(json.loads, file))
        return [list(rows[0]), *(list(row.values()) for row in rows)]


def write(folder, **columns):
    count = len(next(iter(columns.values())))
    return write_output(folder, numbered(count) | columns, [valid("a")] * count, shard_rows=2)


@pytest.mark.parametrize(
    ("suffix", "rows"),
    [
        ("jsonl", [[True, "Cork", ["é", "b"], 0], [False, None, None, 1]]),
        ("xlsx", [[True, "Cork", '["é", "b"]', 0], [False, None, None, 1]]),
        ("csv", [["true", "Cork", '["é", "b"]', "0"], ["false", "", "", "1"]]),
    ],
)
def test_columns_are_flat(rayform, tmp_path, suffix, rows):
    answers = [valid({"place": {"city": "Cork"}, "tags": ["é", "b"]}), not_valid("no")]
    write_output(tmp_path, numbered(2), answers, sampling_params=constrained(json=SCHEMA), shard_rows=1)
    done = rayform(f"export out a.{suffix} --columns valid,parsed --columns id")
    assert done == (0, f"Wrote 2 rows to a.{suffix}\n", "")
    assert read(tmp_path / f"a.{suffix}") == [["valid", "parsed.place.city", "parsed.tags", "id"], *rows]
    assert rayform(f"export out a.{suffix}")[0] == 0
    assert read(tmp_path / f"a.{suffix}")[0][:3] == ["id", "text", "row_index"]


def test_text_never_becomes_a_formula(rayform, tmp_path):
    texts = FORMULAS + TEXTS
    write(tmp_path, **{"=cell": texts, "number": [-1.5] * len(texts)})
    for name in ("a.csv", "a.xlsx"):
        assert rayform(f"export out {name} --columns =cell,number")[0] == 0
    expected = ["'=cell", *(f"'{text}" for text in FORMULAS), *TEXTS]
    assert read(tmp_path / "a.csv") == [[text, "-1.5" if line else "number"] for line, text in enumerate(expected)]
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"]
    assert [(cell.data_type, unescape(cell.value)) for cell in cells] == [("s", text) for text in ["=cell", *texts]]


def test_a_workbook_shows_a_decimals_places(rayform, tmp_path):
    write(tmp_path, total=[Decimal("12.50")], size=[12.5])
    rayform("export out rows.xlsx --columns total,size")
    cells = openpyxl.load_workbook(tmp_path / "rows.xlsx").active[2]
    assert [(cell.value, cell.number_format) for cell in cells] == [(12.5, "0.00"), (12.5, "General")]


def test_a_workbook_changes_no_value(rayform, tmp_path):
    moment = datetime.datetime(2031, 5, 4, 10, 30)
    cases = [
        (2**60, str(2**60)),
        (Decimal("12.50"), 12.5),
        (Decimal("0.1234567890123456789"), "0.1234567890123456789"),
        (pa.scalar(0.1, pa.float32()), 0.1),
        (float("inf"), "inf"),
        (float("nan"), None),
        (moment, moment),
        (datetime.date(1815, 12, 10), "1815-12-10"),
        (pa.scalar(moment.replace(tzinfo=datetime.UTC)), "2031-05-04T10:30:00Z"),
        (b"\xff", "/w=="),
    ]
    write(tmp_path, **{f"c{number}": pa.array([value]) for number, (value, _) in enumerate(cases)})
    assert [rayform(f"export out a.{suffix}")[0] for suffix in ("xlsx", "csv", "jsonl")] == [0] * 3
    assert read(tmp_path / "a.xlsx")[1][2 : 2 + len(cases)] == [cell for _, cell in cases]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.xlsx", "'long' has 32,768 characters in row 3, and a cell in Excel holds 32,767; leave that column out"),
        ("a.txt", "must end in one of .xlsx, .csv, .jsonl"),
        ("a.csv --columns lnog", "did you mean 'long'"),
        ("out/a.csv", "export to another folder"),
    ],
)
def test_a_refusal_names_the_way_out_and_leaves_no_file(rayform, tmp_path, arguments, message):
    write(tmp_path, long=["a", "b" * 32_767, "😀" * 16_384])
    before = set(tmp_path.rglob("*"))
    status, _, err = rayform(f"export out {arguments}")
    assert (status, set(tmp_path.rglob("*"))) == (2, before)
    assert message in err


def test_too_many_rows_for_excel(rayform, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "EXCEL_ROWS", 2)
    write(tmp_path, n=[1, 2, 3])
    assert "there are 3 rows, and Excel holds 2; export to .csv" in rayform("export out a.xlsx")[2]
    assert not (tmp_path / "a.xlsx").exists()


def test_the_input_is_never_overwritten(rayform, tmp_path):
    (tmp_path / "in.csv").write_text("text\nhello\n")
    write_output(tmp_path, {"text": ["hello"]}, [valid("a")], input=tmp_path / "in.csv")
    assert "in.csv is the job's input" in rayform("export out in.csv")[2]
    assert (tmp_path / "in.csv").read_text() == "text\nhello\n"


@pytest.mark.parametrize(("content", "message"), [(None, "has 3 of its 5 rows"), (b"PAR1", "is cut short")])
def test_missing_rows_need_partial(rayform, tmp_path, content, message):
    part = write(tmp_path, n=range(5)) / "part-000001.parquet"
    part.write_bytes(content) if content else part.unlink()
    status, _, err = rayform("export out a.csv")
    assert status == 2 and message in err
    assert rayform("export out a.csv --partial --columns n")[0] == 0
    assert read(tmp_path / "a.csv") == [["n"], ["0"], ["1"], ["4"]]
