"""An output folder as a report reads it: a few columns of every row, and then all that is shown of a few rows."""

import bisect
import itertools
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...params.errors import InputError, StorageError
from ..store.directory import Store
from ..store.folder import MANIFEST, REPORT, SUCCESS
from ..store.parts import DamagedPart, Footer, shard_of
from .job import Job
from .tallies import Place, shuffled_ranks
from .values import decoded, json_values

BATCH_ROWS = 4096
BATCH_BYTES = 8 * 2**20

TALLIED = (
    *("row_index", "sample_index", "generated_text", "parsed", "valid", "error", "finish_reason"),
    *("num_input_tokens", "num_generated_tokens", "probabilities", "confidence", "spans", "chunks"),
    *("chunk_index", "chunk_start", "chunk_end"),
)


@dataclass
class Batch:
    """Neighbouring rows of one part."""

    first: Place
    columns: dict[str, pa.Array]
    """Those that rayform added, without their prefix."""
    inputs: dict[str, pa.Array]
    valid: list[bool]
    answers: list[Any]
    """As JSON values. One that is not valid is None."""

    @property
    def starts_a_row(self) -> NDArray[np.bool_]:
        """Which are the first that their row of the input gave."""
        return self.integers("sample_index") + self.integers("chunk_index") < 1

    @property
    def ranks(self) -> NDArray[np.float64]:
        within_row = self.integers("chunk_index") * 2**14 + self.integers("sample_index")
        return shuffled_ranks(self.integers("row_index") + (within_row << 36))

    def integers(self, name: str) -> NDArray[np.int64]:
        """A null is 0, as is all of a column that the output lacks."""
        if name not in self.columns:
            return np.zeros(len(self.valid), np.int64)
        return np.asarray(self.columns[name].fill_null(0), np.int64)

    def confidences(self) -> NDArray[np.float64]:
        """NaN where a row has none. Older outputs have only the probabilities."""
        if "confidence" in self.columns:
            return np.array(self.columns["confidence"].to_pylist(), np.float64)
        pairs = zip(self.columns["probabilities"].to_pylist(), self.answers, strict=True)
        return np.array([dict(scores).get(answer) if scores else None for scores, answer in pairs], np.float64)


class Output:
    """It claims nothing and changes no row, so a job may be running there."""

    def __init__(self, location: str) -> None:
        self._store = Store(location)
        self.name = self._store.name
        if self._store.is_file():
            raise InputError(f"{self.name} is a file; give the folder that a job wrote")
        listing = self._store.listing()
        if MANIFEST not in listing:
            reason = f"it has no {MANIFEST}" if listing else "it is empty or does not exist"
            raise InputError(f"{self.name} is not the output of a job: {reason}")
        try:
            self.job = Job(json.loads(self._store.read(MANIFEST)))
        except (ValueError, AttributeError, LookupError, TypeError) as error:
            raise InputError(f"cannot read the {MANIFEST} of {self.name}: {error}") from None
        self.has_success = SUCCESS in listing
        self.left_out: dict[str, str] = {}
        """The parts that cannot be read, each with the reason."""
        numbered = sorted((shard, name) for name in listing if (shard := shard_of(name)) is not None)
        self._parts = [name for _, name in numbered]
        self.schema: pa.Schema | None = None
        """None until the job has written a part."""
        self.schema = next(filter(None, map(self._sound_schema, self._parts)), None)

    @property
    def input_names(self) -> list[str]:
        names = self.schema.names if self.schema else []
        return names[: names.index(self.job.prefix + "row_index")] if names else []

    @property
    def added_names(self) -> list[str]:
        """Without their prefix. They follow the input's columns, which may have names such as `confidence`."""
        names = self.schema.names[len(self.input_names) :] if self.schema else []
        return [name.removeprefix(self.job.prefix) for name in names]

    @property
    def parsed_type(self) -> pa.DataType:
        return self.schema.field(self.job.prefix + "parsed").type if self.schema else pa.null()

    def batches(self, inputs: list[str]) -> Iterator[Batch]:
        """All rows, with those columns of the input."""
        for part in self._parts:
            if self._sound_schema(part) is not None:
                with self._open(part) as file:
                    for position, group in zip(_group_starts(file), range(file.num_row_groups), strict=False):
                        for rows in self._read(file, group, inputs):
                            yield self._batch(Place(part, position), rows)
                            position += len(rows)

    def rows_at(self, places: Iterable[Place], inputs: list[str]) -> Iterator[Batch]:
        """A batch for each. Only the row groups that hold them are read."""
        for part, in_part in itertools.groupby(sorted(set(places)), lambda place: place.part):
            with self._open(part) as file:
                starts, positions = _group_starts(file), [place.position for place in in_part]
                for group in sorted({bisect.bisect(starts[:-1], position) - 1 for position in positions}):
                    start = starts[group]
                    for rows in self._read(file, group, inputs):
                        for position in positions:
                            if start <= position < start + len(rows):
                                yield self._batch(Place(part, position), rows.slice(position - start, 1))
                        if (start := start + len(rows)) > positions[-1]:
                            break

    def write_report(self, page: str) -> str:
        """Returns where it is."""
        self._store.commit(REPORT, page.encode(errors="replace"), lambda: None)
        return f"{self.name.rstrip('/')}/{REPORT}"

    def _sound_schema(self, part: str) -> pa.Schema | None:
        try:
            with self._store.open(part) as file:
                schema = Footer.read(file).schema
            if self.job.prefix + "row_index" not in schema.names or schema.names != (self.schema or schema).names:
                raise DamagedPart("has other columns than the job's")
        except DamagedPart as damage:
            self.left_out[part] = str(damage)
        except FileNotFoundError:
            self.left_out[part] = "went missing"
        else:
            return schema
        return None

    @contextmanager
    def _open(self, part: str) -> Iterator[pq.ParquetFile]:
        try:
            with self._store.open(part) as stream:
                yield pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        except (OSError, pa.ArrowException) as error:
            raise StorageError(f"cannot read {part} in {self.name}: {error}") from None

    def _read(self, file: pq.ParquetFile, group: int, inputs: list[str]) -> Iterator[pa.RecordBatch]:
        added = [self.job.prefix + name for name in self.added_names if name in TALLIED]
        columns, metadata = [*dict.fromkeys(inputs), *added], file.metadata.row_group(group)
        leaves = map(metadata.column, range(metadata.num_columns))
        size = sum(leaf.total_uncompressed_size for leaf in leaves if leaf.path_in_schema.startswith(tuple(columns)))
        rows = min(BATCH_ROWS, 1 + BATCH_BYTES * metadata.num_rows // max(1, size))
        yield from file.iter_batches(rows, row_groups=[group], columns=columns, use_threads=False)

    def _batch(self, first: Place, rows: pa.RecordBatch) -> Batch:
        columns = {name: rows[self.job.prefix + name] for name in self.added_names if name in TALLIED}
        inputs = {name: rows[name] for name in self.input_names if name in rows.schema.names}
        valid = columns["valid"].to_pylist()
        texts, parsed = columns["generated_text"].to_pylist(), columns["parsed"]
        answers = [self._answer(text, parsed, line) if valid[line] else None for line, text in enumerate(texts)]
        return Batch(first, columns, inputs, valid, answers)

    def _answer(self, text: str, parsed: pa.Array, line: int) -> Any:
        """From its text where it can be, since `parsed` keeps a value of several types as JSON text."""
        if self.job.is_json or (self.job.params_column and text.lstrip().startswith(("{", "["))):
            if (value := decoded(text)) is not text:
                return value
        elif not self.job.constraint:
            return text
        [value] = json_values(parsed.slice(line, 1))  # A stop string may have taken the end off the text.
        if value is None:
            return text
        return decoded(value) if self.job.is_json and isinstance(value, str) else value


def _group_starts(file: pq.ParquetFile) -> list[int]:
    """And the end of the last."""
    sizes = (file.metadata.row_group(group).num_rows for group in range(file.num_row_groups))
    return list(itertools.accumulate(sizes, initial=0))
