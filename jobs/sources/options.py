"""How files of text are read, where they do not say so themselves. It loads no Arrow, since the flags come from it."""

import codecs
from typing import TypedDict

import msgspec

from ...params import checks

_DELIMITER_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}


class ReadArguments(TypedDict, total=False):
    """The keyword arguments that say how the input is read. `ReadOptions` documents each."""

    input_encoding: str | None
    csv_delimiter: str | None
    csv_skip_lines: int | None
    csv_header: bool | None
    csv_quotes: bool | None


class ReadOptions(msgspec.Struct, kw_only=True, omit_defaults=True):
    input_encoding: str | None = None
    """The encoding of CSV and text files, such as cp1252 or utf-16. The default is UTF-8."""
    csv_delimiter: str | None = None
    """The character between cells, or `tab`. By default a file's first lines show it."""
    csv_skip_lines: int | None = None
    """How many lines stand above the header. By default a title is skipped."""
    csv_header: bool | None = None
    """Whether the first row names the columns, as by default. Otherwise they are column_1, column_2..."""
    csv_quotes: bool | None = None
    """Whether double quotes enclose cells, as by default. Otherwise they are text, and each line is a row."""

    def __post_init__(self) -> None:
        if self.input_encoding is not None:
            self.input_encoding = _encoding(self.input_encoding)
        if self.csv_delimiter is not None:
            self.csv_delimiter = _delimiter(self.csv_delimiter)
        self.csv_skip_lines = checks.optional_integer("csv_skip_lines", self.csv_skip_lines, 0)
        for field in ("csv_header", "csv_quotes"):
            if getattr(self, field) is not None:
                setattr(self, field, checks.flag(field, getattr(self, field)))

    @property
    def encoding(self) -> str:
        return self.input_encoding or "utf-8"

    def undecodable(self, where: str) -> str:
        return (
            f"{where} is not {self.encoding.upper()} text; save the file as UTF-8, or name its encoding with "
            "input_encoding (--input-encoding), such as cp1252 for Excel's CSV or utf-16 for its Unicode Text"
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
