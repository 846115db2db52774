"""Parquet files as Arrow tables of one schema."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import ClassVar

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from .base import BATCH_ROWS, THREADS, blaming


class Parquet:
    """A scan reads only the footers."""

    name: ClassVar = "Parquet"
    may_be_empty: ClassVar = False

    def __init__(self, filesystem: fs.FileSystem) -> None:
        self._filesystem = filesystem

    def scan(self, paths: Mapping[str, str], text_columns: Collection[str]) -> tuple[list[int], pa.Schema]:
        with ThreadPoolExecutor(THREADS) as threads:
            return _merge_footers(paths, threads.map(self._footer, paths.values()))

    def tables(self, path: str) -> Iterator[pa.Table]:
        with self._open(path) as file:
            for group in range(file.num_row_groups):  # Nested dictionaries cannot be read across groups.
                for batch in file.iter_batches(BATCH_ROWS, row_groups=[group], use_threads=False):
                    yield pa.Table.from_batches([batch])

    @contextmanager
    def _open(self, path: str) -> Iterator[pq.ParquetFile]:
        with self._filesystem.open_input_file(path) as stream:
            yield pq.ParquetFile(
                stream,
                buffer_size=2**20,  # With this and no pre_buffer, a huge row group is read page by page.
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",  # Spark's own unit. In nanoseconds, the year 9999 wraps around.
                page_checksum_verification=True,
            )

    def _footer(self, path: str) -> tuple[int, pa.Schema]:
        with blaming(path, self.name), self._open(path) as file:
            for column, count in Counter(file.schema_arrow.names).items():
                if count > 1:
                    raise ValueError(f"it has {count} columns named {column!r}")
            return file.metadata.num_rows, file.schema_arrow


def _merge_footers(names: Iterable[str], footers: Iterable[tuple[int, pa.Schema]]) -> tuple[list[int], pa.Schema]:
    counts: list[int] = []
    first_with: dict[pa.Schema, str] = {}
    for name, (rows, schema) in zip(names, footers, strict=True):
        counts.append(rows)
        if rows:  # Writers guess the types of a file that has no rows.
            first_with.setdefault(schema, name)
    schemas = first_with or {schema: name}
    fields: dict[str, tuple[pa.Field, str]] = {}
    for schema, name in schemas.items():
        for field in schema:
            known, known_from = fields.setdefault(field.name, (field, name))
            try:
                fields[field.name] = _merge_fields(known, field), known_from
            except (pa.ArrowTypeError, pa.ArrowInvalid):
                raise ValueError(
                    f"the column {field.name!r} is {known.type} in {known_from}, but {field.type} in {name}"
                ) from None
    merged = [
        field if all(name in schema.names for schema in schemas) else field.with_nullable(True)
        for name, (field, _) in fields.items()
    ]
    return counts, pa.schema(merged, _lasting_metadata(next(iter(schemas))))


def _merge_fields(first: pa.Field, second: pa.Field) -> pa.Field:
    """The same values in another layout merge. Integers and floats do not, since that would round."""
    if first.type != second.type and _is_text(first.type) and _is_text(second.type):
        return first.with_type(pa.large_string()).with_nullable(True)
    alike = str(first.type).replace("large_", "") == str(second.type).replace("large_", "")
    pair = [pa.schema([first]), pa.schema([second])]
    return pa.unify_schemas(pair, promote_options="permissive" if alike else "default").field(0)


def _is_text(kind: pa.DataType) -> bool:
    values = kind.value_type if pa.types.is_dictionary(kind) else kind
    return values in (pa.string(), pa.large_string(), pa.string_view())


def _lasting_metadata(schema: pa.Schema) -> dict[bytes, bytes]:
    """What stays true of the output. Spark's metadata, for one, would hide the added columns from it."""
    metadata = {key: value for key, value in (schema.metadata or {}).items() if key == b"geo"}
    if pandas := schema.pandas_metadata:  # Without it, pandas reads integers with gaps as floats.
        pandas["index_columns"] = [index for index in pandas.get("index_columns", ()) if isinstance(index, str)]
        pandas["column_indexes"] = []
        metadata[b"pandas"] = json.dumps(pandas).encode()
    return metadata
