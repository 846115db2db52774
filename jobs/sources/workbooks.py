"""A sheet of an Excel or OpenDocument workbook as Arrow tables whose cells are text."""

import datetime
import io
import itertools
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from ...params.errors import InputError
from ...params.spelling import require_known
from . import grids
from .grids import HEADER_LINES, SKIP_LINES, Grid, Header, Row, is_filled

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook

MAX_WORKBOOK_BYTES = 2**30
"""The size limit of a workbook, both as a file and decompressed, since a whole sheet is held in memory."""

_ADVICE = f"If the header is further down, set {SKIP_LINES}; with no header, csv_header to false (--no-csv-header)"


class Workbooks(Grid):
    name = "a workbook"
    suffixes = "xls[xmb]?|ods"
    rank = 45
    option_names = ("sheet", "csv_skip_lines", "csv_header")
    empty_is_null = True  # An uncomputed formula reads as empty, and must not reach the model as empty text.

    def header(self, name: str, path: str) -> Header | None:
        skipped, has_header = self.options.skipped_lines(name), self.options.csv_header is not False
        heads = {}
        with self._open(path) as book:
            for title in self._sheet_names(book):
                sheet = book.get_sheet_by_name(title, load_merged_cells=False)
                rows = (row for row in _rows(sheet) if row.line > (skipped or 0))
                if head := list(itertools.islice(rows, HEADER_LINES)):
                    heads[title] = head
        needed = self.needed_in(itertools.chain(*heads.values())) if has_header else ()
        found = {title: row for title, head in heads.items() if (row := grids.header_among(head, needed))}
        if len(found) > 1:
            raise InputError(f"the sheets {', '.join(map(repr, found))} all fit the job; name one with sheet (--sheet)")
        if heads and not found:
            lines = [f"{title}: {' | '.join(filter(None, row.cells))}" for title in heads for row in heads[title][:3]]
            raise grids.no_header(lines, itertools.chain(*heads.values()), needed, _ADVICE)
        for title, row in found.items():
            if skipped is None:
                grids.require_no_namesake(heads[title], row, needed)
            grids.require_title(path, heads[title], row)
            return Header(row.line, [cell.strip() * has_header for cell in row.cells], title)
        return None

    def rows(self, path: str, header: Header) -> Iterator[Row]:
        first = header.line + (self.options.csv_header is not False)
        knows_merges = not path.lower().endswith(".ods")
        with self._open(path) as book:
            sheet = book.get_sheet_by_name(header.key, load_merged_cells=knows_merges)
            ranges = sheet.merged_cell_ranges if knows_merges else None
        # A cell that is merged across rows shows its value in each of them.
        starting = {(top + 1, left): end + 1 for (top, left), (end, _) in ranges or () if first <= top + 1 <= end}
        columns = {left for _, left in starting}
        shown: dict[int, tuple[str, int]] = {}
        for row in _rows(sheet):
            for column in columns.intersection(range(len(row.cells))):
                if (row.line, column) in starting:
                    shown[column] = row.cells[column], starting[row.line, column]
                elif column in shown and row.line <= shown[column][1]:
                    row.cells[column] = shown[column][0]
            if row.line >= first:
                yield row

    def _sheet_names(self, book: "CalamineWorkbook") -> list[str]:
        """Return the sheet that the option names, or else those that are visible."""
        from python_calamine import SheetTypeEnum, SheetVisibleEnum

        if self.options.sheet is not None:
            require_known("sheet", [self.options.sheet], book.sheet_names)
            return [self.options.sheet]
        sheets = (each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet)
        return [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]

    @contextmanager
    def _open(self, path: str) -> Iterator["CalamineWorkbook"]:
        from python_calamine import CalamineError, CalamineWorkbook, PasswordError

        with self.filesystem.open_input_file(path) as file:
            _require_small(file.size())
            content = io.BytesIO(file.read())
        try:
            if content.read(2) == b"PK":
                _require_small(sum(member.file_size for member in zipfile.ZipFile(content).infolist()))
            content.seek(0)
            with CalamineWorkbook.from_filelike(content) as book:
                yield book
        except PasswordError:
            raise InputError("it is protected by a password; save a copy without one") from None
        except (CalamineError, zipfile.BadZipFile) as error:
            raise InputError(f"{error}; it may be damaged, protected, too large, or another kind of file") from None


def _require_small(size: int) -> None:
    if size > MAX_WORKBOOK_BYTES:
        raise InputError(f"it holds more than the limit of {MAX_WORKBOOK_BYTES // 2**20:,} MiB; save its sheet as CSV")


def _rows(sheet: "CalamineSheet") -> Iterator[Row]:
    """Yield the rows that have any text, from column A on."""
    margin = [""] * (sheet.start[1] if sheet.start else 0)
    for line, values in enumerate(sheet.iter_rows(), 1):
        if values.count("") < len(values) and any(map(is_filled, cells := list(map(_text, values)))):
            yield Row(line, margin + cells)


def _text(value: Any) -> str:
    """Return a cell as Excel shows it with no format, but with dates in ISO format."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        is_exact = value.is_integer() and abs(value) <= 2**53
        return str(int(value)) if is_exact else f"{Decimal(f'{value:.15g}'):f}"  # Excel shows 15 digits.
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)
