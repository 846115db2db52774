"""Helpers for Arrow tables of any memory layout: hashing their values, measuring rows, and selecting rows."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

_TEXT = (pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.binary_view())
_DECODED_AT_ONCE = 256
_OFFSET_BYTES = 8


class Digest:
    """An incremental hash of rows' values and order. Output files store it, so the algorithm must never change.

    It does not depend on Arrow's memory layout: chunks, slices, dictionaries, offset widths or bytes under nulls.
    """

    def __init__(self) -> None:
        self._streams: defaultdict[tuple[str, ...], hashlib._Hash] = defaultdict(hashlib.sha256)

    def add(self, table: pa.Table) -> None:
        for name, column in zip(table.column_names, table.columns, strict=True):
            for chunk in column.chunks:
                for place, content in _streams(chunk, (name,)):
                    if len(content):
                        self._streams[place].update(content)

    def __str__(self) -> str:
        joined = b"".join(self._streams[place].digest() for place in sorted(self._streams))
        return hashlib.sha256(joined).hexdigest()[:32]


def row_bytes(table: pa.Table) -> NDArray[np.int64]:
    """Return the approximate size of each row in bytes, with dictionaries decoded."""
    sizes = np.zeros(len(table), np.int64)
    for column in table.columns:
        if len(column):
            sizes += np.concatenate([_sizes(chunk) for chunk in column.chunks])
    return sizes


def take(table: pa.Table, positions: Sequence[int] | NDArray[np.int64]) -> pa.Table:
    """Return the rows at ascending `positions`. Arrow's own `take` first joins chunks, which can overflow."""
    wanted = np.asarray(positions, np.int64)

    def chunks(column: pa.ChunkedArray) -> Iterator[pa.Array]:
        start = 0
        for chunk in column.chunks:
            first, last = np.searchsorted(wanted, [start, start + len(chunk)])
            if first < last:
                yield _take(chunk, wanted[first:last] - start)
            start += len(chunk)

    columns = [pa.chunked_array(list(chunks(column)), column.type) for column in table.columns]
    return pa.Table.from_arrays(columns, schema=table.schema)


def _take(array: pa.Array, positions: NDArray[np.int64]) -> pa.Array:
    try:
        return array.take(positions)
    except pa.ArrowNotImplementedError:  # Arrow has no `take` for view types.
        return pa.concat_arrays([array.slice(position, 1) for position in positions.tolist()])


def _streams(array: pa.Array, place: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], memoryview]]:
    """Yield an array's content for hashing, as (path in its type, bytes).

    For each path, the bytes of two arrays concatenate to the bytes of the concatenated array.
    """
    if not len(array):
        return
    array = _plain(array)
    if pa.types.is_dictionary(array.type):
        values = _plain(array.dictionary)
        for start in range(0, len(array), _DECODED_AT_ONCE):
            yield from _streams(values.take(array.indices.slice(start, _DECODED_AT_ONCE)), place)
        return
    yield (*place, "valid"), array.is_valid().to_numpy(zero_copy_only=False).data
    if pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from _streams(child, (*place, "field", field.name))
    elif pa.types.is_nested(array.type):
        yield (*place, "length"), _integers(pc.list_value_length(array)).data
        yield from _streams(array.flatten(), (*place, "item"))
    elif array.null_count < len(array):
        if pa.types.is_large_binary(array.type):
            yield (*place, "length"), _integers(pc.binary_length(array.drop_null())).data
        yield (*place, "value"), _values(array.drop_null())


def _values(array: pa.Array) -> memoryview:
    if pa.types.is_boolean(array.type):
        return memoryview(array.to_numpy(zero_copy_only=False))
    start, stop = array.offset, array.offset + len(array)
    if pa.types.is_large_binary(array.type):
        offsets = np.frombuffer(array.buffers()[1], np.int64, stop + 1)
        return memoryview(array.buffers()[2] or b"")[offsets[start] : offsets[stop]]
    return memoryview(array.buffers()[1])[start * array.type.byte_width : stop * array.type.byte_width]


def _sizes(array: pa.Array) -> NDArray[np.int64]:
    array = _plain(array)
    if pa.types.is_dictionary(array.type):
        return _integers(pa.array(_sizes(array.dictionary)).take(array.indices))
    if pa.types.is_large_binary(array.type):
        return _integers(pc.binary_length(array)) + _OFFSET_BYTES
    if pa.types.is_struct(array.type):
        return sum(map(_sizes, array.flatten()), np.zeros(len(array), np.int64))
    if not pa.types.is_nested(array.type):
        return np.full(len(array), _width(array.type), np.int64)
    lengths = _integers(pc.list_value_length(array))
    if pa.types.is_primitive(array.type.value_type):  # A size for each number of a vector would outweigh the vector.
        return lengths * _width(array.type.value_type) + _OFFSET_BYTES
    before = np.concatenate([[0], np.cumsum(_sizes(array.flatten()))])
    return np.diff(before[np.cumsum(lengths)], prepend=0) + _OFFSET_BYTES


def _width(kind: pa.DataType) -> int:
    return 1 if kind in (pa.null(), pa.bool_()) else int(kind.byte_width)


def _plain(array: pa.Array) -> pa.Array:
    """Normalize an array's type: text and bytes become large_binary, maps lists, and extension types their storage."""
    if isinstance(array, pa.ExtensionArray):
        return _plain(array.storage)
    if pa.types.is_map(array.type):
        return array.view(pa.list_(array.type.field(0)))
    return array.cast(pa.large_binary()) if array.type in _TEXT else array


def _integers(array: pa.Array) -> NDArray[np.int64]:
    return np.asarray(array.fill_null(0), np.int64)
