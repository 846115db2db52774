"""Converts conversations, as Arrow, pandas, Polars and `datasets` store them, into lists of plain dicts."""

import io
import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from ...params.errors import InputError


def is_stored(value: object) -> bool:
    """Return whether a value's type is from a table library, such as pandas or Arrow, and not plain Python."""
    return type(value).__module__.partition(".")[0] in ("numpy", "pandas", "polars", "pyarrow", "datasets")


def is_message(value: object, *, stored: bool) -> bool:
    """Return whether a value is one chat message, and not a whole conversation, which may be a dict too."""
    if isinstance(value, Iterator):  # Reading it would use it up.
        return False
    message = _message(_plain(value, stored=stored))
    return isinstance(message, dict) and not isinstance(message.get("role"), list)


def read_conversation(cell: Any, *, stored: bool) -> Any:
    """Convert a cell to a list of message dicts. Any other value is returned for the caller to reject."""
    messages, stored = (_from_arrow(cell), True) if isinstance(cell, pa.Scalar) else (cell, stored)
    if isinstance(messages, str) and messages.lstrip().startswith(("[", "{", "null")):
        messages, stored = parse_json(messages), False
    messages = _records(_plain(messages, stored=stored))
    return [_message(message) for message in messages] if isinstance(messages, list) else messages


def _from_arrow(cell: pa.Scalar) -> Any:
    """Convert an Arrow cell as `as_py` does, but with maps as dicts and `arrow.json` values parsed."""
    if not cell.is_valid:
        return None
    if "arrow.json" not in str(cell.type):
        return cell.as_py(maps_as_pydicts="strict")
    if isinstance(cell, pa.StructScalar):
        return {name: _from_arrow(field) for name, field in cell.items()}
    if isinstance(cell, pa.ListScalar) and not isinstance(cell, pa.MapScalar):
        return [_from_arrow(item) for item in cell.values]
    value = cell.as_py(maps_as_pydicts="strict")
    return _Exact(parse_json(value)) if isinstance(value, str) else value


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"not valid JSON: {error}") from None


class _Exact:
    """Wraps a value that was stored as JSON, so that its nulls are kept and not dropped as absent struct fields."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _plain(value: Any, *, stored: bool, by_pandas: bool = False) -> Any:
    if isinstance(value, str | bytes):
        return str(value) if isinstance(value, str) else value
    if _is_image(value):
        return value
    if isinstance(value, _Exact):
        return value.value
    if isinstance(value, pa.Scalar):
        return _plain(_from_arrow(value), stored=True)
    if isinstance(value, np.generic | np.ndarray) and not value.ndim:
        value = float(str(value)) if value.dtype.kind == "f" else value.item()  # As text, a float32's 0.1 stays 0.1.
        return _plain(value, stored=stored, by_pandas=by_pandas)
    if hasattr(value, "model_dump"):  # A message that OpenAI's client returned.
        return value.model_dump(exclude_none=True)
    if not isinstance(value, Mapping) and _is_list(value):
        stored, by_pandas = stored or is_stored(value), by_pandas or isinstance(value, np.ndarray)
        items = list(value)
        if not (stored and items and all(isinstance(item, tuple) and len(item) == 2 for item in items)):
            return [_plain(item, stored=stored, by_pandas=by_pandas) for item in items]
        value = dict(items)  # This is how pandas reads a map.
    if isinstance(value, Mapping):
        fields = ((key, _plain(item, stored=stored, by_pandas=by_pandas)) for key, item in value.items())
        # A struct has every field that any row has, so a null field is one that this row left out.
        return {key: item for key, item in fields if not (stored and item is None)}
    if isinstance(value, float) and by_pandas:  # It turns integers with gaps into floats.
        return int(value) if value.is_integer() else None if math.isnan(value) else value
    return value


def _is_image(value: Any) -> bool:
    """Return whether a value is an image that could be mistaken for a list: a buffer, a file or a uint8 array."""
    if isinstance(value, bytearray | memoryview | io.IOBase):
        return True
    return getattr(value, "ndim", None) in (2, 3) and str(getattr(value, "dtype", "")).endswith("uint8")


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _records(value: Any) -> Any:
    """Convert a dict of lists, as `datasets` stores a Sequence of dicts, to a list of dicts. Keep anything else."""
    if not (isinstance(value, dict) and value and all(isinstance(column, list) for column in value.values())):
        return value
    if len({len(column) for column in value.values()}) > 1:
        raise InputError(f"the lists {', '.join(value)} differ in length")
    rows = zip(*value.values(), strict=True)
    return [{key: item for key, item in zip(value, row, strict=True) if item is not None} for row in rows]


def _message(message: Any) -> Any:
    if isinstance(message, str) and message.lstrip().startswith("{"):
        message = parse_json(message)
    if isinstance(message, list) and message and all(isinstance(pair, dict) and "key" in pair for pair in message):
        message = {pair["key"]: pair.get("value") for pair in message}  # A map, as Polars 1 reads it.
    if not isinstance(message, dict):
        return message
    # Where a DataFrame's rows are the messages, a gap is NaN.
    message = {key: item for key, item in message.items() if not (isinstance(item, float) and math.isnan(item))}
    if isinstance(calls := message.get("tool_calls"), str):  # Calls differ so much that many sets keep them as text.
        message["tool_calls"] = parse_json(calls) if calls.strip() else None
    return message | {field: _records(message[field]) for field in ("content", "tool_calls") if field in message}
