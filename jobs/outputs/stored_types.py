"""A folder keeps the schema of its first parts, though a later version of rayform might choose other types."""

from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from .parsed_types import JsonText, Misfit, ParsedType


def conformed(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """The columns that `schema` has, in its types. Rows that would lose a value are a ValueError."""
    columns = []
    for field in schema:
        if field.name not in rows.column_names:
            raise ValueError(f"the input no longer has the column {field.name!r}")
        column = rows[field.name]
        try:
            columns.append(column if column.type == field.type else _cast(column, field.type))
        except (OSError, pa.ArrowException) as error:
            raise ValueError(f"the column {field.name!r} does not fit into {field.type}: {error}") from None
    return pa.Table.from_arrays(columns, schema=schema)


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    column = column.cast(kind)
    if "dictionary" in str(kind):  # Parquet joins the chunks' dictionaries, and then finds its indices too narrow.
        buffer = pa.BufferOutputStream()
        pq.write_table(pa.table({"column": column}), buffer)
        pq.ParquetFile(pa.BufferReader(buffer.getvalue())).read(use_threads=False)
    return column


class StoredType(ParsedType):
    """The type that `parsed` has in the folder."""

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
