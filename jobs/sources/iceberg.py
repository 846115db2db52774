"""An Iceberg table as an input, named by its `metadata.json` and read by `pyiceberg`."""

import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import fs

from ...params.errors import InputError
from .base import BATCH_ROWS, blaming
from .table_formats import TableFormat

if TYPE_CHECKING:
    from pyiceberg.io.pyarrow import PyArrowFileIO


class Iceberg(TableFormat):
    """The reader of Iceberg tables. Its `version` is a snapshot id."""

    name = "an Iceberg table"
    library, extra = "pyiceberg", "iceberg"

    @classmethod
    def is_at(cls, filesystem: fs.FileSystem, path: str) -> bool:
        if not re.search(r"metadata\.json(\.gz)?$", path) or not filesystem.get_file_info(path).is_file:
            return False
        with filesystem.open_input_stream(path, "gzip" if ".gz" in path[-18:] else None) as file:
            return re.search(rb'"(format-version|table-uuid)"', file.read(2**16)) is not None

    def load(self, location: str, path: str) -> list[str]:
        from pyiceberg.exceptions import ValidationError
        from pyiceberg.io.pyarrow import PyArrowFile
        from pyiceberg.serializers import FromInputFile
        from pyiceberg.table import DataScan

        try:
            self._metadata = FromInputFile.table_metadata(PyArrowFile(path, path, self.filesystem))
        except ValidationError as error:
            raise InputError(str(error)) from None
        current, given = self._metadata.current_snapshot_id, self.options.input_version
        self.version = current if given is None else given
        if given is not None and self._metadata.snapshot_by_id(given) is None:
            raise InputError("it has no such snapshot")
        # A scan that names a snapshot has the columns of that time, without those added or renamed since.
        scan = DataScan(self._metadata, io := self._io(), snapshot_id=None if self.version == current else given)
        self._projection = scan.projection()
        self._tasks = {io.parse_location(task.file.file_path)[2]: task for task in scan.plan_files()}
        if others := {task.file.file_format.name for task in self._tasks.values()} - {"PARQUET"}:
            raise InputError(f"it has {min(others)} data files, and only Parquet can be read")
        return list(self._tasks)

    def scan(self, paths: Mapping[str, str]) -> tuple[list[int], pa.Schema]:
        from pyiceberg.io.pyarrow import schema_to_pyarrow

        counts = []
        for path in paths.values():
            with blaming(path, self.name):
                file = self._tasks[path].file
                chunks = [chunk for each in self._deletes(path).get(file.file_path, ()) for chunk in each.chunks]
                counts.append(file.record_count - len(pc.unique(pa.chunked_array(chunks, pa.int64()))))
        return counts, schema_to_pyarrow(self._projection, include_field_ids=False)

    def tables(self, path: str) -> Iterator[pa.Table]:
        from pyiceberg.expressions import AlwaysTrue
        from pyiceberg.io.pyarrow import ArrowScan

        scan = ArrowScan(self._metadata, self._io(), self._projection, AlwaysTrue())
        # The public `to_record_batches` holds a whole file in memory.
        for batch in scan._record_batches_from_scan_tasks_and_deletes([self._tasks[path]], self._deletes(path)):
            for start in range(0, len(batch), BATCH_ROWS):
                yield pa.Table.from_batches([batch.slice(start, BATCH_ROWS)])

    def _deletes(self, path: str) -> dict[str, list[pa.ChunkedArray]]:
        from pyiceberg.io.pyarrow import _read_all_delete_files

        return _read_all_delete_files(self._io(), [self._tasks[path]])

    def _io(self) -> "PyArrowFileIO":
        """Return a file reader that uses the input's own file system, so that table properties cannot redirect it."""
        from pyiceberg.io.pyarrow import PyArrowFileIO

        io = PyArrowFileIO()
        io.fs_by_scheme = lambda scheme, netloc: self.filesystem
        return io
