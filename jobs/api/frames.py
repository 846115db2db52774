"""The kinds of table that `map_table` takes. Each goes to the model as Arrow, and comes back in its own kind.

The caller's columns never make the round trip, so their types and objects stay as they are.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import pyarrow as pa

from ...params.errors import InputError
from ..sources.tables import take


class Frame(Protocol):
    rows: pa.Table

    def beside(self, positions: Sequence[int], answers: pa.Table) -> Any:
        """A new table of the rows at these ascending positions, each with a line of `answers`."""


def frame_of(table: Any) -> Frame:
    """pandas and Polars are never imported here: whoever has a frame has done that."""
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    if isinstance(table, pa.Table | pa.RecordBatch):
        return _Arrow(table)
    if pandas and isinstance(table, pandas.DataFrame):
        return _Pandas(table, pandas)
    if polars and isinstance(table, polars.DataFrame):
        return _Polars(table, polars)
    kind = type(table).__name__
    advice = {"LazyFrame": "; call its collect()", "Series": "; call its to_frame()"}.get(kind, "")
    raise InputError(f"table must be a pandas or Polars DataFrame or an Arrow table, got a {kind}{advice}")


class _Arrow:
    def __init__(self, table: pa.Table | pa.RecordBatch) -> None:
        _require_unique(table.schema.names)
        self._is_batch = isinstance(table, pa.RecordBatch)
        self.rows = pa.Table.from_batches([table]) if self._is_batch else table

    def beside(self, positions: Sequence[int], answers: pa.Table) -> Any:
        table = self.rows if len(positions) == len(self.rows) else take(self.rows, positions)
        for field, column in zip(answers.schema, answers.columns, strict=True):
            table = table.append_column(field, column)
        if self._is_batch:
            return pa.record_batch([column.combine_chunks() for column in table.columns], schema=table.schema)
        return table


class _Pandas:
    def __init__(self, frame: Any, pandas: Any) -> None:
        self._frame, self._pandas = frame, pandas
        _require_unique(map(str, frame.columns))
        columns = {str(name): column for name, column in frame.items()}
        for level, name in enumerate(frame.index.names):
            if name is not None:  # A template may name it, as it may once the frame is a Parquet file.
                columns.setdefault(str(name), frame.index.get_level_values(level).to_series())
        self.rows = _table({name: self._to_arrow(column) for name, column in columns.items()}, len(frame))

    def beside(self, positions: Sequence[int], answers: pa.Table) -> Any:
        frame = self._frame.copy() if len(positions) == len(self._frame) else self._frame.take(positions)
        for name, column in zip(answers.column_names, answers.columns, strict=True):
            frame[name] = self._from_arrow(column).set_axis(frame.index)
        return frame

    def _to_arrow(self, column: Any) -> pa.Array | pa.ChunkedArray:
        try:
            return pa.array(column, from_pandas=True)
        except _NO_ARROW_TYPE:
            return _as_text(None if is_gap else value for value, is_gap in zip(column, column.isna(), strict=True))

    def _from_arrow(self, column: pa.ChunkedArray) -> Any:
        """Arrow's own conversion turns integers with gaps into floats, also inside a struct, and lists into arrays."""
        if pa.types.is_nested(column.type):
            return self._pandas.Series(column.to_pylist(maps_as_pydicts="strict"), dtype=object)
        nullable = {pa.int32(): "Int32", pa.int64(): "Int64", pa.bool_(): "boolean"}
        if column.null_count and column.type in nullable:
            return self._pandas.Series(column.to_pylist(), dtype=nullable[column.type])
        return column.to_pandas()


class _Polars:
    def __init__(self, frame: Any, polars: Any) -> None:
        self._frame, self._polars = frame, polars
        columns = {
            column.name: _as_text(column) if column.dtype == polars.Object else column.to_arrow() for column in frame
        }
        self.rows = _table(columns, len(frame))

    def beside(self, positions: Sequence[int], answers: pa.Table) -> Any:
        frame = self._frame if len(positions) == len(self._frame) else self._frame[list(positions)]
        return frame.hstack(self._polars.from_arrow(answers))


_NO_ARROW_TYPE = (pa.ArrowException, ValueError, TypeError, OverflowError)


def _table(columns: dict[str, Any], rows: int) -> pa.Table:
    return pa.table(columns) if columns else pa.table({"": pa.nulls(rows)}).select([])


def _as_text(values: Iterable[Any]) -> pa.Array:
    """For a column that no one type holds. Every column that a task reads also takes JSON text."""
    return pa.array([None if value is None else _text(value) for value in values], pa.large_string())


def _text(value: Any) -> str | None:
    """None, which fails the row if it is used, for what has no spelling."""
    try:
        if isinstance(value, bool | list | tuple | dict):
            value = json.dumps(value, ensure_ascii=False, default=_plain)
        elif isinstance(value, bytes):
            value = value.decode()
        elif _has_no_spelling(value):
            return None  # The model would read its address.
        return str(value).encode().decode()  # Half of a surrogate pair is not text.
    except (ValueError, TypeError, RecursionError):
        return None


def _has_no_spelling(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _require_unique(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"the table has {count} columns named {name!r}")
