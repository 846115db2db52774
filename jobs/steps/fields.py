"""Resolves the names in a prompt template to the input's columns and the fields of their structs."""

from collections import deque
from collections.abc import Mapping

import pyarrow as pa

from ...params.spelling import require_known
from .template import Template

FieldPath = tuple[str, ...]
"""A column's name, followed by the names of any nested struct fields."""


def field_paths(schema: pa.Schema) -> dict[str, FieldPath]:
    """Map each column's and nested field's dotted name, such as `customer.name`, to its path. The shallower wins."""
    paths: dict[str, FieldPath] = {}
    unseen: deque[tuple[FieldPath, pa.DataType]] = deque(((field.name,), field.type) for field in schema)
    while unseen:
        path, kind = unseen.popleft()
        paths.setdefault(".".join(path), path)
        if pa.types.is_struct(kind):
            unseen.extend(((*path, field.name), field.type) for field in kind)
    return paths


def cell_at(cells: Mapping[str, pa.Scalar], path: FieldPath) -> pa.Scalar:
    """Return a row's cell or nested field at `path`. If a struct on the way is null, return that null."""
    cell = cells[path[0]]
    for name in path[1:]:
        cell = cell[name] if cell.is_valid else cell
    return cell


def source_name(prompt: str | None, source_column: str | None, schema: pa.Schema) -> str | None:
    """Return the column or field to quote from and split: `source_column`, or the prompt's only column, or None."""
    paths = field_paths(schema)
    if source_column is not None:
        require_known("column", [source_column], paths)
        return source_column
    named = set(Template(prompt or "", paths).columns)
    return named.pop() if len(named) == 1 else None


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view())


def with_field(table: pa.Table, path: FieldPath, values: pa.Array) -> pa.Table:
    """Return the table with the column or nested field at `path` replaced by `values`."""
    index = table.schema.get_field_index(path[0])
    if path[1:]:
        struct = table.column(index).combine_chunks()
        fields = with_field(
            pa.Table.from_arrays(struct.flatten(), [each.name for each in struct.type]), path[1:], values
        )
        members = [column.combine_chunks() for column in fields.columns]
        values = pa.StructArray.from_arrays(members, fields=list(struct.type), mask=struct.is_null())
    return table.set_column(index, table.field(index), values)
