"""Cuts CSV text into rows, and mends those that pyarrow would drop or misread.

pyarrow skips a row of another width without its line, takes the quotes out of `"Hi" she said`, and lets one stray
quote swallow the rest of a file. So it gets only blocks of rows that are sound by RFC 4180.
"""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from ...params.errors import InputError
from .base import BATCH_BYTES, BATCH_ROWS

MAX_ROW_BYTES = 64 * 2**20
MAX_CELLS = 2**20
"""Of a row. The last holds the rest, since a list of empty cells is many times the size of its text."""
READ_CHARACTERS = 2**20

NULL = b"\xff"
"""In a block, a cell that its row lacks. No UTF-8 has this byte, nor the next."""
_NO_DELIMITER = b"\xfe"

_END = rb"(?:\r\n|\n|\r(?=[^\n]))"  # A last \r may be half of a line end.
_QUOTED = rb'"(?:[^"]++|"")*+"'
_LINE = re.compile(rb"[^\r\n]*+" + _END)


class Dialect(NamedTuple):
    delimiter: bytes | None
    """None in a file of one column, whose lines are whole cells."""
    quotes: bool
    is_spaced: bool = False
    """Spaces after a delimiter belong to it, as in `id, name`."""

    @property
    def block_delimiter(self) -> bytes:
        return self.delimiter or b","


class Row(NamedTuple):
    line: int
    cells: list[bytes]
    is_spaced: bool
    """A space follows each delimiter that a cell follows."""
    has_bare_quote: bool
    """A cell has a quote that does not enclose it."""
    is_unclosed: bool
    """A cell starts with a quote that nothing closes."""
    has_quoted_cell: bool

    @property
    def filled(self) -> list[int]:
        """The positions of the cells that are not blank."""
        return [position for position, cell in enumerate(self.cells) if cell.strip()]


class _Patterns(NamedTuple):
    quoted: re.Pattern[bytes]
    plain: re.Pattern[bytes]
    gap: re.Pattern[bytes]
    after_cell: re.Pattern[bytes]


class Cursor:
    """A position in a text, of which it holds little more than the next row."""

    def __init__(self, read: Callable[[int], str]) -> None:
        self._read = read
        self._data, self._position, self._is_whole = b"", 0, False
        self._line, self._counted = 1, 0
        self._read_more()
        self._data = self._data.removeprefix("\ufeff".encode())

    @property
    def head(self) -> str:
        """The start of the text, before anything is read."""
        return self._data.decode()

    @property
    def line(self) -> int:
        self._line += _line_ends(self._data[self._counted : self._position])
        self._counted = self._position
        return self._line

    def skip_lines(self, count: int) -> None:
        while count:
            if match := _LINE.match(self._data, self._position):
                self._position, count = match.end(), count - 1
            elif not self._read_more():
                return

    def sound_row(self, pattern: re.Pattern[bytes]) -> bytes | None:
        if match := pattern.match(self._data, self._position):
            self._position = match.end()
            return match[0]
        return None

    def row(self, dialect: Dialect) -> Row | None:
        """The next row, whatever it is like. None at the end."""
        while (row := self._buffered_row(dialect)) is None and self._read_more():
            pass
        return row

    def _buffered_row(self, dialect: Dialect) -> Row | None:
        data, position, patterns = self._data, self._position, _patterns(dialect)
        cells: list[bytes] = []
        spaced = unspaced = bare = unclosed = has_quoted = False
        while True:
            start = position
            if cells and dialect.is_spaced and (gap := patterns.gap.match(data, position)):
                position, spaced = gap.end(), True
            opens = dialect.quotes and data.startswith(b'"', position)
            quoted = patterns.quoted.match(data, position) if opens else None
            if opens and not self._is_whole and (quoted is None or quoted.end() >= len(data) - 1):
                return None
            if quoted and (end := patterns.after_cell.match(data, quoted.end())):
                cell, has_quoted = quoted[1][1:-1].replace(b'""', b'"'), True
            else:
                plain = (patterns.plain if len(cells) < MAX_CELLS else _REST_OF_LINE).match(data, position)
                assert plain is not None
                if not (end := patterns.after_cell.match(data, plain.end())):
                    return None
                cell = plain[0]
                bare |= b'"' in cell
                unclosed |= opens and cell.count(b'"') % 2 == 1
            unspaced |= bool(cells and cell) and start == position
            cells.append(cell)
            position = end.end()
            if end["delimiter"] is None:
                row = Row(self.line, cells, spaced and not unspaced, bare, unclosed, has_quoted)
                self._position = position
                return row

    def _read_more(self) -> bool:
        if self._is_whole:
            return False
        line, rest = self.line, self._data[self._position :]
        if len(rest) > MAX_ROW_BYTES:
            raise InputError(
                f"the row at line {line:,} is longer than the limit of {MAX_ROW_BYTES // 2**20} MiB; if a quote "
                "in it is only text, set csv_quotes to false (--no-csv-quotes)"
            )
        # As much again each time, so that a long row is matched only a few times.
        text = self._read(max(READ_CHARACTERS, min(len(rest), MAX_ROW_BYTES // 4)))
        try:
            more = text.encode()
        except UnicodeEncodeError as error:  # The reader has escaped a byte that it could not decode.
            raise Undecodable(line + _line_ends(rest + text[: error.start].encode())) from None
        self._data, self._position, self._counted, self._is_whole = rest + (more or b"\n"), 0, 0, not more
        return True


class Undecodable(Exception):
    """Its argument is the line."""


_REST_OF_LINE = re.compile(rb"[^\r\n]*+")


def blocks(
    cursor: Cursor, dialect: Dialect, width: int, on_odd_row: Callable[[int, Row], None] | None = None
) -> Iterator[list[bytes]]:
    """The rows that are not blank, each spelled with `width` cells. One that was not sound is reported by position."""
    sound = _sound_row(dialect, width)
    rows: list[bytes] = []
    size = position = 0
    while True:
        if (text := cursor.sound_row(sound)) is None:
            if (row := cursor.row(dialect)) is None:
                break
            if not row.filled:
                continue
            if on_odd_row:
                on_odd_row(position, row)
            text = _mended(row, dialect.block_delimiter, width)
        rows.append(text)
        size, position = size + len(text), position + 1
        if len(rows) == BATCH_ROWS or size >= BATCH_BYTES:
            yield rows
            rows, size = [], 0
    if rows:
        yield rows


def _mended(row: Row, delimiter: bytes, width: int) -> bytes:
    """Nothing is lost: the last cell of a row that is too long holds the rest of it."""
    cells = row.cells[: max(width, row.filled[-1] + 1)]
    if len(cells) > width:
        cells[width - 1 :] = [delimiter.join(cells[width - 1 :])]
    quoted = [b'"%s"' % cell.replace(b'"', b'""') for cell in cells]
    return delimiter.join(quoted + [NULL] * (width - len(cells))) + b"\n"


@lru_cache(maxsize=64)
def _patterns(dialect: Dialect) -> _Patterns:
    delimiter = re.escape(dialect.delimiter or _NO_DELIMITER)
    spaces = b"" if dialect.delimiter == b" " else b" *+"
    return _Patterns(
        quoted=re.compile(rb"(%s)%s" % (_QUOTED, spaces)),
        plain=re.compile(rb"[^%s\r\n]*+" % delimiter),
        gap=re.compile(rb" ++"),
        after_cell=re.compile(rb"(?P<delimiter>%s)|%s" % (delimiter, _END)),
    )


def _sound_row(dialect: Dialect, width: int) -> re.Pattern[bytes]:
    delimiter = re.escape(dialect.block_delimiter)
    cell = rb'(?>%s[^%s"\r\n]*+)' % (_QUOTED + b"|" if dialect.quotes else b"", delimiter)
    may_be_blank = rb'[%s" \t\v\f]*+[\r\n]' % delimiter
    separator = delimiter + b"(?! )" * dialect.is_spaced
    return re.compile(rb"(?!%s)%s(?:%s%s){%d}+%s" % (may_be_blank, cell, separator, cell, width - 1, _END))


def _line_ends(text: bytes) -> int:
    return text.count(b"\n") + text.count(b"\r") - text.count(b"\r\n")
