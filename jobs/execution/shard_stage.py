"""The Ray Data stage of a job: it reads, answers and commits one shard in each call.

The blocks that reach it hold shard numbers, not rows. A stage of its own for reading would run ahead of the model
until the object store was full, and Ray Data would take that as a reason to ask for more machines.
"""

import pickle
import threading
from collections.abc import Generator
from contextlib import closing, suppress
from itertools import chain

import msgspec
import pyarrow as pa

from ...cluster.client import Client
from ...params.requests import ChatPrompt, Request
from ..outputs.parts import DamagedPart, part_name
from ..outputs.summary import Summary
from ..spec.rows import BadRow
from .answering import answer
from .plan import Plan
from .shard_writer import ShardWriter
from .spool import Spool
from .stage_actor import StageActor


class ShardReport(msgspec.Struct):
    summary: Summary
    requests: int = 0
    """The rows that went to the engines."""


class ShardStage(StageActor):
    def __init__(self, client: Client, plan: Plan, writer: ShardWriter, shards: list[int], now: str) -> None:
        """`now` is the time that the chat template sees."""
        super().__init__()
        self._client, self._plan, self._writer, self._now = client, plan, writer, now
        self._expected = plan.rows_in(shards)
        self._rows = plan.row_reader()
        self._finished = plan.folder.finished_shards()  # Ray starts this actor again if it dies, and repeats its calls.
        self._reader = ShardReader(plan, [shard for shard in shards if shard not in self._finished])
        self._turn = threading.Lock()

    def __call__(self, block: pa.Table) -> pa.Table:
        return pa.table({"outcome": [pickle.dumps(self._outcome(shard)) for shard in block["shard"].to_pylist()]})

    def _outcome(self, shard: int | None) -> ShardReport | Exception:
        """An expected error travels as a value, since Ray Data would wrap it in pages of traceback."""
        if shard is None:  # Asks only whether this actor has started.
            return ShardReport(Summary())
        try:
            if shard in self._finished:
                return self._recall(shard)
            with closing(self._reader.take(shard)) as rows:
                return self._run(shard, rows)
        except (ValueError, OSError, RuntimeError, MemoryError) as error:
            return error

    def _recall(self, shard: int) -> ShardReport:
        with suppress(DamagedPart, FileNotFoundError):  # The check at the job's end mends it.
            if stamp := self._plan.folder.footer(part_name(shard)).stamp:
                return ShardReport(stamp.summary)
        return ShardReport(Summary())

    def _run(self, shard: int, rows: Spool) -> ShardReport:
        stamp = self._writer.stamp(shard, rows)  # First, so that an image file that is edited meanwhile is noticed.
        report = ShardReport(Summary())

        def requests() -> Generator[Request | BadRow, None, None]:
            with self._turn:  # The next shard follows this one's last request, so they finish one after another.
                for row_index, row in enumerate(chain.from_iterable(map(self._rows.requests, rows)), stamp.first_row):
                    if fault := self._plan.source.faults.get(row_index):
                        row = BadRow(fault, self._plan.settings.task.sampling_params)
                    if isinstance(row, Request):
                        assert isinstance(row.prompt, ChatPrompt)
                        row.salt, row.prompt.now = row_index, self._now
                        report.requests += 1
                    yield row

        with closing(requests()) as unsent:
            results = answer(self._client, unsent, self._expected)
        report.summary = self._writer.write(shard, stamp, rows, results)
        return report


class ShardReader:
    """One pass over the input, shared by calls that come nearly in order. A row group cannot be entered midway."""

    def __init__(self, plan: Plan, shards: list[int]) -> None:
        self._unread = zip(shards, plan.source.read_in_pieces(map(plan.span, shards)), strict=True)
        self._early: dict[int, Spool] = {}
        self._error: ValueError | OSError | None = None
        self._lock = threading.Lock()

    def take(self, shard: int) -> Spool:
        with self._lock:
            while shard not in self._early:
                if self._error is not None:
                    raise self._error
                try:
                    number, rows = next(self._unread)
                    self._early[number] = Spool(rows)
                except (ValueError, OSError) as error:
                    self._error = error
            return self._early.pop(shard)
