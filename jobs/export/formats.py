"""The export writers for .xlsx, .csv and .jsonl. Text never runs as a formula, and no value is cut or rounded."""

import csv
import datetime
import functools
import io
import math
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

import msgspec
import xlsxwriter

from ...params.errors import InputError

Rows = Iterable[Sequence[Any]]

EXCEL_ROWS = 1_048_575  # Below the header.
EXCEL_COLUMNS = 16_384
EXCEL_CHARACTERS = 32_767
EXCEL_DIGITS = 15
EXCEL_FIRST_DAY = datetime.date(1900, 3, 1)  # Excel wrongly treats 1900 as a leap year.

_JSON = msgspec.json.Encoder(decimal_format="number", enc_hook=str)
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00]*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_NUMBER = re.compile(r"[+-]?(\d[\d.,]*|\.\d+)([eE][+-]?\d+)?")


def write_jsonl(file: IO[bytes], names: list[str], rows: Rows) -> None:
    for row in rows:
        file.write(_JSON.encode(dict(zip(names, row, strict=True))) + b"\n")


def write_csv(file: IO[bytes], names: list[str], rows: Rows) -> None:
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # Excel needs the byte order mark to read UTF-8.
    writer = csv.writer(text)
    writer.writerow(map(_csv_cell, names))
    writer.writerows(map(_csv_cell, row) for row in rows)
    text.detach()


def write_xlsx(file: IO[bytes], names: list[str], rows: Rows) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "export.xlsx")
        with xlsxwriter.Workbook(path, {"constant_memory": True, "tmpdir": folder, "use_zip64": True}) as workbook:
            _fill(workbook, names, rows)
        with path.open("rb") as finished:
            shutil.copyfileobj(finished, file)


WRITERS: dict[str, Callable[[IO[bytes], list[str], Rows], None]] = {
    ".xlsx": write_xlsx,
    ".csv": write_csv,
    ".jsonl": write_jsonl,
}


def require_fit_for_excel(rows: int, columns: int) -> None:
    if rows > EXCEL_ROWS:
        raise InputError(f"there are {rows:,} rows, and Excel holds {EXCEL_ROWS:,}; export to .csv or .jsonl")
    if columns > EXCEL_COLUMNS:
        raise InputError(f"there are {columns:,} columns, and Excel holds {EXCEL_COLUMNS:,}; pick some with --columns")


def _fill(workbook: Any, names: list[str], rows: Rows) -> None:
    sheet, bold = workbook.add_worksheet("rows"), workbook.add_format({"bold": True})
    shown_as = functools.cache(lambda pattern: workbook.add_format({"num_format": pattern}))
    sheet.freeze_panes(1, 0)
    sheet.set_column(0, len(names) - 1, 20)
    for column, name in enumerate(names):
        sheet.write_string(0, column, name, bold)
    for line, row in enumerate(rows, 1):
        for column, value in enumerate(row):
            if isinstance(value, bool):
                sheet.write_boolean(line, column, value)
            elif _is_excel_number(value):
                places = len(_text(value).partition(".")[2]) if isinstance(value, Decimal) else 0
                style = shown_as("0." + "0" * places) if 0 < places <= EXCEL_DIGITS else None
                sheet.write_number(line, column, float(value), style)
            elif _is_excel_date(value):
                time = " hh:mm:ss" * isinstance(value, datetime.datetime)
                sheet.write_datetime(line, column, value, shown_as(f"yyyy-mm-dd{time}"))
            elif text := _text(value):
                if (length := len(text.encode("utf-16-le")) // 2) > EXCEL_CHARACTERS:
                    raise InputError(
                        f"{names[column]!r} has {length:,} characters in row {line:,}, and a cell in Excel holds "
                        f"{EXCEL_CHARACTERS:,}; leave that column out with --columns, or export to .csv or .jsonl"
                    )
                sheet.write_string(line, column, text)


def _is_excel_number(value: Any) -> bool:
    """Return whether Excel can store a value as a number exactly. Longer numbers, such as ids, are written as text."""
    if isinstance(value, int | Decimal):
        return abs(value) < 10**EXCEL_DIGITS and Decimal(f"{value:.{EXCEL_DIGITS}g}") == value
    return isinstance(value, float) and math.isfinite(value)


def _is_excel_date(value: Any) -> bool:
    if isinstance(value, datetime.datetime):
        return value.tzinfo is None and value.date() >= EXCEL_FIRST_DAY
    return isinstance(value, datetime.date) and value >= EXCEL_FIRST_DAY


def _csv_cell(value: Any) -> str:
    text = _text(value)
    is_number = isinstance(value, int | float | Decimal) or _NUMBER.fullmatch(text)
    return f"'{text}" if _FORMULA.match(text) and not is_number else text


def _text(value: Any) -> str:
    """Format a value as JSON does, but without quotes around text. Bytes become base64, and null or NaN is empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, str | float):
        return str(value)
    if isinstance(value, Decimal):
        return f"{value:f}"
    encoded = msgspec.json.format(_JSON.encode(value), indent=0).decode()
    return str(msgspec.json.decode(encoded)) if encoded.startswith('"') else encoded
