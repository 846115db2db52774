"""Takes one shard through one stage: reads its rows, has them answered, and commits the file."""

import logging
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec
import pyarrow as pa

from ...params.errors import InputError, RayformError
from ..sources.documents import LAYOUT
from ..steps.pipeline import Work
from ..steps.reusing import Earlier, Notes, with_reuse
from ..steps.rounds import Engines
from ..steps.step import RowKey
from ..store.earlier_answers import EarlierAnswers
from ..store.inputs import JobInput
from ..store.migrations import with_adopted_stamp
from ..store.parts import DamagedPart, Stamp, interim_name, part_name, row_groups
from ..store.summary import Summary
from ..store.writer import PartWriter
from .plan import Plan
from .saved_answers import QUICK_SECONDS, SavedAnswers
from .spool import Spool

if TYPE_CHECKING:
    from ..steps.student import StudentState

logger = logging.getLogger("rayform")


@dataclass(frozen=True)
class Assignment:
    """The description of one stage's work that is sent to the Ray Data actors."""

    plan: Plan
    writer: PartWriter
    stage: int
    shards: list[int]
    to_retry: frozenset[int]
    """The shards that already have an output file, and whose invalid rows a retry runs again."""
    retry: int
    rows: int
    """The number of rows that run in the whole stage."""
    students: Mapping[str, "StudentState"] = field(default_factory=dict)
    earlier: Mapping[str, EarlierAnswers] = field(default_factory=dict)
    """The earlier answers that `reuse` found, by step name."""


class ShardReport(msgspec.Struct):
    shard: int
    summary: Summary = msgspec.field(default_factory=Summary)
    requests: int = 0
    """The number of the shard's requests that went to the engines."""


class ShardRunner:
    """A callable that runs one shard through a stage and writes its file. A finished shard is not run again.

    Threads may call it for several shards at once, in roughly ascending order.
    """

    def __init__(self, engines: Engines, assignment: Assignment) -> None:
        self._engines, self._assignment, self._plan = engines, assignment, assignment.plan
        self._pipeline = self._plan.bind(assignment.writer.stored_fields)
        for name, state in assignment.students.items():
            self._pipeline.students[name].state = state
        self._stage = self._pipeline.stages[assignment.stage]
        self._is_last = self._stage == self._pipeline.stages[-1]
        # Ray starts an actor again if it dies, and repeats its calls.
        present = {*self._plan.folder.parquet_files(), *self._plan.folder.interim_files()}
        unread = [
            shard for shard in assignment.shards if not self._origin(shard) and self._target(shard) not in present
        ]
        self._reader = ShardReader(self._plan.input, unread)
        self._turn = threading.Lock()
        self._earlier = {name: Earlier(each.find, each.match.is_trusted) for name, each in assignment.earlier.items()}
        self._saved_files, self._is_quick = self._plan.folder.saved_files(), False
        self._open: dict[int, SavedAnswers] = {}

    def save(self) -> None:
        """Save the finished requests of the shards in progress. Write errors are ignored, since they surface
        elsewhere.
        """
        for saved in list(self._open.values()):
            try:
                saved.save()
            except (RayformError, OSError) as error:
                logger.debug("cannot save finished answers: %s", error)

    def __call__(self, shard: int) -> ShardReport:
        if (stamp := self._stamp(self._target(shard), shard)) and stamp.retry == self._assignment.retry:
            return ShardReport(shard, stamp.summary)
        if origin := self._origin(shard):
            return self._continue(shard, origin)
        if shard not in self._reader.shards:
            return ShardReport(shard)  # Its file is damaged, which the check at the job's end finds.
        with closing(self._reader.take(shard)) as rows:
            # The stamp comes first, so that an image file that is edited meanwhile is noticed.
            stamp, faults = self._assignment.writer.stamp(shard, rows, 0), self._plan.input.faults(shard)
            stamp.unreadable = sorted(faults)
            return self._run(shard, stamp, rows, Work.of(map(RowKey, self._plan.layout.span(shard)), faults))

    def _origin(self, shard: int) -> str | None:
        """Return the name of the file of earlier answers that this stage continues, or None to start from the input."""
        if self._stage.number:
            return interim_name(shard, self._stage.number - 1)
        return part_name(shard) if shard in self._assignment.to_retry else None

    def _target(self, shard: int) -> str:
        return part_name(shard) if self._is_last else interim_name(shard, self._stage.number)

    def _stamp(self, name: str, shard: int) -> Stamp | None:
        with suppress(DamagedPart, FileNotFoundError):
            stamp = with_adopted_stamp(self._plan.folder.footer(name), self._plan.manifest).stamp
            if stamp and (stamp.output, stamp.first_row) == (self._plan.manifest.id, self._plan.layout.span(shard)[0]):
                return stamp
        return None

    def _continue(self, shard: int, origin: str) -> ShardReport:
        """Run a shard from its file of earlier answers. That file has the input's cells, so the input is not needed."""
        folder, attempt = self._plan.folder, self._assignment.retry * (shard in self._assignment.to_retry)
        if (stamp := self._stamp(origin, shard)) is None:
            return ShardReport(shard)  # The check at the job's end handles it.
        report = ShardReport(shard)
        try:
            with ExitStack() as stack:
                file = stack.enter_context(folder.open(origin))
                work = self._pipeline.unfinished(
                    lambda names: pa.concat_tables(row_groups(file, names)), self._stage, attempt, {*stamp.unreadable}
                )
                report = self._run(shard, stamp, stack.enter_context(closing(Spool(row_groups(file)))), work)
        except DamagedPart as damage:
            if not self._stage.number:
                raise InputError(f"{origin} in {folder.name} {damage}; delete it to have its rows run again") from None
        if self._stage.number:
            folder.delete(origin)
        return report

    def _run(self, shard: int, stamp: Stamp, rows: Iterable[pa.Table], work: Work) -> ShardReport:
        plan, started = self._plan, time.monotonic()
        files, delay = self._saved_files.get(shard, []), QUICK_SECONDS * self._is_quick
        saved = self._open[shard] = SavedAnswers(self._engines, plan.folder, plan.manifest.id, shard, files, delay)
        try:
            report = self._answer(shard, stamp, rows, work, saved)
        except BaseException:
            with suppress(RayformError, OSError):
                saved.save()
            raise
        finally:
            del self._open[shard]
        saved.discard()
        self._is_quick = time.monotonic() - started < QUICK_SECONDS
        return report

    def _answer(self, shard: int, stamp: Stamp, rows: Iterable[pa.Table], work: Work, engines: Engines) -> ShardReport:
        assignment, keys, notes = self._assignment, list[RowKey](), Notes(stamp.hidden, {*stamp.copied})
        pipeline = with_reuse(self._pipeline, self._earlier, notes)
        answered = pipeline.run(
            self._stage, rows, work, engines, expected=assignment.rows, on_output=keys.append, turn=self._turn
        )
        done = [] if self._is_last else pipeline.done_after(self._stage)
        asked = {*stamp.asked, *(key.row or 0 for key in keys)} if self._plan.settings.reuse else set()
        summary = Summary(reused_rows=stamp.summary.reused_rows + len(notes.copied - asked) * self._is_last)
        stamp = msgspec.structs.replace(stamp, summary=summary, retry=assignment.retry, done=done, hidden=notes.hidden)
        stamp.asked, stamp.copied = ([], []) if self._is_last else (sorted(asked), sorted(notes.copied))
        if assignment.retry and stamp.retried is not None:
            stamp.retried = stamp.retried | {assignment.retry: [key.row or 0 for key in work.keys.values()]}
        for_later_stages = [LAYOUT] * (LAYOUT.name in pipeline.carried and not self._is_last)
        added = [*pipeline.fields_after(self._stage), *for_later_stages]
        summary = assignment.writer.commit(self._target(shard), stamp, answered, added)
        return ShardReport(shard, summary, len(keys))


class ShardReader:
    """Reads shards in one pass over the input, for threads that ask nearly in order. Row groups cannot be seeked."""

    def __init__(self, job_input: JobInput, shards: list[int]) -> None:
        self.shards = set(shards)
        self._unread = zip(shards, job_input.read(shards), strict=True)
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
