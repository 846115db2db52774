"""A job's input: its files in order, their common schema, and any stretch of their rows."""

import copy
import hashlib
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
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
from .base import THREADS, blaming
from .image_files import ImageFiles
from .listing import data_files, format_of, reader_for
from .options import ReadOptions
from .parquet import Parquet

logger = logging.getLogger("rayform")

TAIL_BYTES = 64 * 1024
HASHED_AT_ONCE = 4 * 2**20
PIECE_BYTES = 32 * 2**20
"""Of the tables in which a span of rows comes. The last batch may take one past it."""


class MissingInput(InputError):
    """This machine cannot see the input."""


class InputFile(msgspec.Struct):
    """A file as the manifest records it."""

    name: str
    """Its path under the input's folder, so that the folder may move."""
    bytes: int
    rows: int
    tail_sha256: str
    """A hash of its end, where Parquet has its statistics. It tells most edits that keep the size.

    An image file has none: the part that holds its row has a hash of all of it.
    """


class Source:
    """Opening it reads the footers of Parquet files, and all of files of text. Bad input is an InputError."""

    def __init__(
        self,
        location: str,
        *,
        output: str | None = None,
        text_columns: Collection[str] = (),
        options: ReadOptions | None = None,
        scan: bool = True,
        may_be_empty: bool = False,
    ) -> None:
        """Without `scan` its files are only listed, and `only` opens them. `may_be_empty` is for a folder or a glob."""
        shown = without_secrets(location)
        try:
            self._filesystem, pattern = locate(location)
            self._root, found = data_files(self._filesystem, pattern, output and locate(output)[1])
        except OSError as error:
            raise MissingInput(f"cannot read the input {shown}: {error}") from None
        if not found and not (may_be_empty and _is_folder_or_glob(pattern, self._root)):
            raise MissingInput(f"found no Parquet, JSON Lines, CSV, text or image file at {shown}")
        self._text_columns = text_columns
        self._options = options or ReadOptions()
        self._format = (
            reader_for(found[0].path, self._filesystem, self._options) if found else Parquet(self._filesystem)
        )
        self.is_of_images = isinstance(self._format, ImageFiles)
        self.folder = _folder_of(location, pattern, self._root)
        """Where the paths in its cells start from."""
        kept = [info for info in found if info.size or self.is_of_images]
        self._sizes = {str(PurePosixPath(info.path).relative_to(self._root)): info.size for info in kept}
        if not kept and not may_be_empty:
            raise InputError(f"the input {shown} is empty")
        if empty := [info.path for info in found if not info.size and not format_of(info.path).may_be_empty]:
            logger.warning("skipping %d of the input's files, which have no bytes, such as %s", len(empty), empty[0])
        self.versions = dict(zip(self._sizes, map(self._version, kept), strict=True))
        """For each file's name, a text that changes whenever the file is written."""
        self._scan(list(self._sizes) if scan else [])

    def only(self, names: Sequence[str]) -> Self:
        """These of its files, in this order, as if there were no others."""
        source = copy.copy(self)
        source._format = type(self._format)(self._filesystem, self._options)
        source.versions = {name: self.versions[name] for name in names}
        source._scan(names)
        return source

    def _scan(self, names: Sequence[str]) -> None:
        sizes, paths = [self._sizes[name] for name in names], {name: self.path_of(name) for name in names}
        with ThreadPoolExecutor(THREADS) as threads:
            tails = [""] * len(names) if self.is_of_images else list(threads.map(self._tail_hash, names, sizes))
        counts, self.schema = self._format.scan(paths, self._text_columns) if names else ([], pa.schema([]))
        self.files = list(itertools.starmap(InputFile, zip(names, sizes, counts, tails, strict=True)))
        self.rows = sum(counts)
        starts = dict(zip(paths.values(), itertools.accumulate(counts, initial=0), strict=False))
        self.faults = {starts[path] + row: fault for (path, row), fault in self._format.faults.items()}
        """Why a row must fail without a request, by its position in the input."""
        for field in _partition_fields(names):
            if field.name not in self.schema.names:
                self.schema = self.schema.append(field)

    def path_of(self, name: str) -> str:
        return str(PurePosixPath(self._root, name))

    def has_changed(self) -> bool:
        """Whether a file is gone, or has another size or time than when the input was opened."""
        with ThreadPoolExecutor(THREADS) as threads:
            now = threads.map(self._filesystem.get_file_info, map(self.path_of, self.versions))
            return list(map(self._version, now)) != list(self.versions.values())

    def file_digests(self, names: Iterable[str]) -> list[str]:
        """Of whole files. One that cannot be read has the empty digest."""
        with ThreadPoolExecutor(THREADS) as threads:
            return list(threads.map(self._file_digest, names))

    def read(self, spans: Iterable[Sequence[int]]) -> Iterator[pa.Table]:
        """A table for each of the ascending, disjoint spans of rows, in one pass that holds little else.

        A span is a range, or a list of ascending positions.
        """
        return (pa.concat_tables(pieces) for pieces in self.read_in_pieces(spans))

    def read_in_pieces(self, spans: Iterable[Sequence[int]]) -> Iterator[Iterator[pa.Table]]:
        """Likewise, for spans that may not fit in memory. Each must be read to its end before the next."""
        spans, ahead = itertools.tee(spans)
        slices = self._slices(itertools.chain.from_iterable(map(_runs, ahead)))
        return (_pieces(slices, len(span)) for span in spans)

    def _slices(self, spans: Iterator[range]) -> Iterator[pa.Table]:
        """The spans' rows, in tables of which none has rows of two spans."""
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
        """The rows of each file. A file is opened only when its tables are asked for."""
        start = 0
        for file in self.files:
            yield range(start, start + file.rows), self._tables(file)
            start += file.rows

    def _tables(self, file: InputFile) -> Iterator[pa.Table]:
        path = self.path_of(file.name)
        with blaming(path, self._format.name):
            if not self.is_of_images and self._filesystem.get_file_info(path).size != file.bytes:
                raise InputError("it has changed since the job started")
            for table in self._format.tables(path):
                yield self._conformed(table, _partition_values(file.name))
            raise InputError(f"it ends before the {file.rows} rows that it had when the job started")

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

    def _version(self, info: fs.FileInfo) -> str:
        """On a disk, a program can set a file's time back, but not the time of its last change."""
        if info.is_file and isinstance(self._filesystem, fs.LocalFileSystem):
            return f"{info.size} {Path(info.path).stat().st_ctime_ns}"
        return f"{info.size} {info.mtime_ns}"

    def _tail_hash(self, name: str, size: int) -> str:
        path = self.path_of(name)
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


def _pieces(slices: Iterator[pa.Table], rows: int) -> Iterator[pa.Table]:
    """The next `rows` rows."""
    while rows:
        piece, size = [], 0
        while rows and size < PIECE_BYTES:
            piece.append(table := next(slices))
            rows -= len(table)
            size += table.get_total_buffer_size()
        yield pa.concat_tables(piece)


def _folder_of(location: str, pattern: str, root: str) -> str:
    """`root` as a location: the input's, less what `pattern` has below it."""
    if not is_uri(location):
        return root
    uri, below = Uri.parse(location), len(PurePosixPath(pattern).relative_to(root).parts)
    place = uri.place.rstrip("/").rsplit("/", below)[0]
    return f"{uri.scheme}://{uri.user}{place}{'?' * bool(uri.query)}{uri.query}"


def _is_folder_or_glob(pattern: str, root: str) -> bool:
    """`root` is as much of `pattern` as exists."""
    below = PurePosixPath(pattern).relative_to(root).parts
    return not below or re.search(r"[*?[]", below[0]) is not None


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
