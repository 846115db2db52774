"""Buffers a shard's rows while they are being answered, on disk if they are large."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack

import pyarrow as pa

from ...params.errors import StorageError

MEMORY_BYTES = 4 * 2**20
"""The most bytes kept in memory. More go to an unnamed temporary file, so a killed job leaves nothing behind."""


class Spool:
    """A buffer of tables that spills to disk. It can be iterated several times, by one reader at a time."""

    def __init__(self, tables: Iterable[pa.Table]) -> None:
        self._sizes: list[int] = []
        with ExitStack() as unless_filled:
            self._file = unless_filled.enter_context(tempfile.SpooledTemporaryFile(MEMORY_BYTES))
            for table in tables:
                self._append(table)
            unless_filled.pop_all()

    def __iter__(self) -> Iterator[pa.Table]:
        self._file.seek(0)
        for size in self._sizes:
            yield pa.ipc.open_stream(self._file.read(size)).read_all()

    def close(self) -> None:
        self._file.close()

    def _append(self, table: pa.Table) -> None:
        start = self._file.tell()
        try:
            with pa.ipc.new_stream(self._file, table.schema) as writer:
                writer.write_table(table)
            self._file.flush()
        except OSError as error:
            raise StorageError(
                f"cannot keep a shard's rows in {tempfile.gettempdir()}: {error}; "
                "set TMPDIR to a larger disk, or start over with fewer shard_rows"
            ) from None
        self._sizes.append(self._file.tell() - start)
