"""Parquet files as Arrow tables of one schema."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ...params.errors import InputError
from .base import BATCH_BYTES, BATCH_ROWS, THREADS, Format, blaming
from .pandas_metadata import RangeIndex, are_ids, lasting_notes, range_index, with_index

FIRST_BATCH_ROWS = 4

# Metadata keys that describe the file itself or list all its columns, which would hide the added columns.
_OF_THE_FILE = re.compile(
    rb"pandas|rayform|content_defined_chunking|(org\.apache|com\.databricks|parquet|avro|iceberg|hoodie|writer)[._].*"
)


class _Footer(NamedTuple):
    rows: int
    row_groups: int
    schema: pa.Schema


class Parquet(Format):
    """The reader of Parquet files. A scan reads only their footers."""

    name = "Parquet"
    suffixes = r"(parquet|parq|pq)(\.\w+)?"
    rank = 10
    _indexes: Mapping[str, RangeIndex] = {}  # By file path, for range indexes that become a column.

    def scan(self, paths: Mapping[str, str]) -> tuple[list[int], pa.Schema]:
        footers = self.footers(paths.values())
        counts = [footer.rows for footer in footers]
        indexes = [range_index(footer.schema, footer.rows) if footer.rows else None for footer in footers]
        stored = {column for footer in footers if footer.rows for column in footer.schema.names}
        # pandas stores the index of one slice of a frame as a column, and that of the next as a range.
        if are_ids(indexes, counts) or any(index.column in stored for index in indexes if index):
            self._indexes = {path: index for path, index in zip(paths.values(), indexes, strict=True) if index}
        has_many_dictionaries = sum(footer.row_groups for footer in footers) > 1
        schemas = {
            name: with_index(schema, self._indexes[path]) if path in self._indexes else schema
            for (name, path), (rows, _, schema) in zip(paths.items(), footers, strict=True)
            if rows  # Writers guess the types of a file that has no rows.
        } or {list(paths)[-1]: footers[-1].schema}
        first_with: dict[pa.Schema, str] = {}
        for name, schema in schemas.items():
            first_with.setdefault(schema, name)
        fields = _merged(first_with, has_many_dictionaries)
        return counts, pa.schema(fields, _lasting_metadata(list(schemas.values())))

    def footers(self, paths: Iterable[str]) -> list[_Footer]:
        with ThreadPoolExecutor(THREADS) as threads:
            return list(threads.map(self._footer, paths))

    def tables(self, path: str) -> Iterator[pa.Table]:
        index, position, fitting = self._indexes.get(path), 0, FIRST_BATCH_ROWS
        with self._open(path) as file:
            for group in range(file.num_row_groups):  # Nested dictionaries cannot be read across groups.
                rows = _batch_rows(file.metadata.row_group(group))
                for batch in file.iter_batches(min(rows, fitting), row_groups=[group], use_threads=False):
                    # The footer's size counts a repeated value only once, so batches start small and grow by measured
                    # size.
                    fitting = min(8 * fitting, 1 + BATCH_BYTES * len(batch) // max(1, _decoded_bytes(batch)))
                    file.reader.set_batch_size(min(rows, fitting))
                    table = pa.Table.from_batches([batch])
                    if index:
                        ids = index.ids[position : position + len(table)]
                        table = table.append_column(index.column, pa.array(ids, pa.int64()))
                    position += len(table)
                    yield table

    @contextmanager
    def _open(self, path: str) -> Iterator[pq.ParquetFile]:
        with self.filesystem.open_input_file(path) as stream:
            yield pq.ParquetFile(
                stream,
                buffer_size=2**20,  # With this and no pre_buffer, a huge row group is read page by page.
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",  # Spark's own unit. In nanoseconds, the year 9999 wraps around.
                page_checksum_verification=True,
            )

    def _footer(self, path: str) -> _Footer:
        with blaming(path, self.name), self._open(path) as file:
            for column, count in Counter(file.schema_arrow.names).items():
                if count > 1:
                    raise InputError(f"it has {count} columns named {column!r}")
            # Some writers leave the file's own count too low. A reader goes by the row groups.
            rows = sum(file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
            if rows < file.metadata.num_rows:
                raise InputError(f"its footer and its row groups disagree: {file.metadata.num_rows} rows, and {rows}")
            return _Footer(rows, file.num_row_groups, file.schema_arrow)


def _batch_rows(group: pq.RowGroupMetaData) -> int:
    return int(min(BATCH_ROWS, 1 + BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))


def _decoded_bytes(batch: pa.RecordBatch) -> int:
    """Return a batch's size without its dictionary columns, whose size does not depend on the number of rows."""
    return sum(column.get_total_buffer_size() for column in batch.columns if "dictionary<" not in str(column.type))


def _merged(schemas: Mapping[pa.Schema, str], has_many_dictionaries: bool) -> list[pa.Field]:
    """Merge the fields of several schemas. `schemas` maps each to the name of a file that has it, for errors."""
    fields: dict[str, tuple[pa.Field, str]] = {}
    for schema, name in schemas.items():
        for field in map(_with_wide_indices, schema) if has_many_dictionaries else schema:
            known, known_from = fields.setdefault(field.name, (field, name))
            try:
                fields[field.name] = _merge_fields(known, field), known_from
            except (pa.ArrowTypeError, pa.ArrowInvalid):
                raise InputError(
                    f"the column {field.name!r} is {known.type} in {known_from}, but {field.type} in {name}"
                ) from None
    return [
        field if all(name in schema.names for schema in schemas) else field.with_nullable(True)
        for name, (field, _) in fields.items()
    ]


def _with_wide_indices(field: pa.Field) -> pa.Field:
    """Widen a field's dictionary indices to 32 bits. pandas' 8 bits may overflow once row groups are combined."""
    kind = field.type
    if pa.types.is_dictionary(kind) and kind.index_type.bit_width < 32:
        indices = pa.int32() if pa.types.is_signed_integer(kind.index_type) else pa.uint32()
        kind = pa.dictionary(indices, kind.value_type, kind.ordered)
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_with_wide_indices, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_with_wide_indices(kind.key_field), _with_wide_indices(kind.item_field), kind.keys_sorted)
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(_with_wide_indices(kind.value_field))
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.list_(_with_wide_indices(kind.value_field), getattr(kind, "list_size", -1))
    return field if kind == field.type else field.with_type(kind)


def _merge_fields(first: pa.Field, second: pa.Field) -> pa.Field:
    """Merge two types of one column, such as string and large_string. Integers and floats are refused, as lossy."""
    if first.type != second.type and _is_text(first.type) and _is_text(second.type):
        return first.with_type(pa.large_string()).with_nullable(True)
    alike = str(first.type).replace("large_", "") == str(second.type).replace("large_", "")
    pair = [pa.schema([first]), pa.schema([second])]
    return pa.unify_schemas(pair, promote_options="permissive" if alike else "default").field(0)


def _is_text(kind: pa.DataType) -> bool:
    values = kind.value_type if pa.types.is_dictionary(kind) else kind
    return values in (pa.string(), pa.large_string(), pa.string_view())


def _lasting_metadata(schemas: Sequence[pa.Schema]) -> dict[bytes, bytes]:
    """Return the input's schema metadata that also applies to the output, without keys on which the files disagree."""
    others = [schema.metadata or {} for schema in schemas[1:]]
    kept = {
        key: value
        for key, value in (schemas[0].metadata or {}).items()
        if not _OF_THE_FILE.fullmatch(key) and (key == b"geo" or all(each.get(key, value) == value for each in others))
    }
    return kept | lasting_notes(schemas[0])
