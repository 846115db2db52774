"""The options for reading an input. This module loads no Arrow, since the command line's flags come from it."""

import codecs
import fnmatch
from typing import TypedDict

import msgspec

from ...params import checks

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
_ESCAPES = {"backslash": "\\", "\\": "\\", "quote": '"', '"': '"'}


class ReadArguments(TypedDict, total=False):
    """The keyword arguments that say how the input is read. `ReadOptions` documents each."""

    input_exclude: str | list[str] | None
    input_version: int | None
    input_encoding: str | None
    csv_delimiter: str | None
    csv_skip_lines: int | dict[str, int] | None
    csv_header: bool | None
    csv_quotes: bool | None
    csv_escape: str | None
    sheet: str | None
    skip_scanned_pages: bool | None


class ReadOptions(msgspec.Struct, kw_only=True, omit_defaults=True):
    input_exclude: list[str] | None = None
    """A glob, such as `_*` or `*.md`. Files and folders of the input with such a name are left out."""
    input_version: int | None = None
    """The version of a Delta table, or the snapshot id of an Iceberg table. The default is the latest."""
    input_encoding: str | None = None
    """The encoding of CSV and text files, such as cp1252. The default is UTF-8. A byte order mark overrides it."""
    csv_delimiter: str | None = None
    """The character between cells, or `tab`. By default it is detected from the header."""
    csv_skip_lines: int | dict[str, int] | None = None
    """How many lines to skip above the header. By default the header is the first line with the job's columns."""
    csv_header: bool | None = None
    """Whether the first row names the columns, as by default. Otherwise they are column_1, column_2..."""
    csv_quotes: bool | None = None
    """Whether double quotes enclose cells, as by default. Otherwise they are text, and each line is a row."""
    csv_escape: str | None = None
    """How a quote is escaped inside quotes: by another `quote`, the default, or a `backslash`, as in Spark."""
    sheet: str | None = None
    """The workbook sheet to read. It is needed only if several sheets have the job's columns."""
    skip_scanned_pages: bool | None = None
    """Whether a PDF with some scanned pages runs on the text of its other pages. By default its row fails."""

    def __post_init__(self) -> None:
        if self.input_encoding is not None:
            self.input_encoding = _encoding(self.input_encoding)
        if self.csv_delimiter is not None:
            self.csv_delimiter = _delimiter(self.csv_delimiter)
        if self.csv_escape is not None:
            if not isinstance(self.csv_escape, str) or self.csv_escape.lower() not in _ESCAPES:
                checks.refuse("csv_escape", "backslash or quote", self.csv_escape)
            self.csv_escape = _ESCAPES[self.csv_escape.lower()]
        if isinstance(by_file := self.csv_skip_lines, dict):
            self.csv_skip_lines = {name: checks.integer("csv_skip_lines", by_file[name], 0) for name in by_file}
        else:
            self.csv_skip_lines = checks.optional_integer("csv_skip_lines", by_file, 0)
        if self.sheet is not None and not isinstance(self.sheet, str):
            checks.refuse("sheet", "the name of a sheet", self.sheet)
        self.input_version = checks.optional_integer("input_version", self.input_version, 0)
        if self.input_exclude is not None:
            self.input_exclude = checks.strings("input_exclude", self.input_exclude)
            if any("/" in glob for glob in self.input_exclude):
                checks.refuse("input_exclude", "globs for single names, with no slash", self.input_exclude)
        for field in ("csv_header", "csv_quotes", "skip_scanned_pages"):
            if getattr(self, field) is not None:
                setattr(self, field, checks.flag(field, getattr(self, field)))

    def skipped_lines(self, name: str) -> int | None:
        """Return `csv_skip_lines` for the file `name`. The option may be a dict keyed by the files' relative paths."""
        return self.csv_skip_lines.get(name) if isinstance(self.csv_skip_lines, dict) else self.csv_skip_lines

    def excludes(self, name: str) -> bool:
        """Return whether `input_exclude` leaves out the file at this path under the input's folder."""
        parts, globs = name.lower().split("/"), self.input_exclude or ()
        return any(fnmatch.fnmatchcase(part, glob.lower()) for glob in globs for part in parts)

    @property
    def encoding(self) -> str:
        return self.input_encoding or "utf-8"

    def undecodable(self, where: str) -> str:
        return (
            f"{where} is not {self.encoding.upper()} text; save the file as UTF-8, or name its encoding with "
            "input_encoding (--input-encoding), such as cp1252 for Excel's CSV, or utf-16-le"
        )


def _encoding(name: str) -> str:
    try:
        "".encode(name)  # It refuses codecs that are not for text, such as base64.
        return codecs.lookup(name).name
    except (LookupError, TypeError, ValueError):
        checks.refuse("input_encoding", "the name of an encoding, such as cp1252", name)


def _delimiter(given: object) -> str:
    delimiter = _DELIMITER_NAMES.get(given.lower(), given) if isinstance(given, str) else ""
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter.isalnum() or delimiter in '"\r\n\0':
        checks.refuse("csv_delimiter", "one ASCII sign, such as ; or |, or the word tab", given)
    return delimiter
