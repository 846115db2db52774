"""A cell as the model sees it, and the limit on its size."""

import json
import math
from typing import Any

import pyarrow as pa

from ...params.errors import InputError

MAX_CELL_BYTES = 16 * 2**20  # About four million tokens. A tokenizer needs a hundred times a text's size.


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
    try:
        value = cell.as_py(maps_as_pydicts="strict")
    except (ValueError, OverflowError, KeyError) as error:
        raise _not_text(column, error) from None
    if cell.type == pa.float32() and value is not None:  # Widened, its 0.1 would be 0.10000000149011612.
        value = float(cell.cast(pa.string()).as_py())
    return value_text(column, value)


def value_text(column: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        try:
            return value.decode()
        except ValueError as error:
            raise _not_text(column, error) from None
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise InputError(f"column {column!r} is {'null' if value is None else 'NaN'}")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def without_nulls(value: Any) -> Any:
    """A struct has every field that any row has, so a null field is one that this row left out."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _not_text(column: str, error: Exception) -> InputError:
    return InputError(f"column {column!r} cannot be written as text: {error}")
