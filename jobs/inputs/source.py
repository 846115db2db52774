"""A job's input: its files in order, their common schema, and any stretch of their rows."""

import hashlib
import itertools
import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import PurePosixPath
from urllib.parse import unquote

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from ..storage.paths import without_secrets
from . import json_lines
from .listing import data_files, is_json_lines, locate

logger = logging.getLogger("rayform")

BATCH_ROWS = 512
TAIL_BYTES = 64 * 1024


class MissingInput(ValueError):
    """This machine cannot see the input."""


class InputFile(msgspec.Struct):
    """A file as the manifest records it."""

    name: str
    """Its path under the input's folder, so that the folder may move."""
    bytes: int
    rows: int
    tail_sha256: str
    """A hash of its end, where Parquet has its statistics. It tells most edits that keep the size."""


class Source:
    """Opening it reads the footers of Parquet files, and all of JSON Lines. Bad input is a ValueError."""

    def __init__(self, location: str, *, output: str | None = None, text_columns: Collection[str] = ()) -> None:
        shown = without_secrets(location)
        try:
            self._filesystem, pattern = locate(location)
            self._root, found = data_files(self._filesystem, pattern, output and locate(output)[1])
        except OSError as error:
            raise MissingInput(f"cannot read the input {shown}: {error}") from None
        if not found:
            raise MissingInput(f"found no Parquet or JSON Lines file at {shown}")
        sizes = {str(PurePosixPath(info.path).relative_to(self._root)): info.size for info in found if info.size}
        if not sizes:
            raise ValueError(f"the input {shown} is empty")
        if empty := [info.path for info in found if not info.size and not is_json_lines(info.path)]:
            logger.warning("skipping %d of the input's files, which have no bytes, such as %s", len(empty), empty[0])
        self._is_json_lines = is_json_lines(found[0].path)
        with ThreadPoolExecutor(16) as threads:  # Each look at a remote file is a round trip.
            tails = list(threads.map(self._tail_hash, sizes, sizes.values()))
            if self._is_json_lines:
                counts, self._stored_schema = self._scan_json_lines(sizes, text_columns)
            else:
                counts, self._stored_schema = _merge_footers(sizes, threads.map(self._footer, sizes))
        self.files = list(itertools.starmap(InputFile, zip(sizes, sizes.values(), counts, tails, strict=True)))
        self.rows = sum(counts)
        self.schema = self._stored_schema
        for field in _partition_fields(sizes):
            if field.name not in self.schema.names:
                self.schema = self.schema.append(field)

    def path_of(self, name: str) -> str:
        return str(PurePosixPath(self._root, name))

    def read(self, spans: Iterable[range]) -> Iterator[pa.Table]:
        """A table for each of the ascending, disjoint spans of rows, in one pass that holds little else."""
        spans = iter(spans)
        span = next(spans, None)
        pieces: list[pa.Table] = []
        for stretch, tables in self._stretches():
            position = stretch.start
            while span is not None and position < stretch.stop and span.start < stretch.stop:
                table = next(tables)
                while span is not None and span.start < position + len(table):
                    start = max(span.start, position)
                    pieces.append(table.slice(start - position, span.stop - start))
                    if span.stop > position + len(table):
                        break
                    yield pa.concat_tables(pieces)
                    span, pieces = next(spans, None), []
                position += len(table)
            if span is None:
                return

    def _stretches(self) -> Iterator[tuple[range, Iterator[pa.Table]]]:
        """The rows of each file. A file is opened only when its tables are asked for."""
        start = 0
        for file in self.files:
            yield range(start, start + file.rows), self._tables(file)
            start += file.rows

    def _tables(self, file: InputFile) -> Iterator[pa.Table]:
        with self._blaming(file.name) as path:
            if self._filesystem.get_file_info(path).size != file.bytes:
                raise ValueError("it has changed since the job started")
            for table in self._json_tables(path) if self._is_json_lines else self._parquet_tables(path):
                yield self._conformed(table, _partition_values(file.name))
            raise ValueError(f"it ends before the {file.rows} rows that it had when the job started")

    def _parquet_tables(self, path: str) -> Iterator[pa.Table]:
        with self._open_parquet(path) as file:
            for group in range(file.num_row_groups):  # Nested dictionaries cannot be read across groups.
                for batch in file.iter_batches(BATCH_ROWS, row_groups=[group], use_threads=False):
                    yield pa.Table.from_batches([batch])

    def _json_tables(self, path: str) -> Iterator[pa.Table]:
        records = json_lines.records(self._filesystem, path)
        while rows := list(itertools.islice(records, BATCH_ROWS)):
            yield json_lines.table_of(rows, self._stored_schema)

    def _conformed(self, table: pa.Table, partition: dict[str, str | None]) -> pa.Table:
        present = set(table.column_names)
        columns = [
            table[field.name] if field.name in present else pa.repeat(pa.scalar(partition.get(field.name)), len(table))
            for field in self.schema
        ]
        cast = [
            column if column.type == field.type else column.cast(field.type)
            for column, field in zip(columns, self.schema, strict=True)
        ]
        return pa.Table.from_arrays(cast, schema=self.schema)

    @contextmanager
    def _open_parquet(self, path: str) -> Iterator[pq.ParquetFile]:
        with self._filesystem.open_input_file(path) as stream:
            yield pq.ParquetFile(
                stream,
                buffer_size=2**20,  # With this and no pre_buffer, a huge row group is read page by page.
                pre_buffer=False,
                coerce_int96_timestamp_unit="us",  # Spark's own unit. In nanoseconds, the year 9999 wraps around.
                page_checksum_verification=True,
            )

    def _footer(self, name: str) -> tuple[int, pa.Schema]:
        with self._blaming(name) as path, self._open_parquet(path) as file:
            for column, count in Counter(file.schema_arrow.names).items():
                if count > 1:
                    raise ValueError(f"it has {count} columns named {column!r}")
            return file.metadata.num_rows, file.schema_arrow

    def _scan_json_lines(self, names: Iterable[str], text_columns: Collection[str]) -> tuple[list[int], pa.Schema]:
        shape, counts = json_lines.Shape(), []
        for name in names:
            counts.append(0)
            with self._blaming(name) as path:
                for record in json_lines.records(self._filesystem, path):
                    shape.observe(record)
                    counts[-1] += 1
        return counts, shape.schema(text_columns)

    def _tail_hash(self, name: str, size: int) -> str:
        with self._blaming(name) as path, self._filesystem.open_input_file(path) as file:
            return hashlib.sha256(file.read_at(min(size, TAIL_BYTES), max(0, size - TAIL_BYTES))).hexdigest()

    @contextmanager
    def _blaming(self, name: str) -> Iterator[str]:
        path = self.path_of(name)
        try:
            yield path
        except (OSError, ValueError, pa.ArrowException) as error:
            kind = "JSON Lines" if self._is_json_lines else "Parquet"
            raise ValueError(f"cannot read {path} as {kind}: {error}") from None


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


def _partition_values(name: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in PurePosixPath(name).parent.parts if "=" in folder)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def _partition_fields(names: Iterable[str]) -> list[pa.Field]:
    """A hive partition is an integer only if that keeps every spelling: `zip=02134` is text."""
    integral: dict[str, bool] = {}
    for name in names:
        for key, value in _partition_values(name).items():
            fits = value is None or re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) is not None
            integral[key] = integral.get(key, True) and fits
    return [pa.field(key, pa.int64() if is_integer else pa.string()) for key, is_integer in integral.items()]
