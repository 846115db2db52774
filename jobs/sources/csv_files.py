"""CSV and TSV files as Arrow tables whose cells are text, exactly as they were typed."""

import itertools
import re
from collections import Counter
from collections.abc import Generator, Iterator
from contextlib import closing

import msgspec

from ...params.errors import InputError
from . import csv_rows, grids
from .base import COMPRESSED
from .csv_rows import RowSplitter
from .grids import HEADER_LINES, SKIP_LINES, Grid, Header, Row, is_filled
from .text_streams import is_decoded, open_text

DELIMITERS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
HEAD_CHARACTERS = 2**20  # How much of a file's start is searched for the header.

_EXCEL_HINT = re.compile(r'"?sep=([ -/:-@|\t^~])"?[,;]*[\r\n]', re.IGNORECASE)
_ADVICE = (
    f"If the header is further down, set {SKIP_LINES}; for another delimiter, csv_delimiter (--csv-delimiter); "
    "with no header, csv_header to false (--no-csv-header)"
)


class CsvFiles(Grid):
    name = "CSV"
    suffixes = f"(csv|tsv|tab|psv){COMPRESSED}"
    rank = 40
    option_names = ("input_encoding", "csv_delimiter", "csv_skip_lines", "csv_header", "csv_quotes", "csv_escape")

    def header(self, name: str, path: str) -> Header | None:
        skipped = self.options.skipped_lines(name)
        head, given = self._head(path, skipped or 0)
        readings = {delimiter: self._first_rows(head, delimiter) for delimiter in given or DELIMITERS}
        if not all(readings.values()):
            if sum(len(line) for _, line in head) > HEAD_CHARACTERS:
                raise InputError(f"it starts with no row; set {SKIP_LINES}")
            return None
        if self.options.csv_header is False:
            typical = [(_typical(rows, head[0][0], bool(given)), sign) for sign, rows in readings.items()]
            row, delimiter = _first_and_widest(typical)
            return Header(row.line, [""] * len(row.cells), delimiter, _is_spaced(head, row, delimiter))
        needed = self.needed_in(itertools.chain(*readings.values()))
        found = [(line, sign) for sign, rows in readings.items() if (line := grids.header_among(rows, needed))]
        if not found and skipped is None:
            lines = [line for _, line in head if is_filled(line)]
            raise grids.no_header(lines, itertools.chain(*readings.values()), needed, _ADVICE)
        row, delimiter = _first_and_widest(found or [(rows[0], sign) for sign, rows in readings.items()])
        for rows in readings.values() if skipped is None else ():
            grids.require_no_namesake(rows, row, needed)
        grids.require_title(path, self._first_rows(head, delimiter), row)
        return Header(row.line, [cell.strip() for cell in row.cells], delimiter, _is_spaced(head, row, delimiter))

    def rows(self, path: str, header: Header) -> Iterator[Row]:
        delimiter, width = header.key, len(header.names)
        with closing(self._lines(path)) as lines:
            rest = itertools.dropwhile(lambda numbered: numbered[0] < header.line, lines)
            rows = RowSplitter(rest, self.options, delimiter, width, header.is_spaced)
            for row in itertools.islice(rows, self.options.csv_header is not False, None):
                if any(map(is_filled, row.cells)):
                    yield row if len(row.cells) <= width else _shortened(row, delimiter, width)

    def _head(self, path: str, skipped: int) -> tuple[list[tuple[int, str]], str | None]:
        """Return the file's first numbered lines after `skipped`, and any delimiter from the options or a `sep=`
        line.
        """
        given, size = self.options.csv_delimiter, 0
        head: list[tuple[int, str]] = []
        with closing(self._lines(path)) as lines:
            for number, line in lines:
                if number == 1 and (hint := _EXCEL_HINT.match(line)):
                    given = given or hint[1]
                elif number > skipped and (head or is_filled(line)):
                    head.append((number, line))
                    if (size := size + len(line)) > HEAD_CHARACTERS:
                        break
        if skipped and not head:
            raise InputError(f"no row follows its first {skipped} lines")
        for number, line in head[:1]:
            if line.startswith(("```", "~~~")):
                raise InputError(f"line {number} is a Markdown fence; remove it, and the one below the rows")
            if "\0" in line and self.options.csv_header is not False:  # As in UTF-16 without a byte order mark.
                raise InputError(self.options.undecodable(f"line {number}"))
        return head, given

    def _first_rows(self, head: list[tuple[int, str]], delimiter: str) -> list[Row]:
        # A wrong delimiter makes any quoting look ambiguous. Explicit options keep the splitter from refusing the file.
        stated = {"csv_quotes": self.options.csv_quotes is not False, "csv_escape": self.options.csv_escape or '"'}
        rows = RowSplitter(iter(head), msgspec.structs.replace(self.options, **stated), delimiter, 0, delimiter != " ")
        return list(itertools.islice((row for row in rows if any(map(is_filled, row.cells))), HEADER_LINES))

    def _lines(self, path: str) -> Generator[tuple[int, str], None, None]:
        limit = csv_rows.MAX_ROW_CHARACTERS
        try:
            with open_text(self.filesystem, path, self.options.encoding) as text:
                for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
                    if len(line) > limit:
                        raise InputError(f"line {number:,} is longer than the limit of {limit // 2**20} MiB")
                    if not is_decoded(line):
                        raise InputError(self.options.undecodable(f"line {number:,}"))
                    yield number, line.removeprefix("\ufeff") if number == 1 else line
        except UnicodeError:
            raise InputError(self.options.undecodable("it")) from None


def _first_and_widest(candidates: list[tuple[Row, str]]) -> tuple[Row, str]:
    """Choose the earliest, then widest, of the (header, delimiter) candidates. One column gives the delimiter ""."""
    (row, delimiter), *others = sorted(candidates, key=lambda each: (each[0].line, -len(each[0].cells)))
    for other, sign in others:
        if other.line == row.line and len(other.cells) == len(row.cells) > 1:
            raise InputError(
                f"either {DELIMITERS[delimiter]} or {DELIMITERS[sign]} could separate its cells; "
                "name one with csv_delimiter (--csv-delimiter)"
            )
    return row, delimiter * (len(row.cells) > 1)


def _typical(rows: list[Row], line: int, is_given: bool) -> Row:
    """Build a placeholder header for a file without one, as wide as most of `rows`.

    It has one column if the delimiter was guessed and fewer than 80% of the rows agree on a width.
    """
    [(width, count)] = Counter(len(row.cells) for row in rows).most_common(1)
    return Row(line, ["any"] * (width if is_given or count >= 0.8 * len(rows) else 1))


def _is_spaced(head: list[tuple[int, str]], header: Row, delimiter: str) -> bool:
    gaps = dict(head)[header.line].count(f"{delimiter} ") if delimiter.strip() else 0
    return gaps >= max(1, sum(map(is_filled, header.cells[1:])))


def _shortened(row: Row, delimiter: str, width: int) -> Row:
    """Cut a row to the header's width. A row with text beyond it is marked bad, and its last cell keeps the rest."""
    count = max(width, *(place for place, cell in enumerate(row.cells, 1) if is_filled(cell)))
    signs = DELIMITERS.get(delimiter, "delimiters")
    fault = f"has {count:,} cells for {width:,} columns; a cell with {signs} in it needs quotes around it"
    cells = [*row.cells[: width - 1], delimiter.join(row.cells[width - 1 : count])]
    return Row(row.line, cells, row.fault or (fault if count > width else None))
