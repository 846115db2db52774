"""The Ray Data stage of a job: it reads, answers and commits one shard in each call.

The blocks that reach it hold shard numbers, not rows. A stage of its own for reading would run ahead of the model
until the object store was full, and Ray Data would take that as a reason to ask for more machines.
"""

import pickle
import threading
from collections.abc import Generator
from contextlib import closing

import msgspec
import pyarrow as pa

from ...cluster.client import Client
from ...params.requests import Request
from ..outputs.summary import Summary
from ..spec.rows import BadRow, RowReader
from .answering import answer
from .plan import Plan
from .stage_actor import StageActor


class ShardReport(msgspec.Struct):
    summary: Summary
    requests: int = 0
    """The rows that went to the engines."""


class ShardStage(StageActor):
    def __init__(self, client: Client, plan: Plan) -> None:
        super().__init__()
        self._client, self._plan, self._folder = client, plan, plan.folder
        self._prefix = plan.settings.task.output_prefix
        self._rows = RowReader(plan.settings.task, plan.source.schema)
        self._finished = plan.folder.finished_shards()  # Ray starts this actor again if it dies, and repeats its calls.
        self._reader = ShardReader(plan, [shard for shard in plan.shards if shard not in self._finished])
        self._turn = threading.Lock()

    def __call__(self, block: pa.Table) -> pa.Table:
        return pa.table({"outcome": [pickle.dumps(self._outcome(shard)) for shard in block["shard"].to_pylist()]})

    def _outcome(self, shard: int | None) -> ShardReport | Exception:
        """An expected error travels as a value, since Ray Data would wrap it in pages of traceback."""
        if shard is None:  # Asks only whether this actor has started.
            return ShardReport(Summary())
        try:
            if shard in self._finished:
                return ShardReport(Summary.of_shard(self._folder.read_shard(shard), self._prefix))
            return self._run(shard)
        except (ValueError, OSError, RuntimeError, MemoryError) as error:
            return error

    def _run(self, shard: int) -> ShardReport:
        rows, span = self._reader.take(shard), self._plan.span(shard)
        report = ShardReport(Summary())

        def requests() -> Generator[Request | BadRow, None, None]:
            with self._turn:  # The next shard follows this one's last request, so they finish one after another.
                for row_index, row in zip(span, self._rows.requests(rows), strict=True):
                    if isinstance(row, Request):
                        row.salt = row_index
                        report.requests += 1
                    yield row

        with closing(requests()) as unsent:
            results = answer(self._client, unsent, self._plan.rows)
        table = self._plan.columns.append(rows, results, span.start)
        self._folder.write_shard(shard, table)
        report.summary = Summary.of_shard(table, self._prefix)
        return report


class ShardReader:
    """One pass over the input, shared by calls that come nearly in order. A row group cannot be entered midway."""

    def __init__(self, plan: Plan, shards: list[int]) -> None:
        self._unread = zip(shards, plan.source.read(map(plan.span, shards)), strict=True)
        self._early: dict[int, pa.Table] = {}
        self._error: ValueError | None = None
        self._lock = threading.Lock()

    def take(self, shard: int) -> pa.Table:
        with self._lock:
            while shard not in self._early:
                if self._error is not None:
                    raise self._error
                try:
                    number, rows = next(self._unread)
                    self._early[number] = rows
                except ValueError as error:
                    self._error = error
            return self._early.pop(shard)
