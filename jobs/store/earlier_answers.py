"""Looks up one step's valid answers in an earlier output, which may be far larger than memory.

DuckDB holds each row's key and the place of its answers. The answers wait beside it in an Arrow file, which keeps
their types exactly. Both are in a temporary folder.
"""

import logging
import mmap
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...params.errors import StorageError, first_line
from ..sources.base import PATH_COLUMN
from ..steps.cell_keys import scratch_database
from ..steps.reusing import Reads, file_digest
from ..steps.step import POSITION
from .folder import OutputFolder
from .layout import ShardLayout
from .manifest import Manifest
from .migrations import own_stamp
from .parts import DamagedPart, Footer, Stamp, part_name, row_groups
from .stored_answers import answers_of, cells_of, column_of

logger = logging.getLogger("rayform")

PIECE_BYTES = 8 * 2**20
NEARBY_ROWS = 1000
"""A row is first looked up within this many rows of where its neighbours were found, since most tables keep order."""

# Equal rows that were sampled have different answers, so each takes the nearest.
_NEARBY = """
    SELECT position, arg_min(start, distance), arg_min(count, distance), arg_min(shift, distance) FROM (
        SELECT position, start, count, old.row - new.row AS shift,
            abs(4 * (shift - $shift) + 1) AS distance  -- No two rows tie.
        FROM (SELECT * FROM keys.in_order WHERE row BETWEEN $first + $shift AND $last + $shift) AS old
        JOIN (SELECT position, row, md5_number(cells) AS key FROM wanted) AS new USING (key)
    ) GROUP BY position
"""
_ANYWHERE = """
    WITH new AS MATERIALIZED (SELECT position, row, md5_number(cells) AS key FROM wanted)
    SELECT position, start, count, old.row - new.row FROM new JOIN (
        SELECT key, min(start) AS start, arg_min(count, start) AS count, min(row) AS row
        FROM keys.by_key SEMI JOIN new USING (key) GROUP BY key
    ) AS old USING (key)
"""


@dataclass(frozen=True)
class Match:
    """Which answers of an earlier output a step may copy."""

    step: str
    """The step's name in the earlier output."""
    authors: dict[str, str]
    """The current names of the step and of the steps that replace it, keyed by their names in the earlier output."""
    answer_column: str
    reads: Reads
    attempts: frozenset[int]
    """The earlier runs that used the step's current sampling params: 0 for the first run, and retries by number."""
    is_trusted: bool


@dataclass
class EarlierAnswers:
    """A thread-safe index of one step's answers in an earlier output. A copy on another machine rebuilds it."""

    folder: OutputFolder
    manifest: Manifest
    match: Match
    scratch: str
    _pieces: list[tuple[int, int, int]] = field(default_factory=list)
    """For each piece of the Arrow file: the index of its first answer, its byte offset and its size."""
    _schema: pa.Schema | None = None

    def __post_init__(self) -> None:
        self._lock, self._shift = threading.Lock(), 0
        self._opened: tuple[Any, BinaryIO] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.folder, self.manifest, self.match, self.scratch, self._pieces, self._schema)

    def load(self) -> pa.Schema | None:
        """Read and index the earlier output. Return its answers' schema, or None if none can be reused."""
        import duckdb

        self._pieces = []
        try:
            with closing(scratch_database(self.scratch)) as database, Path(self.scratch, "answers").open("wb") as file:
                database.execute("CREATE TABLE keys.in_order (key UHUGEINT, row BIGINT, start BIGINT, count INT)")
                for keys in self._keys(file):
                    database.register("piece", keys)
                    database.execute("INSERT INTO keys.in_order SELECT md5_number(cells), row, start, count FROM piece")
                database.execute("CREATE TABLE keys.by_key AS SELECT * FROM keys.in_order ORDER BY key")
        except duckdb.IOException as error:
            raise StorageError(
                f"cannot sort the answers to reuse: {first_line(error)}; set TMPDIR to a larger disk"
            ) from None
        return self._schema

    def close(self) -> None:
        for each in self._opened or ():
            each.close()
        self._opened = None

    def find(self, keys: pa.ChunkedArray, rows: NDArray[np.int64]) -> pa.Table:
        """Look up rows by their cell keys and row_index. Return the answers found, with each row's POSITION."""
        database, file = self._open()
        wanted, shift = pa.table({"position": np.arange(len(rows)), "row": rows, "cells": keys}), self._shift
        window = {"first": int(rows[0]) - NEARBY_ROWS, "last": int(rows[-1]) + NEARBY_ROWS, "shift": shift}
        with closing(database.cursor()) as cursor:
            hits = _as_matrix(cursor.register("wanted", wanted).execute(_NEARBY, window))
            if hits.shape[1] < len(rows):
                cursor.register("wanted", wanted.take(np.setdiff1d(np.arange(len(rows)), hits[0], assume_unique=True)))
                hits = np.hstack([hits, _as_matrix(cursor.execute(_ANYWHERE))])
        positions, starts, counts, shifts = hits[:, np.argsort(hits[0])]
        if len(shifts):
            self._shift = int(np.median(shifts))
        places = np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        return self._take(file, places).add_column(0, POSITION, pa.array(np.repeat(positions, counts)))

    def _open(self) -> tuple[Any, BinaryIO]:
        with self._lock:
            if self._opened is None:
                if is_elsewhere := not Path(self.scratch).is_dir():
                    self.scratch = tempfile.mkdtemp(prefix="rayform-")
                    self.load()
                database = scratch_database(self.scratch, read_only=True)
                self._opened = database, os.fdopen(os.open(Path(self.scratch, "answers"), os.O_RDONLY), "rb")
                if is_elsewhere:  # The open files last until the process ends, however it does.
                    shutil.rmtree(self.scratch)
            return self._opened

    def _take(self, file: BinaryIO, places: NDArray[np.int64]) -> pa.Table:
        assert self._schema is not None
        # The file is mapped anew each time, so that the pages that were read leave this process's memory.
        content = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        order = np.argsort(places, kind="stable")
        places, tables = places[order], [self._schema.empty_table()]
        bounds = np.searchsorted(places, [*(piece[0] for piece in self._pieces), np.iinfo(np.int64).max])
        for number in np.flatnonzero(np.diff(bounds)):
            first, offset, size = self._pieces[number]
            piece = pa.ipc.open_stream(content.slice(offset, size)).read_all()
            tables.append(piece.take(places[bounds[number] : bounds[number + 1]] - first))
        return pa.concat_tables(tables).take(np.argsort(order))

    def _keys(self, file: BinaryIO) -> Iterator[pa.Table]:
        """Write the answers to `file`, and yield the keys of their rows in large pieces."""
        layout = ShardLayout(self.manifest, self.manifest.input, self.manifest.appended_from)
        answers, keys, written, held, key_bytes = list[pa.Table](), list[pa.Table](), 0, 0, 0

        def flush() -> None:
            nonlocal written, held
            offset, table = file.tell(), pa.concat_tables(answers).combine_chunks()
            with pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
            self._pieces.append((written, offset, file.tell() - offset))
            written, held = written + len(table), 0
            answers.clear()

        for shard in sorted(self.folder.finished_shards().intersection(layout.shards)):
            try:
                for answered, of_rows in self._read(shard, layout, written + sum(map(len, answers))):
                    if answered is not None:
                        answers.append(answered)
                        held += answered.nbytes
                    keys.append(of_rows)
                    if (key_bytes := key_bytes + of_rows.nbytes) > PIECE_BYTES:
                        yield pa.concat_tables(keys)
                        keys, key_bytes = [], 0
            except (DamagedPart, FileNotFoundError) as damage:
                logger.warning("%s in %s %s, so its answers are not reused", part_name(shard), self.folder.name, damage)
            if held > PIECE_BYTES:
                flush()
        if answers:
            flush()
        if keys:
            yield pa.concat_tables(keys)

    def _read(self, shard: int, layout: ShardLayout, start: int) -> Iterator[tuple[pa.Table | None, pa.Table]]:
        """Yield (answers, keys of the reusable rows) for each row group of a shard's file.

        All the file's answers come with the first row group, and the others have None.
        """
        manifest, match, reads, row_index = (
            self.manifest,
            self.match,
            self.match.reads,
            self.manifest.prefix + "row_index",
        )
        with self.folder.open(part_name(shard)) as file:
            footer = Footer.read(file)
            if (stamp := own_stamp(footer, manifest)) is None:
                raise DamagedPart("was written by another job or program")
            names = footer.schema.names
            added = names[names.index(row_index) :]
            if manifest.has_named_steps:
                added = [row_index, *(column_of(manifest, match.step + end) for end in ("", "_info"))]
            table = pa.concat_tables(row_groups(file, added))
            rows, answers = table[row_index].to_numpy(), answers_of(table, manifest, match.step, match.answer_column)
            authors = pa.array(match.authors.values()).take(
                pc.index_in(answers["answered_by"], pa.array(match.authors))
            )
            answers = answers.drop_columns("answered_by").append_column("answered_by", authors)
            firsts = np.flatnonzero(np.diff(rows, prepend=-1))
            is_valid = np.asarray(pc.and_(answers["valid"], authors.is_valid()).fill_null(False)) & self._had_params(
                stamp, rows
            )
            if not is_valid.any() or answers.schema != (self._schema or answers.schema):
                return
            self._schema, counts = answers.schema, np.zeros(len(rows), np.int32)
            counts[firsts] = np.diff(firsts, append=len(rows)) * np.logical_and.reduceat(is_valid, firsts)
            images = [name for name in reads.image_columns if match.step not in stamp.hidden]
            columns = [column_of(manifest, name) for name in dict.fromkeys([*reads.columns, *images])]
            done, first = 0, answers
            for cells in row_groups(file, [row_index, *columns]):
                own = slice(done, done + len(cells))
                hidden = self._hidden(stamp, cells, rows[own], layout, shard) if reads.has_hidden else None
                keys = reads.keys(cells_of(cells, manifest, reads.columns), hidden)
                places = np.arange(own.start, own.stop) + start
                yield (
                    first,
                    pa.table({"cells": keys, "row": rows[own], "start": places, "count": counts[own]}).filter(
                        counts[own] > 0
                    ),
                )
                done, first = own.stop, None

    def _had_params(self, stamp: Stamp, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return a mask of the rows whose answers all came from runs with the step's current sampling params."""
        attempts, manifest = self.match.attempts, self.manifest
        if stamp.retried is None:
            return np.full(len(rows), attempts.issuperset(range(stamp.retry + 1)))
        has_one_answer = not manifest.has_named_steps and len(rows) == stamp.summary.rows
        fits = np.full(len(rows), 0 in attempts)
        for number, retried in sorted(stamp.retried.items()):
            is_retried = np.isin(rows, retried)
            fits[is_retried] = (number in attempts) & (fits[is_retried] | has_one_answer)
        return fits

    def _hidden(
        self, stamp: Stamp, cells: pa.Table, rows: NDArray[np.int64], layout: ShardLayout, shard: int
    ) -> list[str]:
        """Return each row's stored `Reads.digest`. If the file stores none, derive it from the row's images."""
        reads, digests = self.match.reads, stamp.hidden.get(self.match.step, {})
        if self.match.step in stamp.hidden or not reads.image_columns:
            return [digests.get(row, "") for row in rows.tolist()]
        if reads.image_columns == (PATH_COLUMN,) and stamp.digests and not layout.files[0].tail_sha256:
            digests = dict(zip(layout.span(shard), stamp.digests, strict=False))  # Each row is an image file.
            return [reads.digest([], [digests.get(row, "")]) for row in rows.tolist()]
        values = zip(*(cells[name].to_pylist() for name in reads.image_columns), strict=True)
        return [
            reads.digest([], map(file_digest, each)) if all(isinstance(file, bytes) for file in each) else ""
            for each in values
        ]


def _as_matrix(cursor: Any) -> NDArray[np.int64]:
    return np.array(list(cursor.fetchnumpy().values()), np.int64)
