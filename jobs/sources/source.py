"""`Source`, a job's input: its files in order, their common schema, and access to any range of their rows."""

import bisect
import copy
import hashlib
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Self
from urllib.parse import unquote

import msgspec
import pyarrow as pa
from pyarrow import fs

from ...params.errors import InputError
from ..files.filesystems import locate
from ..files.paths import is_uri, without_secrets
from ..files.uris import Uri
from ..media.ahead import read_ahead
from .base import PATH_COLUMN, THREADS, ColumnUse, Format, blaming
from .listing import data_files, format_of, input_format, table_format
from .options import ReadOptions
from .parquet import Parquet

logger = logging.getLogger("rayform")

TAIL_BYTES = 64 * 1024
HASHED_AT_ONCE = 4 * 2**20
FILE_ROWS_BYTES = 4 * 2**20  # Like PIECE_BYTES, for documents, whose rows are large.
KEPT_BYTES = 64 * 2**20
PIECE_BYTES = 32 * 2**20
"""The target size of each table that `read_in_pieces` yields. Its last batch may push a table past this."""


class MissingInput(InputError):
    """The input does not exist or cannot be accessed from this machine."""


class InputFile(msgspec.Struct):
    """A file as the manifest records it."""

    name: str
    """The file's path relative to the input's folder, so that the folder can be moved."""
    bytes: int
    rows: int
    tail_sha256: str
    """A hash of the file's end, where Parquet keeps its statistics. It detects most edits that keep the size.

    It is empty for an opaque file, such as an image, whose full hash is stored in the output file with its row.
    """


class _Faults(Mapping[int, str]):
    """A live view of a reader's errors for bad rows, keyed by each row's position in the whole input."""

    def __init__(self, reader: Format, paths: Iterable[str], counts: Iterable[int]) -> None:
        self._reader, self._paths, self._starts = reader, list(paths), list(itertools.accumulate(counts, initial=0))

    def __getitem__(self, position: int) -> str:
        if not 0 <= (file := bisect.bisect_right(self._starts, position) - 1) < len(self._paths):
            raise KeyError(position)
        return self._reader.faults[self._paths[file], position - self._starts[file]]

    def __iter__(self) -> Iterator[int]:
        starts = dict(zip(self._paths, self._starts, strict=False))
        return (starts[path] + row for path, row in list(self._reader.faults))

    def __len__(self) -> int:
        return len(self._reader.faults)


class Source:
    """A job's input files, read as one sequence of rows with one schema. Bad input raises InputError.

    Opening a source reads only the footers of Parquet files, but the whole of text files.
    """

    def __init__(
        self,
        location: str,
        *,
        output: str | None = None,
        reuse: str | None = None,
        text_columns: Collection[str] = (),
        needed_columns: Collection[str] = (),
        image_columns: Collection[str] | None = None,
        options: ReadOptions | None = None,
        scan: bool = True,
        may_be_empty: bool = False,
    ) -> None:
        """List the input's files.

        Args:
            location: A file, folder, glob or URI.
            output: The job's output, which is left out of an input folder that holds it.
            reuse: An earlier output, which is left out likewise.
            text_columns: Columns that stay text where the files state no types.
            needed_columns: The names that the job mentions, by which a format finds its header.
            image_columns: The columns that the task shows as images, if it names any.
            options: How to read it.
            scan: Whether to open the files now. Otherwise `only` opens them.
            may_be_empty: Whether a folder or a glob may have no files.
        """
        shown, options = without_secrets(location), options or ReadOptions()
        table = None
        try:
            self._filesystem, pattern = locate(location)
            if table_kind := table_format(self._filesystem, pattern, options):
                table = table_kind(self._filesystem, options, ColumnUse())
                self._root, found = table.data_files(location, pattern)
            else:
                skipped = [locate(each)[1] for each in (output, reuse) if each]
                self._root, found = data_files(self._filesystem, pattern, skipped, options, needed_columns)
        except OSError as error:
            raise MissingInput(f"cannot read the input {shown}: {error}") from None
        if not found and not (may_be_empty and _is_folder_or_glob(self._filesystem, pattern, self._root)):
            raise MissingInput(f"found no Parquet, JSON, CSV, workbook, document or image file at {shown}")
        kind = table_kind or (input_format(found[0].path, self._filesystem, options) if found else Parquet)
        self.table_version = table.version if table else None
        """The version at which a Delta or Iceberg table is read. Other inputs have none."""
        self.image_columns = kind.image_columns
        """The default of the task's `image_columns`."""
        shown_as_images = self.image_columns if image_columns is None else image_columns
        names = [str(PurePosixPath(info.path).relative_to(self._root)) for info in found]
        in_paths = {field.name for field in _partition_fields(names)}
        needed = tuple(name for name in dict.fromkeys(needed_columns) if name not in in_paths)
        columns = ColumnUse(needed, tuple(text_columns), tuple(shown_as_images))
        self._format = table or kind(self._filesystem, options, columns)
        self.folder = _folder_of(location, pattern, self._root)
        """The folder against which relative paths in the input's cells are resolved."""
        kept = [info for info in found if info.size or kind.is_opaque(info.path)]
        self._sizes = {str(PurePosixPath(info.path).relative_to(self._root)): info.size for info in kept}
        if not kept and not may_be_empty:
            raise InputError(f"the input {shown} is empty")
        if empty := [info.path for info in found if not (info.size or kind.may_be_empty or kind.is_opaque(info.path))]:
            logger.warning("skipping %d of the input's files, which have no bytes, such as %s", len(empty), empty[0])
        self.versions = dict(zip(self._sizes, map(self._version, kept), strict=True))
        """A version string for each file, by name, which changes whenever the file is written."""
        self._moved_from: dict[str, str] = {}
        self._scan(list(self._sizes) if scan else [])

    def only(self, names: Sequence[str], moved_from: Mapping[str, str] | None = None) -> Self:
        """Return a source of only the named files.

        `moved_from` maps a moved file to its original name, from which its `path` and partition values still come.
        """
        source = copy.copy(self)
        source._moved_from = dict(moved_from or {})
        source._format = self._format.unscanned()
        source.versions = {name: self.versions[name] for name in names}
        source._scan(names)
        return source

    def read_as(self, kind: type[Format]) -> None:
        """Switch to the format `kind`, and keep only the listed files that have its suffixes."""
        self._format = kind(self._filesystem, self._format.options, self._format.columns)
        pattern = re.compile(rf".*\.({kind.suffixes})", re.IGNORECASE | re.DOTALL)
        self.versions = {name: version for name, version in self.versions.items() if pattern.fullmatch(name)}

    def _scan(self, names: Sequence[str]) -> None:
        sizes, paths = [self._sizes[name] for name in names], {name: self.path_of(name) for name in names}
        with ThreadPoolExecutor(THREADS) as threads:
            hashed = [name for name, path in paths.items() if not self._format.is_opaque(path)]
            hashes = dict(zip(hashed, threads.map(self._tail_hash, hashed), strict=True))
        tails = [hashes.get(name, "") for name in names]
        counts, self.schema = self._format.scan(paths) if names else ([], pa.schema([]))
        self.files = list(itertools.starmap(InputFile, zip(names, sizes, counts, tails, strict=True)))
        self.rows = sum(counts)
        self._kept: dict[int, pa.Table] = {}
        self.faults: Mapping[int, str] = _Faults(self._format, paths.values(), counts)
        """An error message for each row that must fail without a request, by position. Reading may add entries."""
        first_names = [self._moved_from.get(name, name) for name in names]
        for field in _partition_fields(first_names) if self.table_version is None else ():  # A table's log has them.
            if field.name not in self.schema.names:
                self.schema = self.schema.append(field)
        self.row_schema = pa.schema([*self.schema, *self._format.hidden_fields], self.schema.metadata)
        """The schema of the tables that are read, which may have columns that the output does not keep."""

    def path_of(self, name: str) -> str:
        return str(PurePosixPath(self._root, name))

    @property
    def is_row_per_file(self) -> bool:
        return self._format.is_row_per_file

    @property
    def needs_parsing(self) -> bool:
        """Whether any file is a document such as a PDF, which is parsed as it is read."""
        return self.is_row_per_file and any(map(self._format.is_opaque, self.versions))

    def size_of(self, name: str) -> int:
        return int(self._sizes[name])

    def has_changed(self) -> bool:
        """Return whether any input file has been deleted, or has changed in size or time, since it was listed."""
        with ThreadPoolExecutor(THREADS) as threads:
            now = threads.map(self._filesystem.get_file_info, map(self.path_of, self.versions))
            return list(map(self._version, now)) != list(self.versions.values())

    def file_digests(self, names: Iterable[str]) -> list[str]:
        """Return a hash of each named file's whole content, or "" for a file that is missing or unreadable."""
        with ThreadPoolExecutor(THREADS) as threads:
            return list(threads.map(self._file_digest, names))

    def quick_digests(self, names: Iterable[str]) -> list[str]:
        """Return each file's `tail_sha256`, or for an opaque file the digest of all its bytes."""

        def digest(name: str) -> str:
            return self._file_digest(name) if self._format.is_opaque(name) else self._tail_hash(name)

        with ThreadPoolExecutor(THREADS) as threads:
            return list(threads.map(digest, names))

    def read(self, spans: Iterable[Sequence[int]]) -> Iterator[pa.Table]:
        """Yield one table for each span of rows, in a single streaming pass over the input.

        A span is a range or an ascending list of row positions. The spans must be ascending and must not overlap.
        """
        return (pa.concat_tables(list(each) or [self.schema.empty_table()]) for each in self.read_in_pieces(spans))

    def read_in_pieces(self, spans: Iterable[Sequence[int]], *, keep: bool = False) -> Iterator[Iterator[pa.Table]]:
        """Yield an iterator of tables for each span of rows, for spans too large for memory. Consume them in order.

        With `keep`, up to KEPT_BYTES of rows that are slow to read, such as PDFs, are cached until their next read.
        """
        spans, ahead = itertools.tee(spans)
        if self._format.is_row_per_file:
            rows = self._file_rows(itertools.chain.from_iterable(ahead), KEPT_BYTES * keep)
            return (map(pa.Table.combine_chunks, _pieces(rows, len(span), FILE_ROWS_BYTES)) for span in spans)
        slices = self._slices(itertools.chain.from_iterable(map(_runs, ahead)))
        return (_pieces(slices, len(span), PIECE_BYTES) for span in spans)

    def _file_rows(self, positions: Iterable[int], room: int) -> Iterator[pa.Table]:
        """Yield the rows of a one-row-per-file input, reading several files at once. Cache up to `room` bytes."""

        def read(position: int) -> tuple[int, pa.Table]:
            return position, self._kept.pop(position, None) or next(self._tables(self.files[position]))

        for position, row in read_ahead(read, positions, lambda result: result[1].nbytes):
            if (room := room - row.nbytes) > 0:
                self._kept[position] = row
            yield row

    def _slices(self, spans: Iterator[range]) -> Iterator[pa.Table]:
        """Yield the rows of `spans` as tables, none of which mixes rows from two spans."""
        span = next(spans, None)
        for stretch, tables in self._stretches():
            position = stretch.start
            while span is not None and position < stretch.stop and span.start < stretch.stop:
                table = next(tables)
                while span is not None and span.start < position + len(table):
                    start = max(span.start, position)
                    yield table.slice(start - position, span.stop - start)
                    if span.stop > position + len(table):
                        break
                    span = next(spans, None)
                position += len(table)
            if span is None:
                return

    def _stretches(self) -> Iterator[tuple[range, Iterator[pa.Table]]]:
        """Yield each file's range of row positions, and a lazy iterator of its tables."""
        start = 0
        for file in self.files:
            yield range(start, start + file.rows), self._tables(file)
            start += file.rows

    def _tables(self, file: InputFile) -> Iterator[pa.Table]:
        path = self.path_of(file.name)
        with blaming(path, self._format.name):
            if file.tail_sha256 and self._filesystem.get_file_info(path).size != file.bytes:
                raise InputError("it has changed since the job started")
            name = self._moved_from.get(file.name, file.name)
            for table in self._format.tables(path):
                if name != file.name and self._format.is_row_per_file:
                    table = table.drop_columns(PATH_COLUMN).append_column(PATH_COLUMN, [[name]])
                yield self._conformed(table, _partition_values(name))
            raise InputError(f"it ends before the {file.rows} rows that it had when the job started")

    def _conformed(self, table: pa.Table, partition: dict[str, str | None]) -> pa.Table:
        present, schema = set(table.column_names), self.row_schema
        columns = [
            table[field.name] if field.name in present else pa.repeat(pa.scalar(partition.get(field.name)), len(table))
            for field in schema
        ]
        cast = [
            column if column.type == field.type else column.cast(field.type)
            for column, field in zip(columns, schema, strict=True)
        ]
        return pa.Table.from_arrays(cast, schema=schema)

    def _version(self, info: fs.FileInfo) -> str:
        """Return a file's size and time as a version string. Local files use ctime, which programs cannot set back."""
        if info.is_file and isinstance(self._filesystem, fs.LocalFileSystem):
            return f"{info.size} {Path(info.path).stat().st_ctime_ns}"
        return f"{info.size} {info.mtime_ns}"

    def _tail_hash(self, name: str) -> str:
        path, size = self.path_of(name), self._sizes[name]
        with blaming(path, self._format.name), self._filesystem.open_input_file(path) as file:
            return hashlib.sha256(file.read_at(min(size, TAIL_BYTES), max(0, size - TAIL_BYTES))).hexdigest()

    def _file_digest(self, name: str) -> str:
        digest = hashlib.sha256()
        try:
            with self._filesystem.open_input_file(self.path_of(name)) as file:
                while block := file.read(HASHED_AT_ONCE):
                    digest.update(block)
        except (FileNotFoundError, PermissionError):
            return ""
        return digest.hexdigest()[:32]


def _runs(span: Sequence[int]) -> Iterator[range]:
    if isinstance(span, range):
        yield from [span] if span else []
        return
    for _, run in itertools.groupby(enumerate(span), lambda pair: pair[1] - pair[0]):
        rows = [row for _, row in run]
        yield range(rows[0], rows[-1] + 1)


def _pieces(slices: Iterator[pa.Table], rows: int, most_bytes: int) -> Iterator[pa.Table]:
    """Yield the next `rows` rows, in tables of about `most_bytes`."""
    while rows:
        piece, size = [], 0
        while rows and size < most_bytes:
            piece.append(table := next(slices))
            rows -= len(table)
            size += table.get_total_buffer_size()
        yield pa.concat_tables(piece)


def _folder_of(location: str, pattern: str, root: str) -> str:
    """Return `root` as a full path or URI, with the scheme, credentials and query of the input's `location`."""
    if not is_uri(location):
        return root
    uri, below = Uri.parse(location), len(PurePosixPath(pattern).relative_to(root).parts)
    place = uri.place.rstrip("/").rsplit("/", below)[0]
    return f"{uri.scheme}://{uri.user}{place}{'?' * bool(uri.query)}{uri.query}"


def _is_folder_or_glob(filesystem: fs.FileSystem, pattern: str, root: str) -> bool:
    """Return whether a pattern that matches no file is a folder or glob. `root` is its longest existing prefix."""
    below = PurePosixPath(pattern).relative_to(root).parts
    if not below or re.search(r"[*?[]", below[0]):
        return True
    # In a bucket, a folder vanishes with its last object.
    is_in_bucket = not isinstance(filesystem, fs.LocalFileSystem)
    return is_in_bucket and (format_of(pattern) is None or re.search(r"[*?[]", "".join(below)) is not None)


def _partition_values(name: str) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in PurePosixPath(name).parent.parts if "=" in folder)
    return {unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value) for key, value in pairs}


def _partition_fields(names: Iterable[str]) -> list[pa.Field]:
    """Return the Hive partition columns in these paths. One is an integer only if lossless: `zip=02134` is text."""
    integral: dict[str, bool] = {}
    for name in names:
        for key, value in _partition_values(name).items():
            fits = value is None or re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) is not None
            integral[key] = integral.get(key, True) and fits
    return [pa.field(key, pa.int64() if is_integer else pa.string()) for key, is_integer in integral.items()]
