"""Builds keys that are equal for rows with the same cell texts, and opens a scratch database to compare them in."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from ...params.errors import InputError
from ..sources.cells import NullCell, cell_text
from .fields import is_text

if TYPE_CHECKING:
    import duckdb

MEMORY_LIMIT = "96MB"
"""DuckDB's memory limit, past which it spills to disk."""
_BYTES = pa.large_binary()


def cell_keys(columns: Sequence[pa.ChunkedArray], rows: int) -> pa.ChunkedArray:
    """Return a binary key for each row, made of its cells' texts. Cells of different types match if their texts do."""
    parts = [pa.chunked_array([pa.repeat(pa.scalar(b"", _BYTES), rows)])]
    for texts in map(_texts, columns):
        parts += [pc.binary_length(texts).cast(pa.large_string()).cast(_BYTES), texts]
    return pc.binary_join_element_wise(*parts, pa.scalar(b":", _BYTES), null_handling="replace", null_replacement="-")


def scratch_database(folder: str, *, read_only: bool = False) -> "duckdb.DuckDBPyConnection":
    """Open a DuckDB database in a temporary folder. Its tables are `keys.NAME`."""
    import duckdb  # Most jobs need not wait for it to load.

    settings = {"memory_limit": MEMORY_LIMIT, "threads": "1", "temp_directory": str(Path(folder, "spill"))}
    database = duckdb.connect(config={**settings})
    database.execute("SET enable_progress_bar = false; SET GLOBAL dynamic_or_filter_threshold = 500")
    path = str(Path(folder, "keys.duckdb")).replace("'", "''")
    # A lookup of up to 500 keys skips the row groups that cannot hold any, so small ones make it fast.
    database.execute(f"ATTACH '{path}' AS keys ({'READ_ONLY' if read_only else 'ROW_GROUP_SIZE 8192'})")
    return database


def _texts(column: pa.ChunkedArray) -> pa.ChunkedArray:
    kind = column.type
    if pa.types.is_dictionary(kind) and kind.value_type not in (pa.string_view(), pa.binary_view()):
        return _texts(column.cast(kind.value_type))
    if is_text(kind):
        return column.cast(_BYTES)
    if pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return column.cast(pa.large_string()).cast(_BYTES)
    return pa.chunked_array([pa.array(map(_text, column), _BYTES)])


def _text(cell: pa.Scalar) -> bytes | None:
    try:
        return cell_text("", cell).encode(errors="backslashreplace")
    except NullCell:
        return None
    except InputError:  # Such as a struct with the bytes of an image.
        return repr(cell).encode(errors="backslashreplace")
