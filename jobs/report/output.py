"""The rows that a report reads: an output folder, or a table that `map_table` returned."""

import bisect
import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ...params.errors import InputError, StorageError
from ..sources.tables import take
from ..steps.task_list import ONLY_STEP
from ..store.directory import Store
from ..store.folder import MANIFEST, REPORT, SUCCESS
from ..store.migrations import read_manifest
from ..store.parts import DamagedPart, Footer, shard_of
from .job import JobInfo, StepInfo
from .tallies import Place

BATCH_ROWS = 4096
BATCH_BYTES = 8 * 2**20


class Output(ABC):
    name: str
    job: JobInfo
    schema: pa.Schema | None
    """The output's schema, or None until the job has written a file."""
    has_success: bool
    left_out: dict[str, str]
    """The output files that cannot be read, each with the reason."""

    @abstractmethod
    def batches(self, columns: list[str]) -> Iterator[tuple[Place, pa.RecordBatch]]:
        """Yield batches of all rows in `row_index` order, each with the location of its first row."""

    @abstractmethod
    def rows_at(self, places: Iterable[Place], columns: list[str]) -> Iterator[tuple[Place, pa.RecordBatch]]:
        """Yield a batch of one row for each place."""


class Folder(Output):
    """A reader of a job's output folder. It takes no lock and changes no row, so the job may still be running."""

    def __init__(self, location: str) -> None:
        self.store = Store(location)
        self.name = self.store.name
        if self.store.is_file():
            raise InputError(f"{self.name} is a file; give the folder that a job wrote")
        listing = self.store.listing()
        if MANIFEST not in listing:
            reason = f"it has no {MANIFEST}" if listing else "it is empty or does not exist"
            raise InputError(f"{self.name} is not the output of a job: {reason}")
        try:
            self.job = JobInfo.of_manifest(read_manifest(json.loads(self.store.read(MANIFEST))))
        except ValueError as error:
            raise InputError(f"cannot read the {MANIFEST} of {self.name}: {error}") from None
        self.has_success, self.left_out, self.schema = SUCCESS in listing, {}, None
        self._parts: list[str] = []
        self.samples = 0
        """The total number of rows in the readable output files."""
        for _, name in sorted((shard, name) for name in listing if (shard := shard_of(name)) is not None):
            self._add_part(name)

    def batches(self, columns: list[str]) -> Iterator[tuple[Place, pa.RecordBatch]]:
        for part in self._parts:
            with self._open(part) as file:
                for position, group in zip(_group_starts(file), range(file.num_row_groups), strict=False):
                    for rows in _read(file, group, columns):
                        yield Place(part, position), rows
                        position += len(rows)

    def rows_at(self, places: Iterable[Place], columns: list[str]) -> Iterator[tuple[Place, pa.RecordBatch]]:
        for part, in_part in itertools.groupby(sorted(set(places)), lambda place: place.part):
            with self._open(part) as file:
                starts, positions = _group_starts(file), [place.position for place in in_part]
                for group in sorted({bisect.bisect(starts[:-1], position) - 1 for position in positions}):
                    start = starts[group]
                    for rows in _read(file, group, columns):
                        for position in positions:
                            if start <= position < start + len(rows):
                                yield Place(part, position), rows.slice(position - start, 1)
                        if (start := start + len(rows)) > positions[-1]:
                            break

    def write_report(self, page: str) -> str:
        """Write the page into the folder, and return its location."""
        self.store.commit(REPORT, page.encode(), lambda: None)
        return f"{self.name.rstrip('/')}/{REPORT}"

    def _add_part(self, part: str) -> None:
        try:
            with self.store.open(part) as file:
                footer = Footer.read(file)
            names = footer.schema.names
            if self.job.prefix + "row_index" not in names or names != (self.schema or footer.schema).names:
                raise DamagedPart("has other columns than the job's")
        except DamagedPart as damage:
            self.left_out[part] = str(damage)
        except FileNotFoundError:
            self.left_out[part] = "went missing"
        else:
            self.schema = self.schema or footer.schema
            self.samples += footer.samples
            self._parts.append(part)

    @contextmanager
    def _open(self, part: str) -> Iterator[pq.ParquetFile]:
        try:
            with self.store.open(part) as stream:
                yield pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"cannot read {part} in {self.name}: {error}") from None


def _read(file: pq.ParquetFile, group: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
    metadata = file.metadata.row_group(group)
    leaves = map(metadata.column, range(metadata.num_columns))
    size = sum(leaf.total_uncompressed_size for leaf in leaves if leaf.path_in_schema.startswith(tuple(columns)))
    rows = min(BATCH_ROWS, 1 + BATCH_BYTES * metadata.num_rows // max(1, size))
    yield from file.iter_batches(rows, row_groups=[group], columns=columns, use_threads=False)


def _group_starts(file: pq.ParquetFile) -> list[int]:
    """Return the position at which each row group starts, and the end of the last."""
    sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
    return list(itertools.accumulate(sizes, initial=0))


class Table(Output):
    """An in-memory table of answers. It has no manifest, so its steps are inferred from its column names."""

    def __init__(self, table: pa.Table, prefix: str | None) -> None:
        self.name, self.has_success, self.left_out = "table", True, {}
        prefix = _prefix(table.schema) if prefix is None else prefix
        steps = [
            name
            for each in table.schema
            if each.name.endswith("_info") and _may_be_details(each.type)
            if (name := each.name.removeprefix(prefix).removesuffix("_info")) and prefix + name in table.schema.names
        ]
        steps = [] if prefix + "sample_index" in table.schema.names else steps
        needed = ("row_index", "valid", "error")
        if missing := [prefix + name for name in needed if prefix + name not in table.schema.names]:
            raise InputError(f"the table has no column {missing[0]!r}; give a table as map_table returned it")
        keys = [prefix + name for name in ("row_index", "chunk_index", "sample_index")]
        order = table.select([key for key in keys if key in table.schema.names])
        self._order = np.lexsort([np.asarray(column.fill_null(0)) for column in order.columns[::-1]])
        self._table, self.schema = table, table.schema
        rows = len(order[0].unique())
        self.job = JobInfo({name: StepInfo(name) for name in steps or [ONLY_STEP]}, bool(steps), prefix, rows)

    def batches(self, columns: list[str]) -> Iterator[tuple[Place, pa.RecordBatch]]:
        for start in range(0, len(self._order), BATCH_ROWS):
            yield self._slice(start, BATCH_ROWS, columns)

    def rows_at(self, places: Iterable[Place], columns: list[str]) -> Iterator[tuple[Place, pa.RecordBatch]]:
        return (self._slice(place.position, 1, columns) for place in set(places))

    def _slice(self, start: int, length: int, columns: list[str]) -> tuple[Place, pa.RecordBatch]:
        positions = self._order[start : start + length]
        rows = take(self._table.select(columns), np.sort(positions).tolist())
        if (np.diff(positions) < 0).any():  # The user sorted the table by something else.
            rows = rows.take(positions.argsort().argsort())
        return Place("", start), pa.record_batch(
            [column.combine_chunks() for column in rows.columns], schema=rows.schema
        )


def _may_be_details(kind: pa.DataType) -> bool:
    """Return whether a type could be a step's `_info` column: its struct, or null if pandas saw no values."""
    return bool(pa.types.is_null(kind) or (pa.types.is_struct(kind) and "answered_by" in kind.names))


def _prefix(schema: pa.Schema) -> str:
    prefixes = [name.removesuffix("row_index") for name in schema.names if name.endswith("row_index")]
    prefixes = [prefix for prefix in prefixes if prefix + "valid" in schema.names]
    if len(prefixes) > 1:
        raise InputError(f"the table has several sets of answers; set output_prefix to one of {prefixes}")
    return prefixes[0] if prefixes else ""
