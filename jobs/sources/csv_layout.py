"""What a CSV file's first lines show: its delimiter and its header. Where they leave a doubt, an option settles it."""

import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from ...params.errors import InputError
from .csv_rows import READ_CHARACTERS, Cursor, Dialect, Row
from .options import ReadOptions

MAX_COLUMNS = 16_384
SAMPLE_ROWS = 64
MAX_TITLE_ROWS = 20
DELIMITERS = {b",": "commas", b";": "semicolons", b"\t": "tabs", b"|": "bars"}
SKIP_LINES = "csv_skip_lines (--csv-skip-lines)"

_EXCEL_HINT = re.compile(r'"?sep=([ -/:-@|\t^~])"?[,;]*[\r\n]', re.IGNORECASE)
_NUMBER = re.compile(rb"\s*[-+]?\d[\d.,]*\s*")


class Layout(NamedTuple):
    dialect: Dialect
    skipped_lines: int
    """Above the header, or above the first row if there is none."""
    names: list[str]
    """As the header has them, without the spaces around them. Any may be empty or repeated."""
    warnings: list[str]


class _Reading(NamedTuple):
    """The first lines, as one delimiter cuts them. Blank rows are left out."""

    delimiter: bytes | None
    title: list[Row]
    header: Row
    body: list[Row]

    @property
    def width(self) -> int:
        return len(self.header.cells)

    @property
    def agreement(self) -> float:
        """The share of the table's rows that are as wide as its header."""
        return (1 + sum(len(row.cells) == self.width for row in self.body)) / (1 + len(self.body))

    @property
    def has_bare_title(self) -> bool:
        """A spreadsheet pads a title with delimiters, and people leave a line free below it. This one has neither."""
        return bool(self.title) and len(self.title[-1].cells) == 1 and self.title[-1].line + 1 == self.header.line


def layout_of(head: str, options: ReadOptions) -> Layout | None:
    """From the start of a file's text. None if that has no row."""
    skipped = options.csv_skip_lines or 0
    given = options.csv_delimiter
    if hint := _EXCEL_HINT.match(head):
        given, skipped = given or hint[1], max(1, skipped)
    quotes = options.csv_quotes is not False
    whole_lines = _sample(head, skipped, Dialect(None, quotes))
    if not (first := next((row for row in whole_lines if row.filled), None)):
        if skipped > bool(hint) or len(head) >= READ_CHARACTERS:
            raise InputError(f"no row follows its first {skipped} lines" if skipped else "it starts with no row")
        return None
    _require_table(first, options)
    delimiters = [given.encode()] if given else [each for each in DELIMITERS if each.decode() in head]
    samples = {each: _sample(head, skipped, Dialect(each, quotes, is_spaced=each != b" ")) for each in delimiters}
    if not all(any(row.filled for row in rows) for rows in samples.values()):
        return None  # It has only delimiters.
    readings = [_reading(delimiter, rows, options) for delimiter, rows in samples.items()]
    reading = _likeliest([each for each in readings if each.width > 1 and (given or _is_plausible(each, options))])
    if reading is None:
        reading = _reading(None, whole_lines, options)
    if reading.width > MAX_COLUMNS:
        raise InputError(f"it has {reading.width:,} columns, and the limit is {MAX_COLUMNS:,}")
    dialect = Dialect(reading.delimiter, quotes, reading.header.is_spaced and reading.delimiter != b"\t")
    if options.csv_header is False:
        return Layout(dialect, skipped, [""] * reading.width, [])
    if options.csv_skip_lines is None:
        _require_plain_header(reading)
    names = [cell.decode().strip() for cell in reading.header.cells]
    return Layout(dialect, reading.header.line - 1, names, list(_warnings(reading)))


def _sample(head: str, skipped: int, dialect: Dialect) -> list[Row]:
    cursor = Cursor(io.StringIO(head, newline="").read)
    cursor.skip_lines(skipped)
    rows = iter(lambda: cursor.row(dialect), None)
    sample = list(itertools.islice(itertools.dropwhile(lambda row: not row.filled, rows), SAMPLE_ROWS))
    if len(head) >= READ_CHARACTERS - 1:  # It may end inside a row.
        sample[1:] = itertools.takewhile(lambda row: not row.is_unclosed, sample[1:-1])
    return sample


def _require_table(first: Row, options: ReadOptions) -> None:
    text = first.cells[0]
    if text.startswith((b"```", b"~~~")):
        raise InputError(f"line {first.line} is a Markdown fence; remove it, and the one below the rows")
    if b"\0" in text and options.csv_header is not False:  # As in UTF-16 without a byte order mark.
        raise InputError(options.undecodable(f"line {first.line}"))


def _reading(delimiter: bytes | None, sample: list[Row], options: ReadOptions) -> _Reading:
    rows = [row for row in sample if row.filled]
    if options.csv_header is False:  # The first of the commonest width stands in for a header.
        [(width, _)] = Counter(len(row.cells) for row in rows).most_common(1)
        like = next(row for row in rows if len(row.cells) == width)
        return _Reading(delimiter, [], like, [row for row in rows if row is not like])
    header = 0
    if options.csv_skip_lines is None:
        after_gap = {row.line for above, row in itertools.pairwise(sample) if not above.filled}
        header = _header_below_title(rows, after_gap)
    reading = _Reading(delimiter, rows[:header], rows[header], rows[header + 1 :])
    if header and not reading.body and len(rows[0].cells) == reading.width:  # One column, and a note beside its end.
        return _Reading(delimiter, [], rows[0], rows[1:])
    return reading


def _header_below_title(rows: list[Row], after_gap: set[int]) -> int:
    """A title has one cell in each row, or a blank row parts it from a wider table."""
    if rows[0].filled == [1] and len(rows[0].cells) == 2:  # pandas' index and one column.
        return 0
    sizes = [len(row.filled) for row in rows]
    header = 0
    for position in range(1, min(len(rows), MAX_TITLE_ROWS + 1)):
        widest, row = max(sizes[:position]), rows[position]
        if widest == 1 < sizes[position]:
            header = position
        elif row.line in after_gap and widest < sizes[position] and not any(map(_NUMBER.fullmatch, row.cells[:1])):
            below = rows[position + 1 :]
            if 2 * sum(len(other.cells) == len(row.cells) for other in below) > len(below):
                return position
    return header


def _is_plausible(reading: _Reading, options: ReadOptions) -> bool:
    """Against a file of one column, whose lines are prose with commas in it."""
    if options.csv_header is False:
        return reading.agreement >= 0.8
    if reading.has_bare_title:
        return bool(reading.body) and reading.agreement >= 0.9 and not reading.header.is_spaced
    return not reading.title or (bool(reading.body) and reading.agreement > 0.5 and not reading.header.is_spaced)


def _likeliest(readings: list[_Reading]) -> _Reading | None:
    def rank(reading: _Reading) -> tuple[bool, bool, bool, float, bool]:
        is_tab = reading.delimiter == b"\t"  # Tabs are rarely text.
        quotes_fit = not reading.header.has_bare_quote
        return reading.agreement > 0.5, not reading.has_bare_title, quotes_fit, reading.agreement, is_tab

    ranked = sorted(readings, key=rank, reverse=True)
    if len(ranked) > 1 and rank(ranked[0]) == rank(ranked[1]):
        first, second = (DELIMITERS[reading.delimiter or b""] for reading in ranked[:2])
        raise InputError(
            f"either {first} or {second} could separate its cells; name one with csv_delimiter (--csv-delimiter)"
        )
    return ranked[0] if ranked else None


def _require_plain_header(reading: _Reading) -> None:
    header, body = reading.header, reading.body

    def doubt(cause: str, other: Row) -> InputError:
        return InputError(
            f"{cause}; set {SKIP_LINES} to {other.line - 1} if line {other.line} is the header, "
            f"or to {header.line - 1} if line {header.line} is"
        )

    if wider := [row for row in body if row.filled[-1] >= reading.width]:
        [(width, count)] = Counter(len(row.cells) for row in wider).most_common(1)
        if count >= max(2, 0.75 * len(body)):
            first = next(row for row in wider if len(row.cells) == width)
            raise doubt(f"line {header.line} has {reading.width} cells, and most rows have {width}", first)
    for row in body[:MAX_TITLE_ROWS]:
        if unnamed := set(row.filled) - {0, *header.filled}:
            has_names = len(row.filled) >= row.filled[-1] and not any(map(_NUMBER.fullmatch, row.cells))
            is_a_margin_note = len(unnamed) == 1 and min(unnamed) > header.filled[-1]
            if has_names and row.filled[-1] < reading.width and not is_a_margin_note:
                raise doubt(f"line {header.line} names only {len(header.filled)} of its {reading.width} columns", row)
            break


def _warnings(reading: _Reading) -> Iterator[str]:
    header, body = reading.header, reading.body
    if reading.title:
        yield f"line {header.line} is taken as the header, and what is above it as a title; {SKIP_LINES} changes that"
    if _NUMBER.fullmatch(header.cells[0]):
        yield (
            f"line {header.line} is taken as the header, though it starts with a number; "
            "if it is a row, set csv_header to false (--no-csv-header)"
        )
    if len(body) > 2 and not body[0].cells[0].strip() and not any(re.search(rb"\d", cell) for cell in body[0].cells):
        for column in body[0].filled:
            if all(_NUMBER.fullmatch(b"".join(row.cells[column : column + 1])) for row in body[1:]):
                yield f"line {body[0].line} looks like units, and is run like any row; delete it if it is not data"
                return
