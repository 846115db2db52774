"""Renders a cell as the text that the model sees, and limits its size."""

import json
from collections.abc import Mapping, Set
from decimal import Decimal
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from ...params.errors import InputError

MAX_CELL_BYTES = 16 * 2**20  # About four million tokens. A tokenizer needs a hundred times a text's size.
MAX_DECIMAL_EXPONENT = 100  # Past it, a decimal keeps its scientific notation.

OPTIONAL_KEY = b"rayform.optional"
"""A metadata key that marks a struct field as missing from some objects. A null there is omitted from the text."""

# This registers pandas' extension types with Arrow, which would otherwise read a period in Parquet as an integer.
pa.array(pd.array([], "period[M]"))


class NullCell(InputError):
    """A cell that the task uses is missing: None, NaN, NaT or pd.NA."""


def require_small(column: str, cell: pa.Scalar, limit: int = MAX_CELL_BYTES) -> None:
    if (size := _bytes_in(cell)) > limit:
        raise InputError(f"column {column!r} has a cell of {size:,} bytes, and the limit is {limit:,}")


def _bytes_in(cell: pa.Scalar) -> int:
    if not cell.is_valid:
        return 0
    if isinstance(cell, pa.BinaryScalar):  # Strings too.
        return int(cell.as_buffer().size)
    if isinstance(cell, pa.DictionaryScalar | pa.ExtensionScalar):
        return _bytes_in(cell.value)
    if isinstance(cell, pa.StructScalar):
        return sum(_bytes_in(cell[position]) for position in range(len(cell)))
    if isinstance(cell, pa.ListScalar):  # Maps too.
        kind = str(cell.values.type)
        shares_buffers = "dictionary<" in kind or "_view" in kind  # Then nbytes counts other rows' values as well.
        return sum(map(_bytes_in, cell.values)) if shares_buffers else int(cell.values.nbytes)
    return 8


def cell_text(column: str, cell: pa.Scalar) -> str:
    """Return an Arrow cell's text. A missing value raises NullCell, and a value with no text an InputError."""
    return value_text(column, cell)


def value_text(column: str, value: Any) -> str:
    """Return any value's text: as `print` shows it, or as JSON if it is a boolean or a collection."""
    try:
        if isinstance(value, pa.StringScalar) and value.is_valid:  # The common case, once for each row.
            return str(value.as_py())
        if (plain := plain_value(value)) is None:
            is_nan = isinstance(value, pa.Scalar) and value.is_valid and pa.types.is_floating(value.type)
            raise NullCell(f"column {column!r} is {'NaN' if is_nan else 'null'}")
        if isinstance(plain, bool | list | dict):
            return json.dumps(plain, ensure_ascii=False, default=scalar_text)
        return scalar_text(plain)
    except NullCell:
        raise
    except (ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"column {column!r} cannot be written as text: {error}") from None


def plain_value(value: Any) -> Any:
    """Convert Arrow, NumPy and pandas collections and numbers to plain Python values, and missing values to None."""
    if isinstance(value, pa.Scalar):
        value = _unwrapped(value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {_key(key): plain_value(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and not value.ndim:
        return None if value is np.ma.masked else plain_value(value[()])
    if isinstance(value, list | np.ndarray | pd.Series | pa.Array) or type(value) is tuple:
        return list(map(plain_value, value))
    if isinstance(value, Set):
        return sorted(map(plain_value, value), key=str)
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return None
    if isinstance(value, np.floating):  # Widened, a float32's 0.1 would be 0.10000000149011612.
        return float(str(value))
    return value.item() if isinstance(value, np.integer | np.bool_) else value


def scalar_text(value: Any) -> str:
    """Return a scalar value as text. Raise ValueError if it has no meaningful text form."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value).decode()
    if isinstance(value, Decimal) and abs(value.adjusted()) < MAX_DECIMAL_EXPONENT:
        return f"{value:f}"
    kind: Any = type(value)
    if kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__:  # The model would read its address.
        raise InputError(f"a {kind.__name__} has no text")
    return str(value)


def polars_cells(column: Any) -> pa.Array | list[Any]:
    """Convert a Polars column to Arrow, or to Python objects where Arrow has no type for it."""
    try:
        return column.to_list() if column.dtype.is_object() else column.to_arrow()
    except pa.ArrowException:
        return column.to_list()


def _key(key: Any) -> str:
    return key if isinstance(key, str) else "null" if plain_value(key) is None else value_text("key", key)


def _unwrapped(cell: pa.Scalar) -> Any:
    """Convert one level of an Arrow cell. `as_py` would lose units, shapes and precision inside a nested one."""
    kind = cell.type
    if not cell.is_valid:
        return None
    if isinstance(cell, pa.DictionaryScalar | pa.RunEndEncodedScalar | pa.UnionScalar):
        return _unwrapped(cell.value)
    if isinstance(cell, pa.StructScalar):
        members = ((field, cell[position]) for position, field in enumerate(kind))
        return {field.name: item for field, item in members if item.is_valid or not _is_optional(field)}
    if isinstance(cell, pa.MapScalar):
        members_by_key = {_key(pair[0]): pair[1] for pair in cell.values}
        if len(members_by_key) < len(cell):
            raise InputError("its map repeats a key")
        return members_by_key
    if isinstance(cell, pa.ListScalar):
        return cell.values
    if isinstance(cell, pa.FixedShapeTensorScalar):
        return cell.to_numpy()
    if isinstance(cell, pa.ExtensionScalar) and kind.extension_name.startswith("pandas."):
        return pa.array([cell.value], kind.storage_type).view(kind).to_pandas().iloc[0]
    if pa.types.is_floating(kind):
        return kind.to_pandas_dtype()(cell.as_py())
    if kind == pa.time64("ns") and cell.value % 1000:
        return cell.cast(pa.string()).as_py()
    return cell.as_py()


def _is_optional(field: pa.Field) -> bool:
    return OPTIONAL_KEY in (field.metadata or {})


def without_nulls(value: Any) -> Any:
    """Remove null dict values at any depth. Arrow structs use nulls for the keys that a row does not have."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
