"""The Ray Data stage of a job: it reads, answers and commits one shard in each call, or retries one part.

The blocks that reach it hold shard numbers, not rows. A stage of its own for reading would run ahead of the model
until the object store was full, and Ray Data would take that as a reason to ask for more machines.
"""

import functools
import pickle
import threading
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain

import msgspec
import pyarrow as pa

from ...cluster.client import Client
from ...params.errors import InputError
from ...params.requests import ChatPrompt, Request
from ..steps.answering import Answerer, Results, Row
from ..steps.retrying import PartRetry
from ..steps.rows import BadRow
from ..store.audit import with_adopted_stamp
from ..store.manifest import Provenance
from ..store.parts import DamagedPart, Footer, part_name
from ..store.summary import Summary
from .one_model import pinned_engine
from .plan import Plan
from .shard_writer import ShardWriter
from .spool import Spool
from .stage_actor import StageActor


class ShardReport(msgspec.Struct):
    summary: Summary
    requests: int = 0
    """The rows that went to the engines."""


class ShardStage(StageActor):
    def __init__(
        self,
        client: Client,
        plan: Plan,
        writer: ShardWriter,
        provenance: Provenance,
        missing: list[int],
        flawed: dict[int, int],
    ) -> None:
        """It runs the `missing` shards, and retries the `flawed` ones."""
        super().__init__()
        self._plan, self._writer, self._provenance, self._flawed = plan, writer, provenance, flawed
        self._answerer = Answerer(client, pinned_engine(plan, provenance), plan.settings.task, provenance.task_state)
        self._expected = plan.rows_in(missing) + sum(flawed.values())
        self._finished = plan.folder.finished_shards()  # Ray starts this actor again if it dies, and repeats its calls.
        self._reader = ShardReader(plan, [shard for shard in missing if shard not in self._finished])
        self._row_reader = functools.lru_cache(maxsize=4)(plan.row_reader)
        self._turn = threading.Lock()

    def __call__(self, block: pa.Table) -> pa.Table:
        return pa.table({"outcome": [pickle.dumps(self._outcome(shard)) for shard in block["shard"].to_pylist()]})

    def _outcome(self, shard: int | None) -> ShardReport | Exception:
        """An expected error travels as a value, since Ray Data would wrap it in pages of traceback."""
        if shard is None:  # Asks only whether this actor has started.
            return ShardReport(Summary())
        try:
            if shard in self._flawed:
                return self._retry(shard)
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
        faults = self._plan.input.faults(shard)
        stamp.unreadable = sorted(faults)
        span, now = self._plan.layout.span(shard), self._provenance.started_at
        results, requests = self._answer(first_requests(self._plan, self._requests(rows), span, faults, now))
        return ShardReport(self._writer.write(shard, stamp, rows, results), requests)

    def _retry(self, shard: int) -> ShardReport:
        plan, writer, name = self._plan, self._writer, part_name(shard)
        with ExitStack() as stack:
            try:
                file = stack.enter_context(plan.folder.open(name))
                old = with_adopted_stamp(Footer.read(file), self._provenance).stamp
            except (DamagedPart, FileNotFoundError):
                old = None
            is_ours = old and (old.output, old.first_row) == (self._provenance.id, plan.layout.span(shard)[0])
            if not old or not is_ours or old.retry == writer.retry:
                return ShardReport(Summary())  # It is done, or else the check at the job's end sees to it.
            try:
                retry = PartRetry(file, writer, plan.settings.task.output_prefix, old.unreadable)
                rows = stack.enter_context(closing(Spool(retry.rows())))
                again = retry.requests(self._requests(rows), writer.retry, self._provenance.started_at)
                results, requests = self._answer(again)
                stamp = msgspec.structs.replace(old, summary=Summary(), retry=writer.retry)
                return ShardReport(writer.commit(shard, stamp, retry.lines(results)), requests)
            except DamagedPart as damage:
                raise InputError(
                    f"{name} in {plan.folder.name} {damage}; delete it to have its rows run again"
                ) from None

    def _requests(self, tables: Iterable[pa.Table]) -> Iterator[Row]:
        return chain.from_iterable(self._row_reader(table.schema).requests(table) for table in tables)

    def _answer(self, rows: Iterable[Row]) -> tuple[Results, int]:
        """With the number of rows that went to the engines."""
        requests = 0

        def in_turn() -> Generator[Row, None, None]:
            nonlocal requests
            with self._turn:  # The next shard follows this one's last request, so they finish one after another.
                for row in rows:
                    requests += isinstance(row, Request)
                    yield row

        with closing(in_turn()) as unsent:
            return self._answerer.answer(unsent, self._expected), requests


def first_requests(
    plan: Plan, rows: Iterable[Row], row_indexes: Iterable[int], faults: dict[int, str], now: str
) -> Iterator[Row]:
    """The rows with the noise of their first run. `now` is the time that the chat template sees."""
    for row, row_index in zip(rows, row_indexes, strict=True):
        if row_index in faults:
            row = BadRow(faults[row_index], plan.settings.task.sampling_params)
        if isinstance(row, Request):
            assert isinstance(row.prompt, ChatPrompt)
            row.salt, row.prompt.now = row_index, now
        yield row


class ShardReader:
    """One pass over the input, shared by calls that come nearly in order. A row group cannot be entered midway."""

    def __init__(self, plan: Plan, shards: list[int]) -> None:
        self._unread = zip(shards, plan.input.read(shards), strict=True)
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
