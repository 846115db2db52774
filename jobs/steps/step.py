"""The interface of a step, and the batches of rows that it answers."""

import hashlib
import json
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import pyarrow as pa

from ...params.config import EngineConfig
from ...params.outputs import RequestOutput
from ...params.requests import ChatPrompt, Request
from ..sources.tables import take

POSITION = "position"
"""The first column of a step's answers: the position in the batch of the row that each one answers."""

COPIED = "copied"
"""A column that a step's answers may have besides its fields: true where the answer is an earlier output's."""

T = TypeVar("T")


class RowKey(NamedTuple):
    """Identifies one request of one row. Each request's random seed is derived from this key and the job's seed."""

    row: int | None
    """The row_index. A dataset's rows have none until `identified` derives a number from their prompt."""
    chunk: int = 0
    attempt: int = 0
    """The number of the job's retry, or 0 in a row's first run."""
    span: tuple[int, int] | None = None
    """The chunk's start and end in the source, set when a retry runs just that chunk again."""
    samples: tuple[int, ...] = ()
    """The indices of the samples to run again, set when a retry keeps the row's other answers."""

    @property
    def salt(self) -> int:
        """The number that the engine mixes into the random seed. Resumed jobs rely on it, so it must never change."""
        assert self.row is not None
        if self.samples:
            return _hashed(f"retry {self.attempt} {self.row} {self.chunk}".encode())
        salt = _hashed(f"retry {self.attempt} {self.row} 0".encode()) if self.attempt else self.row
        # The first chunk has the row's salt, so a text that needs no splitting gets the answer that it would without.
        return _hashed(f"{salt} {self.chunk}".encode()) if self.chunk else salt

    def identified(self, request: Request) -> "RowKey":
        """Return this key with `row` set. A row without an index gets a hash of its messages and images."""
        if self.row is not None:
            return self
        if request.pooling:  # An embedding draws no random numbers.
            return self._replace(row=0)
        assert isinstance(request.prompt, ChatPrompt)
        conversation = json.dumps(request.prompt.messages, sort_keys=True, default=str).encode()
        images = b"".join(hashlib.sha256(image).digest() for image in request.prompt.images)
        return self._replace(row=_hashed(conversation + images))


Round = Iterable[tuple[RowKey, Request | RequestOutput]]
"""Keyed requests that can run concurrently, in row order. A request that could not be built is a failed output."""

Rounds = Generator[Round, list[RequestOutput], T]
"""A generator that needs the model: it yields a round of requests, is sent their outputs, and may yield more."""


@dataclass(frozen=True)
class Batch:
    """A few rows, with the input's columns and those of earlier steps."""

    rows: pa.Table
    keys: Sequence[RowKey]

    def among(self, by_row: Mapping[Any, T]) -> dict[int, T]:
        """Turn a mapping by row_index into one by the positions of this batch's rows."""
        return {place: by_row[key.row] for place, key in enumerate(self.keys if by_row else ()) if key.row in by_row}

    def take(self, positions: Sequence[int]) -> "Batch":
        """Return the rows at these ascending positions."""
        if len(positions) == len(self.keys):
            return self
        return Batch(take(self.rows, positions), [self.keys[position] for position in positions])


@dataclass(frozen=True)
class Context:
    """The settings from the job and its output that a step is bound with, besides its task and input schema."""

    engine: EngineConfig | None = None
    """The task's engine, pinned to the commit that the output was begun with."""
    folder: str | None = None
    """The input's folder, against which relative paths in its cells are resolved."""
    now: str | None = None
    """The time that a chat template sees, in ISO format, or None for the current time."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The values of the settings that the task left unset."""
    state: dict[str, Any] = field(default_factory=dict)
    """The state that all rows share, as `Step.fit` returned it in the output's first run."""
    answer_type: pa.DataType | None = None
    """The type of the answer column in the output's existing files, if there are any."""
    is_named: bool = False
    """Whether the step is one of `steps`, so that its answer column also holds free text."""
    has_pdfs: bool = False
    """Whether the rows are documents, of which some are PDFs."""


class Step(Protocol):
    """A task that is bound to its input's schema, and answers batches of rows. Binding validates it without a model."""

    columns: list[str]
    """The names of the columns that the step reads."""
    fields: list[pa.Field]
    """The columns of the step's answers, which include `valid` and `error`."""
    answer_column: str
    """The name of the column in `fields` that holds the typed answer."""
    batch_rows: int
    """The most rows that the step takes in one batch."""
    sample_rows: int
    """How many random rows `fit` needs."""
    warnings: list[str]

    def fit(self, sample: Batch) -> Rounds[dict[str, Any]]:
        """Compute state that all rows must share, such as calibration, as JSON values. The step is then rebound with
        it.
        """

    def run(self, batch: Batch) -> Rounds[pa.Table]:
        """Answer the rows. The result has POSITION and `fields`, and at least one answer for each row, in order."""

    def fail(self, errors: Sequence[str]) -> pa.Table:
        """Return an answer table like `run`'s, with one failed row for each message in `errors`."""


def _hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:7])
