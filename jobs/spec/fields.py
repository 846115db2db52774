"""What a template can name: the input's columns and the fields of their structs, and their cells as text."""

import json
import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import pyarrow as pa

from .spelling import require_known
from .template import Template

FieldPath = tuple[str, ...]
"""A column, and then the fields that lead into it."""


def field_paths(schema: pa.Schema) -> dict[str, FieldPath]:
    """By names such as `customer.name`. Of two that are spelt alike, the one that lies less deep has the name."""
    paths: dict[str, FieldPath] = {}
    unseen: deque[tuple[FieldPath, pa.DataType]] = deque(((field.name,), field.type) for field in schema)
    while unseen:
        path, kind = unseen.popleft()
        paths.setdefault(".".join(path), path)
        if pa.types.is_struct(kind):
            unseen.extend(((*path, field.name), field.type) for field in kind)
    return paths


def cell_at(cells: Mapping[str, pa.Scalar], path: FieldPath) -> pa.Scalar:
    """A struct that is null stands for its fields."""
    cell = cells[path[0]]
    for name in path[1:]:
        cell = cell[name] if cell.is_valid else cell
    return cell


def source_name(prompt: str | None, source_column: str | None, schema: pa.Schema) -> str | None:
    """The column or field that is quoted and split, if there is one."""
    paths = field_paths(schema)
    if source_column is not None:
        require_known("column", [source_column], paths)
        return source_column
    named = set(Template(prompt or "", paths).columns)
    return named.pop() if len(named) == 1 else None


def source_texts(table: pa.Table, name: str) -> list[str | None]:
    """The texts that spans point into. A cell that failed its row has none."""
    path = field_paths(table.schema)[name]
    texts: list[str | None] = [None] * len(table)
    for position, cell in enumerate(table[path[0]]):
        with suppress(ValueError):
            texts[position] = cell_text(name, cell_at({path[0]: cell}, path))
    return texts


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
        raise ValueError(f"column {column!r} is {'null' if value is None else 'NaN'}")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def without_nulls(value: Any) -> Any:
    """A struct has every field that any row has, so a null field is one that this row left out."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _not_text(column: str, error: Exception) -> ValueError:
    return ValueError(f"column {column!r} cannot be written as text: {error}")
