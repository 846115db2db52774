"""A list of steps, bound to the types of its rows. Jobs, tables, datasets and `rayform check` all go through it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol, Self

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...params.errors import InputError
from ..sources.tables import row_bytes, take
from .embed import Embed
from .generate import Generate
from .pdf_rows import CARRIED
from .rounds import Engines, drive
from .step import POSITION, Batch, Context, Round, Rounds, RowKey, Step
from .stored_types import conformed
from .task import TaskConfig
from .task_list import TaskList

if TYPE_CHECKING:
    from .student import Student

BATCH_BYTES = 4 * 2**20
PIECE_BYTES = 64 * 2**20
"""The target size of an output table. Arrow's 32-bit offsets limit an array, and so a row group, to 2 GiB."""


@dataclass(frozen=True)
class Stage:
    """Steps that run on one model before the next one starts."""

    number: int
    waves: list[list[str]]
    """The names of the stage's steps, grouped into waves. The steps of one wave run concurrently."""

    @property
    def names(self) -> list[str]:
        return [name for wave in self.waves for name in wave]


@dataclass(frozen=True)
class Work:
    """The rows that a stage must run, among tables that come from the input or hold earlier answers."""

    keys: Mapping[int, RowKey]
    """The key of each row to run, by its position in the tables, in ascending order."""
    replaced: Collection[int]
    """The positions of the rows that the new answers replace. All other rows stay as they are."""
    faults: Mapping[int, str] = field(default_factory=dict)
    """An error message for each row that must fail without a request, by row_index."""

    @classmethod
    def of(cls, keys: Iterable[RowKey], faults: Mapping[int, str] | None = None) -> "Work":
        """Return the `Work` that runs every row, given the rows' keys in order."""
        by_position = dict(enumerate(keys))
        return cls(by_position, range(len(by_position)), faults or {})


class Wrapper(Protocol):
    """An object that runs in place of a step, such as to reuse answers. Its members mean the same as `Step`'s."""

    batch_rows: int

    def run(self, batch: Batch) -> Rounds[pa.Table]: ...

    def fail(self, errors: Sequence[str]) -> pa.Table: ...


class Pipeline(ABC):
    """A job's steps, validated against the input's schema without a model. Subclasses define the output columns."""

    stages: list[Stage]
    fields: list[pa.Field]
    """The columns that follow the input's."""
    columns: list[str]
    """The input's columns that the steps read."""
    changed_columns: Sequence[str] = ()
    """The input's columns whose cells differ in the output."""

    def __init__(self, tasks: TaskList, schema: pa.Schema, contexts: Mapping[str, Context]) -> None:
        self.tasks, self.prefix, self._schema = tasks, tasks.first.output_prefix, schema
        self.steps: dict[str, Generate | Embed] = {}
        self.students: dict[str, Student] = {}
        """The student classifiers that wrap the steps with `min_agreement`, by step name."""
        self._wrappers: Mapping[str, Wrapper] = {}
        self.warnings: list[str] = []
        self._contexts = dict(contexts)
        self.carried = CARRIED if any(context.has_pdfs for context in contexts.values()) else ()
        """The columns that a batch keeps besides `columns`, if its rows have them."""
        self._schemas: dict[str, pa.Schema] = {}

    def task_of(self, stage: Stage) -> TaskConfig:
        """Return a task that has the stage's model and adapter."""
        return self.tasks.tasks[stage.names[0]]

    def condition_columns(self, name: str) -> list[str]:
        """Return the columns that a step's `where` reads."""
        return []

    def binding_of(self, name: str) -> tuple[TaskConfig, pa.Schema, Context]:
        """Return the task, with its defaults filled in, and the schema and context that a step is bound with."""
        context = self._contexts[name]
        task = self.tasks.tasks[name].with_defaults(context.defaults)
        return msgspec.structs.replace(task, engine=context.engine or task.engine), self._schemas[name], context

    def wrapped(self, wrappers: Mapping[str, Wrapper]) -> Self:
        """Return a copy of the pipeline in which `wrappers`, keyed by step name, run in place of their steps."""
        pipeline = copy.copy(self)
        pipeline._wrappers = wrappers
        return pipeline

    def fields_after(self, stage: Stage) -> list[pa.Field]:
        """Return the columns that follow the input's once a stage has run."""
        return self.fields

    def done_after(self, stage: Stage) -> list[str]:
        """Return the names of the steps in `stage` and in all earlier stages."""
        return [name for each in self.stages[: stage.number + 1] for name in each.names]

    @property
    def sample_rows(self) -> int:
        return max(step.sample_rows for step in self.steps.values())

    @abstractmethod
    def fit(self, sample: Batch, engines_of: Callable[[Stage], Engines]) -> dict[str, dict[str, Any]]:
        """Fit each step to a random sample of `sample_rows` rows, and return the states by the steps' names."""

    @abstractmethod
    def unfinished(self, read: Callable[[list[str]], pa.Table], stage: Stage, attempt: int, skip: set[int]) -> Work:
        """Return the rows of a file of answers that a stage must still run, in a retry or after an earlier stage.

        Args:
            read: Reads the named columns of the file.
            stage: The stage that is to run.
            attempt: The number of the retry, or 0.
            skip: The row_index of each row that must stay failed.
        """

    def needed(self, table: pa.Table) -> pa.Table:
        """Return only the columns that the steps need, from a table of input rows or of the previous stage's rows."""
        names = {*self.columns, *self.carried, *(each.name for each in self.fields_after(self.stages[0]))}
        return table.select([name for name in table.column_names if name in names])

    def reaching(self, name: str, batch: Batch) -> Batch:
        """Return the rows of a batch on which step `name` would run. The step must be in the first wave of its
        stage.
        """
        return batch

    def dry_run(self, name: str, batch: Batch) -> Round:
        """Return a step's first requests for rows of the input, without sending them."""
        return next(self.steps[name].run(batch), ())

    def run(
        self,
        stage: Stage,
        tables: Iterable[pa.Table],
        work: Work,
        engines: Engines,
        *,
        expected: int | None = None,
        on_output: Callable[[RowKey], object] | None = None,
        turn: AbstractContextManager[Any] | None = None,
    ) -> Iterator[pa.Table]:
        """Run a stage, and return the rows with their answers in pieces. Only the answers are held meanwhile.

        Args:
            stage: The steps to run.
            tables: The rows. They are read twice, the second time as the result is read.
            work: Which rows run.
            engines: They have the stage's model.
            expected: How many rows the whole job has.
            on_output: Called with the key of each request that has finished.
            turn: Held while the rows' first requests are sent, so that concurrent runs finish one after another.
        """
        fields = self.fields_after(stage)

        def pieces() -> Any:
            with turn or nullcontext():
                for positions, batch in self._batches(stage, tables, work.keys):
                    yield self._placed(self._answer(batch, stage, work.faults), positions, batch.keys, fields)

        schema = pa.schema([(POSITION, pa.int64()), *fields])
        with closing(pieces()) as unsent:
            answers = pa.concat_tables([schema.empty_table(), *drive(unsent, engines, expected, on_output)])
        return self._joined(tables, answers, work.replaced)

    @abstractmethod
    def _answer(self, batch: Batch, stage: Stage, faults: Mapping[int, str]) -> Rounds[pa.Table]:
        """Run a stage on a batch, and return POSITION and the answer columns, named without the output prefix."""

    def _bind(self, name: str, schema: pa.Schema, **changes: Any) -> Step:
        self._schemas[name] = schema
        self._contexts[name] = replace(self._contexts[name], **changes)
        task, _, context = self.binding_of(name)
        self.steps[name] = (Generate if task.embed is None else Embed)(task, schema, context)
        if task.min_agreement is not None:
            from .student import Student  # It loads SciPy.

            self.students[name] = Student(name, self.steps[name], task, schema, context)
        return self.steps[name]

    def _fit(self, name: str, sample: Batch, engines: Callable[[], Engines]) -> dict[str, Any]:
        step = self.steps[name]
        with self.tasks.blaming(name):
            [state] = drive([step.fit(sample)], engines() if step.sample_rows else None)
        if state:
            self._bind(name, self._schemas[name], state=state)
        return state

    def _set_fields(self, fields: Iterable[pa.Field], stored: Sequence[pa.Field] | None, with_row_index: bool) -> None:
        """Set `fields` to the prefixed answer columns, or to the output's `stored` ones. Refuse clashes with the
        input.
        """
        added = [pa.field("row_index", pa.int64())] * with_row_index + list(fields)
        self.fields = list(stored or (each.with_name(self.prefix + each.name) for each in added))
        names = {each.name.casefold() for each in self.fields}  # SQL engines do not tell `Error` from `error`.
        if clashes := [name for name in self._schema.names if name.casefold() in names]:
            raise InputError(
                f"the input already has {', '.join(map(repr, clashes))}, which the output would add; "
                f"set {'another ' if self.prefix else ''}output_prefix (--output-prefix)"
            )

    def _run_step(self, name: str, batch: Batch, errors: Mapping[int, str], runs: list[int]) -> Rounds[pa.Table]:
        """Return a step's answers for the rows at the positions `runs`, and its failures for those in `errors`."""
        step = self._wrappers.get(name) or self.students.get(name) or self.steps[name]
        tables = [_moved((yield from step.run(batch.take(runs))), runs)]
        if not errors:
            return tables[0]
        tables.append(_moved(step.fail(list(errors.values())), list(errors)))
        return pa.concat_tables(tables, promote_options="default").sort_by(POSITION)

    def _batches(
        self, stage: Stage, tables: Iterable[pa.Table], keys: Mapping[int, RowKey]
    ) -> Iterator[tuple[list[int], Batch]]:
        """Yield batches of the rows that run, with their positions. Each is a copy of just the columns it needs."""
        steps = (self._wrappers.get(name) or self.steps[name] for name in map(self.tasks.target, stage.names))
        most_rows, start = min(step.batch_rows for step in steps), 0
        running = np.fromiter(keys, np.int64, len(keys))
        for table in map(self.needed, tables):
            places = running[slice(*np.searchsorted(running, [start, start + len(table)]))] - start
            for part in _parts(row_bytes(table)[places], BATCH_BYTES, most_rows):
                positions = (places[part] + start).tolist()
                yield positions, Batch(take(table, places[part]), list(map(keys.__getitem__, positions)))
            start += len(table)

    def _placed(
        self, answering: Rounds[pa.Table], positions: list[int], keys: Sequence[RowKey], fields: list[pa.Field]
    ) -> Rounds[pa.Table]:
        """Give a batch's answers their final columns, and the positions of their rows in the tables."""
        answers = yield from answering
        own = answers[POSITION].to_numpy()
        places = np.array(positions)[own]
        if any(map(attrgetter("samples"), keys)):  # A sample that is run alone takes the place of that very sample.
            places += np.where([bool(keys[each].samples) for each in own], answers["sample_index"], 0)
        answers = answers.append_column("row_index", pa.array(list(map(attrgetter("row"), keys)), pa.int64()).take(own))
        answers = conformed(
            answers.rename_columns([self.prefix + name for name in answers.column_names]), pa.schema(fields)
        )
        return answers.add_column(0, POSITION, pa.array(places))

    def _joined(self, tables: Iterable[pa.Table], answers: pa.Table, replaced: Collection[int]) -> Iterator[pa.Table]:
        positions, gone, start = answers.column(0).to_numpy(), np.fromiter(replaced, np.int64), 0
        added = {each.name for each in self.fields_after(self.stages[0])}
        for table in tables:
            first, stop = np.searchsorted(positions, [start, start + len(table)])
            places, new = positions[first:stop] - start, answers.slice(first, stop - first).remove_column(0)
            if len(kept := np.flatnonzero(~np.isin(np.arange(start, start + len(table)), gone))):
                places = np.concatenate([places, kept])
                order = np.argsort(places, kind="stable")
                old = take(conformed(table, new.schema), kept)
                places, new = places[order], pa.concat_tables([new, old]).take(order)
            start += len(table)
            yield from self._beside(
                table.select([name for name in table.column_names if name not in added]), places, new
            )

    def _beside(self, rows: pa.Table, places: NDArray[np.int64], answers: pa.Table) -> Iterator[pa.Table]:
        """Join each answer to the row at its position in `places`, and yield tables of at most about PIECE_BYTES."""
        schema = pa.schema([*rows.schema, *answers.schema], rows.schema.metadata)
        for part in _parts(row_bytes(rows)[places] + row_bytes(answers), PIECE_BYTES, len(places)):
            own = places[part]
            is_stretch = (np.diff(own) == 1).all()
            cells = rows.slice(own[0], len(own)) if is_stretch else take(rows, own.tolist())
            yield pa.Table.from_arrays([*cells.columns, *answers[part].columns], schema=schema)


def _moved(answers: pa.Table, positions: Sequence[int]) -> pa.Table:
    """Map the answers' POSITION from a subset of a batch, which has the rows at `positions`, to the whole batch."""
    return answers.set_column(0, POSITION, pa.array(np.asarray(positions, np.int64)).take(answers[POSITION]))


def _parts(sizes: NDArray[np.int64], most_bytes: int, most_rows: int) -> Iterator[slice]:
    """Yield slices of consecutive rows that keep within both limits. A row larger than `most_bytes` goes alone."""
    ends, start = np.cumsum(sizes), 0
    while start < len(sizes):
        fitting = int(np.searchsorted(ends, ends[start] - sizes[start] + most_bytes, side="right"))
        stop = max(start + 1, min(fitting, start + most_rows))
        yield slice(start, stop)
        start = stop
