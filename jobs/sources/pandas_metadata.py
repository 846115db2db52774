"""What pandas notes in a Parquet file beside the columns: their dtypes, and an index that has no column."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

UNNAMED_INDEX = "__index_level_0__"


class RangeIndex(NamedTuple):
    """Evenly spaced ids, of which pandas stores only the start, stop and step."""

    name: Any
    ids: range
    column: str
    """What pandas would have named its column."""


def range_index(schema: pa.Schema, rows: int) -> RangeIndex | None:
    match _notes(schema).get("index_columns"):
        case [{"kind": "range", "start": int(start), "stop": int(stop), "step": int(step)} as index] if step:
            name, ids = index.get("name"), range(start, stop, step)
            column = UNNAMED_INDEX if name is None or str(name) in schema.names else str(name)
            # A file that holds only part of a frame has the whole frame's note, and pandas ignores that too.
            if max(abs(start), abs(stop)) < 2**62 and len(ids) == rows and column not in schema.names:
                return RangeIndex(name, ids, column)
    return None


def are_ids(indexes: Sequence[RangeIndex | None], rows: Sequence[int]) -> bool:
    """Whether the files' indexes say more than where each row is, in its file or in the whole input."""
    position = 0
    for index, count in zip(indexes, rows, strict=True):
        if index and (index.name is not None or index.ids not in (range(count), range(position, position + count))):
            return True
        position += count
    return False


def with_index(schema: pa.Schema, index: RangeIndex) -> pa.Schema:
    """As if pandas had stored the index as a column."""
    notes = _notes(schema)
    note = {"name": index.name, "field_name": index.column, "pandas_type": "int64", "numpy_type": "int64"}
    notes |= {"index_columns": [index.column], "columns": [*notes["columns"], note | {"metadata": None}]}
    return schema.append(pa.field(index.column, pa.int64())).with_metadata(schema.metadata | _encoded(notes))


def lasting_notes(schema: pa.Schema) -> dict[bytes, bytes]:
    """Those that stay true of the output. Without them, pandas reads integers with gaps as floats."""
    if not (notes := _notes(schema)):
        return {}
    stored = [index for index in notes["index_columns"] if isinstance(index, str)]
    return _encoded(notes | {"index_columns": stored, "column_indexes": []})


def _notes(schema: pa.Schema) -> dict[str, Any]:
    """Damaged notes count as none, since the columns are whole without them."""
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
