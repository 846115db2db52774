"""Reads and updates the pandas metadata of a Parquet file: column dtypes, and a range index that has no column."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

UNNAMED_INDEX = "__index_level_0__"


class RangeIndex(NamedTuple):
    """A pandas RangeIndex, which a Parquet file stores as a start, stop and step in its metadata, not as a column."""

    name: Any
    ids: range
    column: str
    """The name that pandas would give the index if it stored it as a column."""


def range_index(schema: pa.Schema, rows: int) -> RangeIndex | None:
    match _notes(schema).get("index_columns"):
        case [{"kind": "range", "start": int(start), "stop": int(stop), "step": int(step)} as index] if step:
            name, ids = index.get("name"), range(start, stop, step)
            column = UNNAMED_INDEX if name is None or str(name) in schema.names else str(name)
            # A file with only part of a frame has the whole frame's range, which pandas ignores too.
            if max(abs(start), abs(stop)) < 2**62 and len(ids) == rows and column not in schema.names:
                return RangeIndex(name, ids, column)
    return None


def are_ids(indexes: Sequence[RangeIndex | None], rows: Sequence[int]) -> bool:
    """Return whether the files' range indexes are real ids: named, or other than row positions in file or input."""
    position = 0
    for index, count in zip(indexes, rows, strict=True):
        if index and (index.name is not None or index.ids not in (range(count), range(position, position + count))):
            return True
        position += count
    return False


def with_index(schema: pa.Schema, index: RangeIndex) -> pa.Schema:
    """Add a range index to a schema as a column, and update the pandas metadata as if pandas had stored it so."""
    notes = _notes(schema)
    note = {"name": index.name, "field_name": index.column, "pandas_type": "int64", "numpy_type": "int64"}
    notes |= {"index_columns": [index.column], "columns": [*notes["columns"], note | {"metadata": None}]}
    return schema.append(pa.field(index.column, pa.int64())).with_metadata(schema.metadata | _encoded(notes))


def lasting_notes(schema: pa.Schema) -> dict[bytes, bytes]:
    """Return the pandas metadata that also applies to the output. Without it, nullable integers read as floats."""
    if not (notes := _notes(schema)):
        return {}
    stored = [index for index in notes["index_columns"] if isinstance(index, str)]
    return _encoded(notes | {"index_columns": stored, "column_indexes": []})


def _notes(schema: pa.Schema) -> dict[str, Any]:
    """Return a schema's pandas metadata, or an empty dict if it is missing or corrupt."""
    try:
        notes = schema.pandas_metadata
    except ValueError:
        return {}
    match notes:
        case {"index_columns": list(), "columns": list()}:
            return dict(notes)
    return {}


def _encoded(notes: dict[str, Any]) -> dict[bytes, bytes]:
    return {b"pandas": json.dumps(notes).encode()}
