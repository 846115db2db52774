"""Answers and gold cells as JSON values: reading them, comparing them, and naming them in a few words."""

import datetime
import json
import math
import zlib
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

LABEL_CHARACTERS = 120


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
    """The value that a JSON text spells, or else the text."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text


def as_answered(gold: Any, answer: Any) -> Any:
    """The gold value, spelt as `answer` wherever the two mean the same. So `==` then tells whether it is right."""
    if isinstance(gold, str) and isinstance(answer, list | dict):
        gold = decoded(gold)
    if isinstance(gold, dict) and isinstance(answer, dict):
        # A struct has every key that any row has, so a null and an absent key are one.
        keys = (key for key in answer | gold if key in answer or gold[key] is not None)
        return {key: as_answered(gold.get(key), answer.get(key)) for key in keys}
    if isinstance(gold, list) and isinstance(answer, list):
        return [*map(as_answered, gold, answer), *gold[len(answer) :]]
    if _is_same_scalar(gold, answer):
        return answer
    return gold


def _is_same_scalar(gold: Any, answer: Any) -> bool:
    if isinstance(gold, str) == isinstance(answer, str):
        return bool(gold.strip() == answer.strip() if isinstance(gold, str) else gold == answer)
    # The cells of a CSV file are text, and so are choices.
    text, other = (gold.strip(), answer) if isinstance(gold, str) else (answer.strip(), gold)
    if other is None:
        return isinstance(gold, str) and text.casefold() in ("", "null")
    if isinstance(other, bool):
        return text.casefold() in (str(other).casefold(), str(int(other)))
    with suppress(InvalidOperation):
        return isinstance(other, int | float) and Decimal(text) == Decimal(str(other))
    return False


def label(value: Any) -> str:
    """Values that differ get labels that differ, short of a collision of checksums."""
    if not isinstance(value, str):
        text = json.dumps(int(value) if isinstance(value, float) and value.is_integer() else value, ensure_ascii=False)
    else:
        text = json.dumps(value, ensure_ascii=False) if value == "null" or not value.strip() else value
    if len(text) <= LABEL_CHARACTERS:
        return text
    return f"{text[:LABEL_CHARACTERS]}… #{zlib.crc32(text.encode(errors='replace')):08x}"
