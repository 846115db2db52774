"""Casts rows and answers to an output's existing schema, which stays fixed even if a release would choose another."""

from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...params.errors import InputError
from .parsed_types import JsonText, Misfit, ParsedType

_TEXT = (pa.string(), pa.large_string(), pa.string_view())
_BYTES = (pa.binary(), pa.large_binary(), pa.binary_view())
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def conformed(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Cast a table to `schema`, with nulls for missing columns. Raise InputError if a value does not fit."""
    columns, present = [], set(rows.column_names)
    for field in schema:
        column = rows[field.name] if field.name in present else pa.chunked_array([pa.nulls(len(rows), field.type)])
        if not field.nullable and column.null_count:
            raise InputError(f"the column {field.name!r} may hold no nulls, and a row lacks it")
        try:
            columns.append(column if column.type == field.type else _cast(column, field.type))
        except (OSError, pa.ArrowException) as error:
            raise InputError(f"the column {field.name!r} does not fit into {field.type}: {error}") from None
    return pa.Table.from_arrays(columns, schema=schema)


def require_castable(new: pa.Schema, stored: pa.Schema) -> None:
    """Raise InputError unless `new` casts to `stored` without loss.

    Arrow's own casts check a number's range, but would drop a field, round a float, or turn "007" into 7.
    """
    indexes = (new.pandas_metadata or {}).get("index_columns", [])  # pandas stores one only where it has gaps.
    for field in new:
        if field.name not in stored.names:
            if field.name not in indexes:
                raise InputError(f"the column {field.name!r} is new")
        elif not is_castable(field.type, kind := stored.field(field.name).type):
            raise InputError(f"the column {field.name!r} is {field.type}, and was {kind}")


def is_castable(new: pa.DataType, stored: pa.DataType) -> bool:
    types = pa.types
    new, stored = (kind.value_type if types.is_dictionary(kind) else kind for kind in (new, stored))
    if new == stored or types.is_null(new):
        return True
    if types.is_struct(new) and types.is_struct(stored):
        fields = {field.name: field.type for field in stored}
        return all(field.name in fields and is_castable(field.type, fields[field.name]) for field in new)
    if types.is_map(new) and types.is_map(stored):
        return is_castable(new.key_type, stored.key_type) and is_castable(new.item_type, stored.item_type)
    if isinstance(new, _LISTS) and isinstance(stored, _LISTS):
        return is_castable(new.value_type, stored.value_type)
    if types.is_integer(new):
        return bool(types.is_integer(stored) or types.is_floating(stored) or stored in _TEXT)
    if types.is_floating(new):  # pandas turns integers with gaps into floats.
        return bool(types.is_integer(stored) or (types.is_floating(stored) and new.bit_width <= stored.bit_width))
    if types.is_timestamp(new) and types.is_timestamp(stored):
        return (new.tz is None) == (stored.tz is None)
    return (types.is_decimal(new) and types.is_decimal(stored)) or any(
        new in family and stored in family for family in (_TEXT, _BYTES)
    )


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if column.null_count == len(column):
        return pa.chunked_array([pa.nulls(len(column), kind)])
    column = column.cast(kind)
    if "dictionary" in str(kind):  # Parquet joins the chunks' dictionaries, and then finds its indices too narrow.
        buffer = pa.BufferOutputStream()
        pq.write_table(pa.table({"column": column}), buffer)
        pq.ParquetFile(pa.BufferReader(buffer.getvalue())).read(use_threads=False)
    return column


def as_stored(options: list[ParsedType], stored: pa.DataType | None) -> ParsedType:
    """Return the option whose Arrow type is `stored`, or else a `StoredType`. With no stored type, return the first."""
    return next((each for each in options if stored in (None, each.arrow)), None) or StoredType(stored)


class StoredType(ParsedType):
    """Converts answers to the Arrow type that `parsed` already has in an output's files."""

    def __init__(self, arrow: pa.DataType) -> None:
        self.arrow = arrow

    def _convert(self, value: Any, place: str) -> Any:
        kind = self.arrow
        if pa.types.is_string(kind):
            return value if isinstance(value, str) else JsonText().cell(value, place)
        if pa.types.is_struct(kind) and isinstance(value, dict) and value.keys() <= {field.name for field in kind}:
            return {key: StoredType(kind.field(key).type).cell(item, f"{place}.{key}") for key, item in value.items()}
        if pa.types.is_map(kind) and isinstance(value, dict):
            return {key: StoredType(kind.item_type).cell(item, f"{place}.{key}") for key, item in value.items()}
        if pa.types.is_list(kind) and isinstance(value, list):
            return [StoredType(kind.value_type).cell(item, f"{place}[]") for item in value]
        return self._scalar(value, place)

    def _scalar(self, value: Any, place: str) -> Any:
        kind = self.arrow
        if pa.types.is_boolean(kind):
            is_of_kind = isinstance(value, bool)
        elif pa.types.is_temporal(kind):
            is_of_kind = isinstance(value, str)
        else:
            is_of_kind = type(value) in (int, Decimal)
        try:
            if is_of_kind:
                return pa.scalar(value).cast(kind).as_py()
        except (pa.ArrowException, OverflowError):
            pass
        raise Misfit(place, value, kind)
