"""What a job needs of a file format."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import ClassVar, Protocol

import pyarrow as pa
from pyarrow import fs

from ...params.errors import InputError
from .options import ReadOptions

BATCH_ROWS = 512
BATCH_BYTES = 16 * 2**20  # Large rows come in smaller batches.
REQUEST_BYTES = 8 * 2**20  # Of a file that is read from end to end.
THREADS = 16  # Each look at a remote file is a round trip.


class Format(Protocol):
    """A reader for the files of one input. It is pickled along with the job."""

    name: ClassVar[str]
    may_be_empty: ClassVar[bool]
    """Whether a file of no bytes is a sound one with no rows."""

    def __init__(self, filesystem: fs.FileSystem, options: ReadOptions) -> None: ...

    @property
    def faults(self) -> Mapping[tuple[str, int], str]:
        """Why a row that the scan met cannot be trusted, by its file's path and its position there."""

    def scan(self, paths: Mapping[str, str], text_columns: Collection[str]) -> tuple[list[int], pa.Schema]:
        """The rows in each file, and a schema that holds them all. `paths` are by the files' names.

        Where the files state no types, `text_columns` stay text. A bad file is an InputError that names it.
        """

    def tables(self, path: str) -> Iterator[pa.Table]:
        """A scanned file's rows, a few at a time, with some of the schema's columns in types that cast to theirs."""


@contextmanager
def blaming(path: str, format_name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path} as {format_name}: {error}") from None
