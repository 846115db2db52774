"""Image files as an input: each is one row, whose `path` leads to it from the input's folder."""

from collections.abc import Collection, Iterator, Mapping
from typing import ClassVar

import pyarrow as pa
from pyarrow import fs

from .options import ReadOptions

PATH_COLUMN = "path"


class ImageFiles:
    """No file is opened here, so one that is empty, damaged or unreadable fails only its own row."""

    name: ClassVar = "images"
    may_be_empty: ClassVar = True

    def __init__(self, filesystem: fs.FileSystem, options: ReadOptions | None = None) -> None:
        self.faults: dict[tuple[str, int], str] = {}
        self._names: dict[str, str] = {}

    def scan(self, paths: Mapping[str, str], text_columns: Collection[str]) -> tuple[list[int], pa.Schema]:
        self._names = {path: name for name, path in paths.items()}
        return [1] * len(paths), pa.schema({PATH_COLUMN: pa.string()})

    def tables(self, path: str) -> Iterator[pa.Table]:
        yield pa.table({PATH_COLUMN: [self._names[path]]})
