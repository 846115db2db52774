"""CSV and TSV files as Arrow tables whose cells are text, exactly as they were typed."""

import io
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from ...params.errors import InputError
from .base import COMPRESSED, REQUEST_BYTES, Format, blaming
from .csv_layout import DELIMITERS, layout_of
from .csv_rows import NULL, Cursor, Dialect, Row, Undecodable, blocks
from .options import ReadOptions

logger = logging.getLogger("rayform")

MAX_FAULTS = 100_000
MAX_WARNINGS = 10

_SETTLE_QUOTES = "set csv_quotes to false (--no-csv-quotes) if they are all text, or else to true (--csv-quotes)"
_TOTAL = re.compile(rb'\W*(grand )?(totals?|totaal|totale|sum|summe|gesamt)[:" ]*[,;\t|]', re.IGNORECASE)


class _File(NamedTuple):
    dialect: Dialect
    skipped_lines: int
    names: list[str]
    """Of all its columns."""
    kept: list[str]
    """Those with a name or a value."""


class CsvFiles(Format):
    """A scan reads every row, since only that tells how many there are."""

    name = "CSV"
    suffixes = f"(csv|tsv|tab|psv){COMPRESSED}"
    rank = 40
    option_names = ("input_encoding", "csv_delimiter", "csv_skip_lines", "csv_header", "csv_quotes")

    def scan(self, paths: Mapping[str, str]) -> tuple[list[int], pa.Schema]:
        self._files: dict[str, _File] = {}
        counts, warnings = [], []
        for name, path in paths.items():
            with blaming(path, self.name), self._open(path) as cursor:
                rows, notes = self._scan(name, path, cursor)
            counts.append(rows)
            warnings += [f"in {name}, {note}" for note in notes]
        kept = {name: self._files[path].kept for name, path in paths.items() if path in self._files}
        if not (columns := dict.fromkeys(column for each in kept.values() for column in each)):
            raise InputError(f"{next(iter(paths.values()))} is empty: it has no header and no rows")
        for name, own in kept.items():
            if lacking := columns.keys() - own:
                warnings.append(f"{name} lacks the column {min(lacking)!r} of other files, so it is null in its rows")
        for warning in warnings[:MAX_WARNINGS]:
            logger.warning("%s", warning)
        if len(warnings) > MAX_WARNINGS:
            logger.warning("and %d more such warnings about the input's files", len(warnings) - MAX_WARNINGS)
        return counts, pa.schema(dict.fromkeys(columns, pa.string()))

    def tables(self, path: str) -> Iterator[pa.Table]:
        file = self._files[path]
        with self._open(path) as cursor:
            self._pass_header(cursor, file.dialect, file.skipped_lines)
            for rows in blocks(cursor, file.dialect, len(file.names)):
                yield _table(rows, file.dialect, file.names, file.kept)

    def _scan(self, name: str, path: str, cursor: Cursor) -> tuple[int, list[str]]:
        if (layout := layout_of(cursor.head, self.options)) is None:
            return 0, ["there is no header and no row"]
        dialect, names = layout.dialect, _unique(layout.names)
        has_header = self.options.csv_header is not False
        empty = [column for column, written in zip(names, layout.names, strict=True) if not written and has_header]
        oddities = _Oddities(name, dialect, len(names), self.options)
        count, last, repeats = 0, b"", 0
        header = dialect.block_delimiter.join(map(str.encode, layout.names))

        def on_odd_row(position: int, row: Row) -> None:
            if fault := oddities.fault_of(position, row):
                self.faults[path, position] = fault
                if len(self.faults) > MAX_FAULTS:
                    raise InputError(f"more than {MAX_FAULTS:,} of the input's rows are broken. {fault}")

        self._pass_header(cursor, dialect, layout.skipped_lines)
        for rows in blocks(cursor, dialect, len(names), on_odd_row):
            oddities.see_block(rows, count)
            count, last = count + len(rows), rows[-1]
            repeats += sum(_bare(row) == header for row in rows if len(row) < 3 * len(header) + 8)
            if empty:
                table = _table(rows, dialect, names, empty)
                empty = [column for column in empty if _is_blank(table[column])]
        dropped = set(empty)
        self._files[path] = _File(dialect, layout.skipped_lines, names, [each for each in names if each not in dropped])
        warnings = [*layout.warnings, *oddities.warnings()]
        if renamed := [(old, new) for old, new in zip(layout.names, names, strict=True) if old and old != new]:
            warnings.append("the header repeats {!r}, so a later one is named {!r}".format(*renamed[0]))
        if repeats and len(names) > 1:
            warnings.append(f"the header comes again in {_rows(repeats)}, as in joined files; those run like any other")
        if count > 1 and _TOTAL.match(last):
            warnings.append("the last row looks like totals, and is run like any other; delete it if it is not data")
        return count, warnings

    def _pass_header(self, cursor: Cursor, dialect: Dialect, skipped_lines: int) -> None:
        cursor.skip_lines(skipped_lines)
        if self.options.csv_header is not False:
            cursor.row(dialect)

    @contextmanager
    def _open(self, path: str) -> Iterator[Cursor]:
        stream = self.filesystem.open_input_stream(path, buffer_size=REQUEST_BYTES)
        with io.TextIOWrapper(stream, self.options.encoding, "surrogateescape", newline="") as text:
            try:
                yield Cursor(text.read)
            except Undecodable as error:
                raise InputError(self.options.undecodable(f"line {error.args[0]:,}")) from None
            except UnicodeError:
                raise InputError(self.options.undecodable("it")) from None


class _Oddities:
    """What is amiss in the rows of one file."""

    def __init__(self, name: str, dialect: Dialect, width: int, options: ReadOptions) -> None:
        self._name, self._dialect, self._width = name, dialect, width
        # Excel quotes the cells of a TSV file, and most programs never do.
        self._quotes_are_in_doubt = dialect.delimiter == b"\t" and options.csv_quotes is None
        self._faults = self._short_rows = 0
        self._first_fault = ""
        self._first_short_line = self._bare_quote_line = 0
        self._has_quoted_cell = False
        self._mended: set[int] = set()

    def fault_of(self, position: int, row: Row) -> str | None:
        """Why the row's cells cannot be trusted."""
        self._mended.add(position)
        self._has_quoted_cell |= row.has_quoted_cell
        self._bare_quote_line = self._bare_quote_line or row.has_bare_quote * row.line
        if row.is_unclosed and not self._quotes_are_in_doubt:
            cause = "opens a quote and does not close it; a quote inside quotes is written twice"
        elif (cells := row.filled[-1] + 1) > self._width:
            signs = DELIMITERS.get(self._dialect.block_delimiter, "delimiters")
            cause = f"has {cells:,} cells for {self._width:,} columns; a cell with {signs} in it needs quotes around it"
        else:
            if len(row.cells) < self._width:
                self._short_rows += 1
                self._first_short_line = self._first_short_line or row.line
            return None
        fault = f"line {row.line:,} of {self._name} {cause}"
        self._faults += 1
        self._first_fault = self._first_fault or f"line {row.line:,} {cause}"
        return fault

    def see_block(self, rows: list[bytes], start: int) -> None:
        if self._quotes_are_in_doubt:
            sound = (row for position, row in enumerate(rows, start) if position not in self._mended)
            quoted = [row for row in sound if b'"' in row]
            self._has_quoted_cell |= bool(quoted)
            if swallowing := next(filter(self._looks_like_several_rows, quoted), None):
                text = swallowing[:200].decode(errors="ignore")
                raise InputError(f"quotes join lines that each look like a row, from {text!r:.60}; {_SETTLE_QUOTES}")
            if self._has_quoted_cell and self._bare_quote_line:
                raise InputError(
                    f"quotes enclose some cells, but are text at line {self._bare_quote_line:,}; {_SETTLE_QUOTES}"
                )
        self._mended.clear()

    def _looks_like_several_rows(self, row: bytes) -> bool:
        lines = row.splitlines()
        return len(lines) > 1 and all(line.count(b"\t") == self._width - 1 > 0 for line in lines)

    def warnings(self) -> Iterator[str]:
        if self._faults:
            yield f"{_rows(self._faults)} will fail: {self._first_fault}"
        if self._short_rows:
            yield (
                f"cells are missing from {_rows(self._short_rows)}, first at line {self._first_short_line:,}; "
                "the last columns are null there"
            )


def _bare(row: bytes) -> bytes:
    return row.removeprefix("\ufeff".encode()).replace(b'"', b"").rstrip(b"\r\n")


def _is_blank(column: pa.ChunkedArray) -> bool:
    return not pc.any(pc.match_substring_regex(column, r"\S")).as_py()


def _rows(count: int) -> str:
    return f"{count:,} row{'s' * (count != 1)}"


def _unique(written: list[str]) -> list[str]:
    """A column with no name, or with an earlier one's, is named by its position."""
    taken = set(written)
    names: dict[str, None] = {}
    for position, name in enumerate(written, 1):
        if not name or name in names:
            name = f"{name or 'column'}_{position}"
            while name in taken:
                name += "_"
            taken.add(name)
        names[name] = None
    return list(names)


def _table(rows: list[bytes], dialect: Dialect, names: list[str], wanted: list[str]) -> pa.Table:
    text = b"".join([b"\n", *rows])  # pyarrow would drop a byte order mark at the very start.
    return csv.read_csv(
        pa.BufferReader(text),
        csv.ReadOptions(column_names=names, use_threads=False, block_size=len(text) + 1),
        csv.ParseOptions(delimiter=dialect.block_delimiter.decode(), newlines_in_values=True),
        csv.ConvertOptions(
            column_types=dict.fromkeys(wanted, pa.string()),
            include_columns=wanted,
            null_values=[NULL],
            strings_can_be_null=True,
        ),
    )
