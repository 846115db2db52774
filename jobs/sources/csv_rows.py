"""Splits CSV text into rows.

A cell is quoted only if a delimiter or a line end follows its closing quote. Any other quote is text. By contrast,
pyarrow and `csv` take the quotes out of `"Hi" she said`, and let one stray quote swallow the rest of a file.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress

from ...params.errors import InputError
from .grids import Row
from .options import ReadOptions

MAX_ROW_CHARACTERS = 64 * 2**20
MAX_CELLS = 2**20  # A list of empty cells is many times the size of its text.

_SET_QUOTES = "set csv_quotes to false (--no-csv-quotes) if they are all text, or else to true (--csv-quotes)"


class RowSplitter:
    """An iterable that splits numbered CSV lines into rows. It raises InputError if their quoting is ambiguous."""

    def __init__(
        self, lines: Iterator[tuple[int, str]], options: ReadOptions, delimiter: str, width: int, is_spaced: bool
    ) -> None:
        """Pass an empty `delimiter` for a file of one column, and `is_spaced` to skip spaces after each delimiter."""
        self._lines, self._options, self._delimiter, self._width = lines, options, delimiter or "\n", width
        self._unread: list[tuple[int, str]] = []
        self._is_spaced, self._quotes = is_spaced, options.csv_quotes is not False
        # Excel quotes the cells of a TSV file, and most programs never do.
        self._may_be_unquoted = delimiter == "\t" and options.csv_quotes is None
        self._quoted_line = self._bare_line = self._backslash_line = 0
        escapes = options.csv_escape == "\\"
        self._inside = re.compile(r'(?:[^"\\]++|\\[\s\S]|"")*+' if escapes else r'(?:[^"]++|"")*+')
        self._escaped = re.compile(r'\\(["\\])|"(")' if escapes else '"(")()')
        sign = re.escape(self._delimiter)
        self._closing = re.compile(rf'"{" *" * (delimiter != " ")}(?=[{sign}\r\n]|\Z)')
        self._plain, self._spaces = re.compile(rf"[^{sign}\r\n]*"), re.compile(" *")

    def __iter__(self) -> Iterator[Row]:
        delimiter = self._delimiter
        is_standard = delimiter not in "\t\n" and not self._is_spaced
        while numbered := self._next_line():
            number, line = numbered
            if not self._is_spaced and not (self._quotes and '"' in line):
                yield Row(number, line.rstrip("\r\n").split(delimiter, MAX_CELLS))
                continue
            if is_standard and not self._backslash_line and "\\" not in line and len(line) < MAX_CELLS:
                with suppress(csv.Error):  # The strict reader is faster, and agrees on each line that it accepts.
                    yield Row(number, next(csv.reader([line], delimiter=delimiter, strict=True)))
                    continue
            yield self._row(number, line)

    def _next_line(self) -> tuple[int, str] | None:
        return self._unread.pop() if self._unread else next(self._lines, None)

    def _row(self, number: int, line: str) -> Row:
        cells: list[str] = []
        lines, position, fault = [(number, line)], 0, None
        while len(cells) <= MAX_CELLS:
            if cells and self._is_spaced:
                position = _end(self._spaces, line, position)
            opens = self._quotes and line.startswith('"', position)
            if opens and (quoted := self._quoted_cell(lines, position + 1)):
                (cell, position), line, self._quoted_line = quoted, lines[-1][1], number
            else:
                cell = line[position : (position := _end(self._plain, line, position))]
                if '"' in cell and self._quotes:
                    self._bare_line = lines[-1][0]
                if opens and cell.count('"') % 2 and not self._may_be_unquoted:
                    fault = "opens a quote and does not close it; a quote inside quotes is written twice"
            cells.append(cell)
            if line[position : position + 1] in "\r\n":
                self._require_clear_quoting(lines, len(cells))
                return Row(number, cells, fault)
            position += 1
        raise InputError(f"line {number:,} has more than the limit of {MAX_CELLS:,} cells")

    def _quoted_cell(self, lines: list[tuple[int, str]], start: int) -> tuple[str, int] | None:
        """Parse the quoted cell at `start` in the last of `lines`, and append any further lines that it spans.

        Return the cell's text and end position, or None if the quote is not properly closed.
        """
        spanned, size = [lines[-1]], 0
        pieces = [lines[-1][1][start : (end := _end(self._inside, lines[-1][1], start))]]
        while end == len(spanned[-1][1]) and (following := self._next_line()):
            spanned.append(following)
            pieces.append(following[1][: (end := _end(self._inside, following[1], 0))])
            if (size := size + end + 64) > MAX_ROW_CHARACTERS:  # A line costs memory even if it is empty.
                raise InputError(
                    f"the row at line {lines[0][0]:,} is longer than the limit of {MAX_ROW_CHARACTERS // 2**20} MiB; "
                    "if a quote in it is only text, set csv_quotes to false (--no-csv-quotes)"
                )
        text, last = "".join(pieces), spanned[-1][1]
        if self._options.csv_escape is None and '\\"' in text + last[end : end + 1]:
            self._backslash_line = lines[-1][0]
        if closing := self._closing.match(last, end):
            lines += spanned[1:]
            return self._escaped.sub(lambda match: match[1] or match[2], text), closing.end()
        self._unread += reversed(spanned[1:])
        return None

    def _require_clear_quoting(self, lines: list[tuple[int, str]], cells: int) -> None:
        if self._backslash_line and self._bare_line >= self._backslash_line:
            raise InputError(
                f"line {self._backslash_line:,} has a backslash before a quote; set csv_escape (--csv-escape) to "
                "backslash if it escapes the quote, as in Spark's files, or else to quote"
            )
        if self._backslash_line < lines[0][0]:  # A misread escape shows in its own row or in the next.
            self._backslash_line = 0
        if self._may_be_unquoted and self._quoted_line and self._bare_line:
            raise InputError(f"quotes enclose some cells, but are text at line {self._bare_line:,}; {_SET_QUOTES}")
        is_unstated = self._options.csv_quotes is None and self._options.csv_escape is None
        is_suspect = len(lines) > 1 and (self._may_be_unquoted or (is_unstated and cells != self._width))
        if is_suspect and all(line.count(self._delimiter) == self._width - 1 > 0 for _, line in lines):
            raise InputError(f"quotes join lines that each look like a row, from line {lines[0][0]:,}; {_SET_QUOTES}")


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    match = pattern.match(text, start)
    return match.end() if match else start
