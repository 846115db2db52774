"""Workbooks as an input."""

import datetime as dt
import pickle
import zipfile

import openpyxl
import pytest

from rayform.jobs.sources import workbooks
from rayform.jobs.sources.options import ReadOptions
from rayform.jobs.sources.source import Source

TABLE = [["id", "text"], [7, "good"], [8, "bad"]]
CLEAN = {"id": ["7", "8"], "text": ["good", "bad"]}


def save(path, prepare=lambda book: None, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    prepare(book)
    book.save(path)
    return path


def cells(path, **options):
    source = pickle.loads(pickle.dumps(Source(str(path), needed_columns=["text"], options=ReadOptions(**options))))
    return next(source.read([range(source.rows)])).to_pydict()


def test_cells_are_text_as_excel_shows_them(tmp_path):
    shown = [
        (7, "7"),
        (4000_0000_0000_0002, "4000000000000002"),
        (0.1 + 0.2, "0.3"),
        (1e-7, "0.0000001"),
        ("007", "007"),
        ("NA", "NA"),
        (True, "TRUE"),
        (dt.date(2031, 1, 2), "2031-01-02"),
        (dt.datetime(2031, 1, 2, 3, 4, 5), "2031-01-02 03:04:05"),
        (dt.time(3, 4), "03:04:00"),
        (dt.timedelta(hours=30), "30:00:00"),
        *((missing, None) for missing in (None, "#N/A", "=1+1")),
    ]
    path = save(tmp_path / "a.xlsx", data=[["id", "text"], *([0, value] for value, _ in shown)])
    assert cells(path)["text"] == [text for _, text in shown]


def test_titles_margins_empty_rows_and_other_sheets_change_nothing(tmp_path):
    def prepare(book):
        book["old"].sheet_state = "hidden"
        book["data"].merge_cells("B1:C1")

    rows = [[None, "Reviews of May"], [], *([None, *row] for row in ([" id", "Text "], TABLE[1], [], TABLE[2]))]
    save(tmp_path / "a.xlsx", prepare, notes=[["Read me"]], old=TABLE, empty=[], data=rows)
    (tmp_path / "~$a.xlsx").write_text("lock")
    (tmp_path / "README.md").write_text("Notes")
    assert cells(tmp_path) == CLEAN


def test_a_cell_merged_across_rows_is_in_each(tmp_path):
    rows = [["id", "text"], [1, "a"], [2], [3], [4, "b"]]
    path = save(tmp_path / "a.xlsx", lambda book: book["data"].merge_cells("B2:B3"), data=rows)
    assert cells(path)["text"] == ["a", "a", None, "b"]


def test_sheet_chooses_among_several_that_fit(tmp_path):
    path = save(tmp_path / "a.xlsx", May=TABLE[:2], June=TABLE)
    with pytest.raises(ValueError, match="'May', 'June' all fit the job; name one with sheet"):
        cells(path)
    with pytest.raises(ValueError, match="no sheet is named 'Juni'; did you mean 'June'"):
        cells(path, sheet="Juni")
    assert cells(path, sheet="June") == CLEAN


def test_the_options_of_a_header(tmp_path):
    path = save(tmp_path / "a.xlsx", data=[["Made", "today"], *TABLE])
    with pytest.raises(ValueError, match="csv_skip_lines"):
        cells(path)
    assert cells(path, csv_skip_lines=1) == CLEAN
    assert cells(path, csv_skip_lines=2, csv_header=False) == {"column_1": CLEAN["id"], "column_2": CLEAN["text"]}


def test_opendocument(tmp_path):
    def cell(value):
        kind = '"string"' if isinstance(value, str) else f'"float" office:value="{value}"'
        return f"<table:table-cell office:value-type={kind}><text:p>{value}</text:p></table:table-cell>"

    rows = "".join(f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in TABLE)
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        table = f'<table:table table:name="data">{rows}</table:table>'
        archive.writestr("content.xml", f"<office:document-content>{table}</office:document-content>")
    assert cells(tmp_path) == CLEAN


def test_refusals_name_their_cause(tmp_path, monkeypatch):
    path = save(tmp_path / "a.xlsx", data=[["id", "texts"], [1, "a" * 30_000]])
    with pytest.raises(ValueError, match=r"(?s)did you mean 'texts'.*data: id \| texts"):
        cells(path)
    for content in (path.read_bytes()[:-100], b"<html><table></table></html>"):
        (tmp_path / "b.xls").write_bytes(content)
        with pytest.raises(ValueError, match=r"b\.xls as a workbook: .*may be damaged"):
            cells(tmp_path / "b.xls")
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", 20_000)
    with pytest.raises(ValueError, match="more than the limit"):
        cells(path)
