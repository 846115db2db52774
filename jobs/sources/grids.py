"""Reading logic shared by CSV files and workbooks, which have a header among the first rows and text cells."""

import logging
import re
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

import pyarrow as pa

from ...params.errors import InputError
from ...params.spelling import suggestion
from .base import BATCH_BYTES, BATCH_ROWS, Format, blaming

logger = logging.getLogger("rayform")

HEADER_LINES = 20
"""How many non-blank lines at the start of a file are searched for the header."""
MAX_COLUMNS = 16_384
MAX_FAULTS = 100_000
MAX_WARNINGS = 10
SKIP_LINES = "csv_skip_lines (--csv-skip-lines)"

_TOTAL = re.compile(r"\W*(grand )?(totals?|totaal|totale|sum|summe|gesamt)[: ]*", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]
    fault: str | None = None


class Header(NamedTuple):
    line: int
    """The header's line number. In a file without a header, this is the line of the first row."""
    names: list[str]
    """The column names as written, with outer spaces stripped. They may be empty or repeated."""
    key: str
    """The CSV delimiter, or the name of the workbook's sheet, with which the header was found."""
    is_spaced: bool = False
    """Whether the spaces after a delimiter belong to it, as in `id, name`."""


class Grid(Format):
    """The base class of CSV files and workbooks: rows of text cells under a header. A scan reads and counts all
    rows.
    """

    empty_is_null: ClassVar[bool] = False

    @abstractmethod
    def header(self, name: str, path: str) -> Header | None:
        """Find a file's header, or return None if the file is blank."""

    @abstractmethod
    def rows(self, path: str, header: Header) -> Iterator[Row]:
        """Yield the rows below the header that have any text, with no more cells than the header."""

    def needed_in(self, rows: Iterable[Row]) -> list[str]:
        """Return the column names that the header must contain, given a file's first rows.

        A name with a quote or a colon counts only if some cell has it. So a template's `{"a": 1}` stays literal text,
        while `{Q1: why?}` can name a column.
        """
        present = {_fold(cell) for row in rows for cell in row.cells}
        return [name for name in self.columns.needed if _fold(name) in present or not re.search("[\"':]", name)]

    def scan(self, paths: Mapping[str, str]) -> tuple[list[int], pa.Schema]:
        self._files: dict[str, tuple[Header, dict[str, int]]] = {}
        counts, warnings = [], []
        for name, path in paths.items():
            with blaming(path, self.name):
                header = self.header(name, path)
                count, notes = self._scan(name, path, header) if header else (0, ["there is no header and no row"])
            counts.append(count)
            warnings += [f"in {name}, {note}" for note in notes]
        kept = {name: self._files[path][1] for name, path in paths.items() if path in self._files}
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
        header, columns = self._files[path]
        batch: list[Sequence[str | None]] = []
        size = 0
        for row in self.rows(path, header):
            cells = [cell or None for cell in row.cells] if self.empty_is_null else row.cells
            batch.append([*cells, *[None] * (len(header.names) - len(cells))])
            size += sum(map(len, row.cells)) + len(header.names)
            if len(batch) == BATCH_ROWS or size >= BATCH_BYTES:
                yield _table(batch, columns)
                batch, size = [], 0
        if batch:
            yield _table(batch, columns)

    def _scan(self, name: str, path: str, header: Header) -> tuple[int, list[str]]:
        """Record a file's columns and bad rows, and return its row count and any warnings."""
        if (width := len(header.names)) > MAX_COLUMNS:
            raise InputError(f"it has {width:,} columns, and the limit is {MAX_COLUMNS:,}")
        has_header = self.options.csv_header is not False
        empty = {place for place, written in enumerate(header.names) if has_header and not written}
        notes: dict[str, str] = {}
        count, row = 0, Row(0, [""])
        for count, row in enumerate(self.rows(path, header), 1):
            if row.fault:
                self.faults[path, count - 1] = fault = f"line {row.line:,} of {name} {row.fault}"
                notes.setdefault("fault", f"some rows will fail: line {row.line:,} {row.fault}")
                if len(self.faults) > MAX_FAULTS:
                    raise InputError(f"more than {MAX_FAULTS:,} of the input's rows are broken: {fault}")
            elif len(row.cells) < width:
                notes.setdefault("short", f"cells are missing, first at line {row.line:,}; they are null")
            elif width > 1 and row.cells[1:] == header.names[1:] and any(row.cells[1:]):
                notes.setdefault("header", f"the header comes again at line {row.line:,}, and runs like any other row")
            if empty:
                empty = {place for place in empty if not "".join(row.cells[place : place + 1]).strip()}
        if count > 1 < width and _TOTAL.fullmatch(row.cells[0]):
            notes["total"] = "the last row looks like totals, and runs like any other; delete it if it is not data"
        names = _column_names(header.names, self.columns.needed)
        if repeated := [new for old, new in zip(header.names, names, strict=True) if old and _fold(old) != _fold(new)]:
            notes["name"] = f"the header repeats a name, so a later column is named {repeated[0]!r}"
        self._files[path] = header, {column: place for place, column in enumerate(names) if place not in empty}
        return count, list(notes.values())


def is_filled(text: str) -> bool:
    return bool(text.strip(" \t\r\n\v\f"))


def filled_cells(row: Row) -> int:
    return sum(map(is_filled, row.cells))


def header_among(rows: Iterable[Row], needed: Collection[str]) -> Row | None:
    """Return the first row that holds all the needed names, apart from letter case and outer spaces."""
    wanted = set(map(_fold, needed))
    for row in rows:
        if wanted <= set(map(_fold, _column_names([cell.strip() for cell in row.cells[: MAX_COLUMNS + 1]], ()))):
            return row
    return None


def require_title(path: str, rows: Sequence[Row], header: Row) -> None:
    """Warn that the rows above the header are left out, or raise an InputError if they may be data."""
    above = [row for row in rows if row.line < header.line]
    if wide := next((row for row in above if filled_cells(row) >= max(2, filled_cells(header))), None):
        raise InputError(
            f"line {header.line} has the job's columns, but line {wide.line} above it is as full as a row; "
            f"set {SKIP_LINES} to {header.line - 1} to leave out the lines above the header"
        )
    if above:
        logger.warning("in %s, line %d is taken as the header, and what is above it as a title", path, header.line)


def require_no_namesake(rows: Sequence[Row], header: Row, needed: Collection[str]) -> None:
    """Raise an InputError if the header may be a title that matches a column name, as in `Review` over `id,review`."""
    below = header_among([row for row in rows if row.line > header.line][:1], needed)
    if needed and below and filled_cells(header) == 1 < filled_cells(below):
        raise InputError(
            f"lines {header.line} and {below.line} both have the job's columns; set {SKIP_LINES} to "
            f"{below.line - 1} if line {below.line} is the header, or to {header.line - 1} if line {header.line} is"
        )


def no_header(lines: Sequence[str], rows: Iterable[Row], needed: Collection[str], advice: str) -> InputError:
    """Build the error for a file in which no header was found. It shows the first lines and the closest names."""
    wanted = set(map(_fold, needed))
    rows = sorted(rows, key=lambda row: (-len(wanted.intersection(map(_fold, row.cells))), row.line, -len(row.cells)))
    name = next(name for name in needed if header_among(rows[:1], [name]) is None)
    cells = [{cell.strip()[:80]: None for cell in row.cells[:MAX_COLUMNS] if is_filled(cell)} for row in rows]
    hints = [suggestion(name, each) for each in cells]
    nearest = next((hint for hint in hints if hint.startswith("did you mean")), hints[0])
    start = "".join(f"\n  {line.rstrip()!r:.100}" for line in lines[:3])
    return InputError(
        f"none of its first {HEADER_LINES} lines is a header with {', '.join(map(repr, needed))}: "
        f"no column is named {name!r}; {nearest}\n{advice}. It starts with:{start}"
    )


def _fold(name: str) -> str:
    return name.strip().casefold()


def _column_names(written: Sequence[str], needed: Collection[str]) -> list[str]:
    """Return unique column names. An empty or repeated name gets its position as a suffix.

    A name that matches one in `needed`, ignoring case, takes that spelling.
    """
    spellings = {_fold(name): name for name in reversed(list(needed)) if name not in written}
    written = [name if name in needed else spellings.pop(_fold(name), name) for name in written]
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


def _table(rows: Sequence[Sequence[str | None]], columns: Mapping[str, int]) -> pa.Table:
    cells = list(zip(*rows, strict=True))
    return pa.table({name: pa.array(cells[place], pa.string()) for name, place in columns.items()})
