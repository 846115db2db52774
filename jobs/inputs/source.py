"""A job's input: its files in order, their common schema, and any stretch of their rows."""

import hashlib
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from urllib.parse import unquote

import msgspec
import pyarrow as pa
from pyarrow import fs

from ..storage.filesystems import locate
from ..storage.paths import without_secrets
from .base import THREADS, blaming
from .listing import data_files, format_of

logger = logging.getLogger("rayform")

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
        if empty := [info.path for info in found if not info.size and not format_of(info.path).may_be_empty]:
            logger.warning("skipping %d of the input's files, which have no bytes, such as %s", len(empty), empty[0])
        self._stamps = {info.path: _stamp(info) for info in found if info.size}
        self._format = format_of(found[0].path)(self._filesystem)
        with ThreadPoolExecutor(THREADS) as threads:
            tails = list(threads.map(self._tail_hash, sizes, sizes.values()))
        counts, self.schema = self._format.scan({name: self.path_of(name) for name in sizes}, text_columns)
        self.files = list(itertools.starmap(InputFile, zip(sizes, sizes.values(), counts, tails, strict=True)))
        self.rows = sum(counts)
        for field in _partition_fields(sizes):
            if field.name not in self.schema.names:
                self.schema = self.schema.append(field)

    def path_of(self, name: str) -> str:
        return str(PurePosixPath(self._root, name))

    def has_changed(self) -> bool:
        """Whether a file is gone, or has another size or time than when the input was opened."""
        with ThreadPoolExecutor(THREADS) as threads:
            now = threads.map(self._filesystem.get_file_info, self._stamps)
            return list(map(_stamp, now)) != list(self._stamps.values())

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
        path = self.path_of(file.name)
        with blaming(path, self._format.name):
            if self._filesystem.get_file_info(path).size != file.bytes:
                raise ValueError("it has changed since the job started")
            for table in self._format.tables(path):
                yield self._conformed(table, _partition_values(file.name))
            raise ValueError(f"it ends before the {file.rows} rows that it had when the job started")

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

    def _tail_hash(self, name: str, size: int) -> str:
        path = self.path_of(name)
        with blaming(path, self._format.name), self._filesystem.open_input_file(path) as file:
            return hashlib.sha256(file.read_at(min(size, TAIL_BYTES), max(0, size - TAIL_BYTES))).hexdigest()


def _stamp(info: fs.FileInfo) -> tuple[int | None, int | None]:
    return info.size, info.mtime_ns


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
