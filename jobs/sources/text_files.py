"""Text files as an input: each is one row, with its `path` from the input's folder and its `text`."""

import logging
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa

from ...params.errors import InputError
from .base import COMPRESSED, PATH_COLUMN, THREADS, Format, blaming
from .cells import MAX_CELL_BYTES

logger = logging.getLogger("rayform")

_SCHEMA = pa.schema({PATH_COLUMN: pa.string(), "text": pa.string()})


class TextFiles(Format):
    """A scan reads every file, so that one that is not text is named before the job starts. It fails only its row."""

    name = "text"
    suffixes = f"(txt|md|markdown){COMPRESSED}"
    rank = 50
    option_names = ("input_encoding",)

    def scan(self, paths: Mapping[str, str]) -> tuple[list[int], pa.Schema]:
        self._names = {path: name for name, path in paths.items()}
        with ThreadPoolExecutor(THREADS) as threads:
            faults = zip(self._names, threads.map(self._fault_of, self._names), strict=True)
            self.faults = {(path, 0): fault for path, fault in faults if fault}
        if first := next(iter(self.faults.values()), None):
            if len(self.faults) == len(paths):
                raise InputError(first)
            logger.warning("%d of the input's files will fail: %s", len(self.faults), first)
        return [1] * len(paths), _SCHEMA

    def tables(self, path: str) -> Iterator[pa.Table]:
        text = None if (path, 0) in self.faults else self._text(path)
        yield pa.table([[self._names[path]], [text]], schema=_SCHEMA)

    def _fault_of(self, path: str) -> str | None:
        with blaming(path, self.name):
            try:
                self._text(path)
            except ValueError as error:
                return str(error)
        return None

    def _text(self, path: str) -> str:
        with self.filesystem.open_input_stream(path) as file:
            content = bytearray()
            while len(content) <= MAX_CELL_BYTES and (block := file.read(2**18)):
                content += block
        if len(content) > MAX_CELL_BYTES:
            raise InputError(f"{self._names[path]} is larger than the limit of {MAX_CELL_BYTES // 2**20} MiB")
        try:
            return content.decode(self.options.encoding).removeprefix("\ufeff")
        except UnicodeError:
            raise InputError(self.options.undecodable(self._names[path])) from None
