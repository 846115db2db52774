"""The base class of input formats. To add a format, add a module to this package that subclasses `Format`."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import ClassVar, NamedTuple, Self

import pyarrow as pa
from pyarrow import fs

from ...params.errors import InputError
from .options import ReadOptions

BATCH_ROWS = 512
BATCH_BYTES = 16 * 2**20  # Large rows come in smaller batches.
REQUEST_BYTES = 8 * 2**20  # The size of each read of a file that is streamed.
THREADS = 16  # Each access to a remote file waits for a round trip.

PATH_COLUMN = "path"
COMPRESSED = r"(\.(gz|bz2|zst|lz4))?"
"""The suffixes that Arrow's `open_input_stream` decompresses."""


class ColumnUse(NamedTuple):
    """How the job uses the input's columns."""

    needed: Collection[str] = ()
    """The column names that the job refers to. A name may be a dotted path into a struct."""
    text: Collection[str] = ()
    """Columns that are read as text in formats that do not declare types."""
    images: Collection[str] = ()
    """Columns that the model sees as images."""


class Format(ABC):
    """A reader for the files of one input.

    It is pickled along with the job. Every format's module is imported for any input, so import a library in the
    method that needs it.
    """

    name: ClassVar[str]
    suffixes: ClassVar[str]
    """A regular expression for what follows a dot at the end of a file's name, in any letter case."""
    rank: ClassVar[int]
    """The format's priority: in a folder with several formats, only the one with the lowest rank is read."""
    option_names: ClassVar[Collection[str]] = ()
    """The fields of `ReadOptions` that this format accepts. Setting any other is an error."""
    may_be_empty: ClassVar[bool] = False
    """Whether a file of no bytes is skipped without a warning."""
    image_columns: ClassVar[tuple[str, ...]] = ()
    """The default of the task's `image_columns`."""
    is_row_per_file: ClassVar[bool] = False
    """Whether each file is one row that is slow to read. `tables` is then called for several files at once."""
    hidden_fields: Sequence[pa.Field] = ()
    """Extra columns that `tables` yields for steps to use. They are not written to the output."""

    def __init__(self, filesystem: fs.FileSystem, options: ReadOptions, columns: ColumnUse) -> None:
        self.filesystem, self.options, self.columns = filesystem, options, columns
        self.faults: dict[tuple[str, int], str] = {}
        """An error message for each bad row, by file path and row position. `scan` and `tables` may both add to it."""

    @classmethod
    def is_opaque(cls, path: str) -> bool:
        """Return whether a file is a single row that is identified by a hash of the whole file, as an image is.

        `scan` must not open such a file, so that an empty, damaged or unreadable one fails only its own row.
        """
        return False

    def unscanned(self) -> Self:
        """Return a fresh reader with the same options, for scanning a different set of files."""
        return type(self)(self.filesystem, self.options, self.columns)

    @abstractmethod
    def scan(self, paths: Mapping[str, str]) -> tuple[list[int], pa.Schema]:
        """Return the number of rows in each file, and one schema that fits all the files.

        `paths` maps each file's name to its path. A bad file raises an InputError that names it.
        """

    @abstractmethod
    def tables(self, path: str) -> Iterator[pa.Table]:
        """Yield a scanned file's rows in batches. A batch may lack columns, or have types that cast to the schema's."""


@contextmanager
def blaming(path: str, format_name: str) -> Iterator[None]:
    """Turn an error in reading a file into an InputError that names the file."""
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"cannot read {path} as {format_name}: {error}") from None
