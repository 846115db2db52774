"""Converts answers and gold cells to JSON values, normalizes them for comparison, and gives them short labels."""

import datetime
import json
import math
import re
import unicodedata
import zlib
from contextlib import suppress
from decimal import Decimal
from itertools import zip_longest
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from ...actors.grammar.source.spellings import Kind, QuoteSource

LABEL_CHARACTERS = 120

_UNTYPED = pa.null()
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\d[T ]\d")


def json_values(column: pa.Array) -> list[Any]:
    if column.type in (pa.string(), pa.large_string()):
        return list(column.to_pylist())
    return [_json_value(value, column.type) for value in column.to_pylist()]


def _json_value(value: Any, kind: pa.DataType) -> Any:
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        # Widened, a float32's 0.1 would be 0.10000000149011612.
        return None if math.isnan(value) else float(str(np.float32(value))) if kind == pa.float32() else value
    if pa.types.is_struct(kind):
        return {field.name: _json_value(value[field.name], field.type) for field in kind}
    if pa.types.is_map(kind):
        return {str(key): _json_value(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_json_value(item, getattr(kind, "value_type", kind)) for item in value]
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, datetime.datetime) and value.tzinfo is None and value.time() == datetime.time():
        value = value.date()  # pandas has no type for a day.
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def decoded(text: str) -> Any:
    """Parse a text as JSON, or return the text itself if it is not valid JSON."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text


class Unread(str):
    """A gold value that should be a date or a number, but cannot be parsed as one or is ambiguous."""


def aligned(gold: Any, answer: Any, kind: pa.DataType, locale: str | None = None) -> tuple[Any, Any]:
    """Normalize a gold value and an answer of the Arrow type `kind`, so that `==` compares them by value.

    A gold value must normalize the same way whatever the answer is, or one label would count as several.
    """
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    if isinstance(gold, str):
        text = gold.strip()
        if text.casefold() in ("", "null") and not (isinstance(answer, str) and answer.strip() == text):
            gold = None
        elif isinstance(answer, list | dict) or pa.types.is_nested(kind):
            gold = value if isinstance(value := decoded(text), list | dict) else gold
    if is_list and not isinstance(gold, list | None):
        gold = [gold]
    if isinstance(gold, dict):
        if not isinstance(answer, dict):
            return {key: aligned(item, None, _member(kind, key), locale)[0] for key, item in gold.items()}, answer
        # A struct has every key that any row has, so a null is the same as an absent key.
        keys = (key for key in answer | gold if key in answer or gold[key] is not None)
        members = {key: aligned(gold.get(key), answer.get(key), _member(kind, key), locale) for key in keys}
        return {key: pair[0] for key, pair in members.items()}, {key: pair[1] for key, pair in members.items()}
    if isinstance(gold, list):
        given, item_kind = answer if isinstance(answer, list) else [], kind.value_type if is_list else _UNTYPED
        pairs = [aligned(item, other, item_kind, locale) for item, other in zip_longest(gold, given)]
        return [pair[0] for pair in pairs[: len(gold)]], [pair[1] for pair in pairs[: len(given)]] or answer
    # CSV cells and choices are always text, so text is parsed as the other side's type.
    other = gold if isinstance(answer, str | None) else answer
    if pa.types.is_boolean(kind) or (isinstance(other, bool) and not _is_numeric(kind)):
        return _boolean(gold), _boolean(answer)
    if _is_numeric(kind):
        if isinstance(gold, str) and (locale or isinstance(_number(gold), str)):  # A locale may make 1.480 a thousand.
            gold = _read(gold, "number", locale)
        return gold if isinstance(number := _number(gold), str) else number, _number(answer)
    if isinstance(other, int | float):
        return _number(gold), _number(answer)
    is_day = pa.types.is_date(kind)
    gold = _text(gold, is_day)
    if is_day and isinstance(gold, str) and not _DAY.fullmatch(gold):
        gold = _read(gold, "date", locale)
    return gold, _text(answer, is_day)


def _read(text: str, kind: Kind, locale: str | None) -> Any:
    """Parse a date or amount such as "3 March 2031" or "$1,480.00" as a typed quote would, or return it as `Unread`."""
    bare = "".join(each for each in text if unicodedata.category(each) != "Sc").strip()
    spelling = QuoteSource(bare, locale).spellings(kind).get(bare) if len(bare) <= LABEL_CHARACTERS else None
    return _json_value(spelling.readings[0], _UNTYPED) if spelling and len(spelling.readings) == 1 else Unread(text)


def _member(kind: pa.DataType, key: str) -> pa.DataType:
    if pa.types.is_struct(kind) and (index := kind.get_field_index(key)) >= 0:
        return kind.field(index).type
    return kind.item_type if pa.types.is_map(kind) else _UNTYPED


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))


def _boolean(value: Any) -> Any:
    if isinstance(value, str):
        return _BOOLEANS.get(value.strip().casefold(), value.strip())
    return bool(value) if value in (0, 1) else value


def _number(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return int(value)
    with suppress(ValueError):
        if math.isfinite(number := float(value)):
            return number
    return value.strip()


def _text(value: Any, is_day: bool) -> Any:
    """Strip a text's outer whitespace, and normalize an ISO timestamp so that equal instants are equal strings."""
    if not isinstance(value, str):
        return value
    if _TIMESTAMP.match(value := value.strip()):
        with suppress(ValueError, OverflowError):
            moment = datetime.datetime.fromisoformat(value)
            if is_day or (moment.tzinfo is None and moment.time() == datetime.time()):
                return moment.date().isoformat()
            return (moment.astimezone(datetime.UTC) if moment.tzinfo else moment).isoformat()
    return value


def label(value: Any) -> str:
    """Return a short display string for a value. A long one is cut and gets a checksum, to keep it distinct."""
    if not isinstance(value, str):
        text = json.dumps(_whole_numbers(value), ensure_ascii=False, sort_keys=True)
    else:
        text = json.dumps(value, ensure_ascii=False) if value == "null" or not value.strip() else value
    if len(text) <= LABEL_CHARACTERS:
        return text
    return f"{text[:LABEL_CHARACTERS]}… #{zlib.crc32(text.encode(errors='replace')):08x}"


def _whole_numbers(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
