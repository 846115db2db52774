"""Adapters that convert `map_table`'s pandas, Polars and Arrow tables to Arrow, and add the answers to them.

The caller's own columns are never converted back from Arrow, so their types and objects stay as they are.
"""

import base64
import io
import json
import logging
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import pandas as pd
import pyarrow as pa
from PIL import Image

from ...params.errors import InputError
from ..media.pictures import encode, from_array
from ..sources.cells import OPTIONAL_KEY, plain_value, polars_cells, scalar_text, value_text
from ..sources.json_lines import MAX_STRUCT_FIELDS
from ..sources.tables import take

logger = logging.getLogger("rayform")

_NO_ARROW_TYPE = (pa.ArrowException, ValueError, TypeError, OverflowError)


class Frame(Protocol):
    rows: pa.Table
    """The caller's table as Arrow. Columns that the task does not use keep their names but hold only nulls."""

    def beside(self, positions: Sequence[int], answers: pa.Table) -> Any:
        """Return a new table of the caller's rows at `positions` (ascending), joined row by row with `answers`.

        A column of `answers` replaces the table's column of the same name.
        """


def frame_of(table: Any, needed: Collection[str] | None = None) -> Frame:
    """Wrap a table as a `Frame` that converts only the `needed` columns or dotted paths, or all columns if None."""
    polars = sys.modules.get("polars")  # Whoever has a Polars frame has imported it.
    if isinstance(table, pd.DataFrame):
        return _Pandas(table, needed)
    if polars and isinstance(table, polars.DataFrame):
        return _Polars(table, needed, polars)
    if isinstance(table, pa.Table | pa.RecordBatch):
        return _Arrow(table, needed)
    kind = type(table).__name__
    advice = {"LazyFrame": "; call its collect()", "Series": "; call its to_frame()"}.get(kind, "")
    if hasattr(table, "__arrow_c_stream__") and not advice:
        try:
            return _Arrow(pa.RecordBatchReader.from_stream(table).read_all(), needed)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"cannot read the {kind} as a table: {error}") from None
    raise InputError(f"table must be a pandas or Polars DataFrame, or an Arrow table or stream, got a {kind}{advice}")


class _Arrow:
    def __init__(self, table: pa.Table | pa.RecordBatch, needed: Collection[str] | None) -> None:
        self._is_batch = isinstance(table, pa.RecordBatch)
        self._table = pa.Table.from_batches([table]) if self._is_batch else table
        columns = list(zip(self._table.column_names, self._table.columns, strict=True))
        self.rows = _rows(columns, len(table), needed, lambda column: column)

    def beside(self, positions: Sequence[int], answers: pa.Table) -> Any:
        names = self._table.column_names
        table = self._table.select([place for place, name in enumerate(names) if name not in answers.column_names])
        table = table if len(positions) == len(table) or not table.num_columns else take(table, positions)
        fields, columns = list(table.schema), table.columns
        for field, column in zip(answers.schema, answers.columns, strict=True):
            place = names.index(field.name) if field.name in names else len(fields)
            fields.insert(place, field)
            columns.insert(place, column)
        table = pa.Table.from_arrays(columns, schema=pa.schema(fields, table.schema.metadata))
        if self._is_batch:
            return pa.record_batch([column.combine_chunks() for column in table.columns], schema=table.schema)
        return table


class _Pandas:
    def __init__(self, frame: Any, needed: Collection[str] | None) -> None:
        self._frame = frame
        columns = [(str(name), column) for name, column in frame.items()]
        names = {name for name, _ in columns}
        for level, name in enumerate(frame.index.names):
            if name is not None and str(name) not in names:  # A template may name it, as in a Parquet file.
                columns.append((str(name), frame.index.get_level_values(level)))
        self.rows = _rows(columns, len(frame), needed, self._cells)

    def beside(self, positions: Sequence[int], answers: pa.Table) -> Any:
        frame = self._frame.copy() if len(positions) == len(self._frame) else self._frame.take(positions)
        for name, column in zip(answers.column_names, answers.columns, strict=True):
            frame[name] = self._from_arrow(column).set_axis(frame.index)
        return frame

    def _cells(self, column: Any) -> Any:
        if column.dtype != object:
            with suppress(*_NO_ARROW_TYPE):
                # A duration prints as it does in pandas only in nanoseconds.
                return pa.array(column.astype("m8[ns]") if column.dtype.kind == "m" else column, from_pandas=True)
        return list(column.array)

    def _from_arrow(self, column: pa.ChunkedArray) -> Any:
        """Convert an answer column. Arrow would turn integers with gaps into floats, and lists into arrays."""
        if pa.types.is_nested(column.type):
            return pd.Series(column.to_pylist(maps_as_pydicts="strict"), dtype=object)
        nullable = {pa.int32(): "Int32", pa.int64(): "Int64", pa.bool_(): "boolean"}
        if column.null_count and column.type in nullable:
            return pd.Series(column.to_pylist(), dtype=nullable[column.type])
        return column.to_pandas()


class _Polars:
    def __init__(self, frame: Any, needed: Collection[str] | None, polars: Any) -> None:
        self._frame, self._polars = frame, polars
        self.rows = _rows([(column.name, column) for column in frame], len(frame), needed, polars_cells)

    def beside(self, positions: Sequence[int], answers: pa.Table) -> Any:
        frame = self._frame if len(positions) == len(self._frame) else self._frame[list(positions)]
        return frame.with_columns(self._polars.from_arrow(answers).get_columns())


def _rows(
    columns: list[tuple[str, Any]], count: int, needed: Collection[str] | None, cells_of: Callable[[Any], Any]
) -> pa.Table:
    """Convert the needed columns. `cells_of` gives a column as Arrow, or else as a list of Python objects."""
    repeats = Counter(name for name, _ in columns)
    needed = repeats if needed is None else needed
    folded = {name.casefold() for name in needed if name not in repeats}  # SQL ignores letter case.
    needed = [*needed, *(name for name in repeats if name.casefold() in folded)]
    arrays: dict[str, Any] = {}
    for name, column in columns:
        paths = [path for path in needed if path.startswith(f"{name}.") and path not in repeats]
        if name not in needed and not paths:
            arrays[name] = pa.nulls(count)
        elif repeats[name] > 1:
            raise InputError(f"the table has {repeats[name]} columns named {name!r}")
        elif not isinstance(cells := cells_of(column), list):
            arrays[name] = cells
        else:
            values = _plain_values(name, cells)
            arrays[name] = _array(values, is_shown=name in needed)
            for path in paths:  # Each gets a column of its own, since the objects may have no one struct type.
                members = [_member(value, path.removeprefix(f"{name}.").split(".")) for value in values]
                if any(member is not None for member in members):
                    arrays[path] = _array(members, is_shown=True)
    return pa.table(arrays) if arrays else pa.table({"": pa.nulls(count)}).select([])


def _plain_values(column: str, cells: Iterable[Any]) -> list[Any]:
    """Convert a column's objects. One that cannot be converted becomes null, which fails its row."""
    values, errors = [], []
    for cell in cells:
        try:
            values.append(plain_value(_with_image_files(cell)))
        except (ValueError, RecursionError) as error:
            values.append(None)
            errors.append(error)
    if errors:
        logger.warning("%d cells of %r cannot be read, and count as null: %s", len(errors), column, errors[0])
    return values


def _with_image_files(value: Any) -> Any:
    """Replace each in-memory image in a value with its encoded bytes."""
    if isinstance(value, dict):
        return {key: _with_image_files(item) for key, item in value.items()}
    if type(value) in (list, tuple) or (isinstance(value, np.ndarray) and value.dtype == object and value.ndim):
        return list(map(_with_image_files, value))
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim in (2, 3):
        value = from_array(value)
    if isinstance(value, io.BytesIO):
        return value.getvalue()
    return encode(value) if isinstance(value, Image.Image) else value


def _member(value: Any, path: list[str]) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _array(values: list[Any], *, is_shown: bool) -> pa.Array | pa.ChunkedArray:
    """Convert Python objects to an Arrow array, falling back to text or JSON text, which every task accepts too.

    If the column `is_shown` in a prompt, its Arrow type must not change any cell's text, such as by turning 1 into 1.0
    or adding another row's keys.
    """
    kinds = {type(value) for value in values if value is not None}
    if not {str, bytes} <= kinds and len({key for value in values for key in _keys(value)}) <= MAX_STRUCT_FIELDS:
        with suppress(*_NO_ARROW_TYPE):
            array = pa.array(values)
            if not is_shown or kinds <= {str, bytes}:
                return array
            texts = list(map(_shown, values))
            for typed in (array, pa.array(values, _with_optional_keys(array.type))):
                if all(_shown(cell) == text for cell, text in zip(typed, texts, strict=True)):
                    return typed
    return pa.array(map(_text, values), pa.large_string())


def _with_optional_keys(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct(pa.field(each.name, _with_optional_keys(each.type), True, {OPTIONAL_KEY: ""}) for each in kind)
    return pa.list_(_with_optional_keys(kind.value_type)) if pa.types.is_list(kind) else kind


def _keys(value: Any) -> Iterable[str]:
    if isinstance(value, dict | list):
        yield from value if isinstance(value, dict) else ()
        for item in value.values() if isinstance(value, dict) else value:
            yield from _keys(item)


def _shown(value: Any) -> str | None:
    try:
        return value_text("", value).encode().decode()  # Half of a surrogate pair is not text.
    except ValueError:
        return None


def _text(value: Any) -> str | None:
    """Return a value as text, with images as data URLs, or None if it cannot be written as text."""
    if (text := _shown(value)) is None and isinstance(value, bytes | list | dict):
        with suppress(ValueError, OSError, Image.DecompressionBombError):
            text = _image_url(value) if isinstance(value, bytes) else json.dumps(value, default=_image_url)
    return text


def _image_url(value: Any) -> str:
    if not isinstance(value, bytes):
        return scalar_text(value)
    with Image.open(io.BytesIO(value)) as image:
        return f"data:{image.get_format_mimetype()};base64,{base64.b64encode(value).decode()}"
