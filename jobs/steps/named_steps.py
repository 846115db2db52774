"""The pipeline of a job with `steps`: one output row per input row, with an answer and an `_info` column per step."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...params.errors import InputError
from ...params.outputs import RequestOutput
from .condition import Condition
from .pipeline import Pipeline, Stage, Work
from .rounds import Engines, drive, together
from .step import COPIED, POSITION, Batch, Context, Round, Rounds, RowKey
from .stored_types import conformed
from .task_list import TaskList

DUE = "due steps"
"""The name of a column in the files between two stages, which lists the steps that each row has yet to run."""

Due = dict[str, NDArray[np.bool_]]
"""For each step, whether it has yet to run on each row of a batch."""


class NamedSteps(Pipeline):
    def __init__(
        self,
        tasks: TaskList,
        schema: pa.Schema,
        contexts: Mapping[str, Context],
        stored: Sequence[pa.Field] | None = None,
        with_row_index: bool = True,
    ) -> None:
        super().__init__(tasks, schema, contexts)
        self.conditions: dict[str, Condition] = {}
        self.reads: dict[str, set[str]] = {}
        """For each step, the steps whose columns its prompt or its `where` names."""
        self._own: dict[str, pa.Field] = {}
        self.columns = []
        for name in tasks.tasks:
            with tasks.blaming(name):
                self._add(name, {each.name.removeprefix(self.prefix): each.type for each in stored or ()})
        outcome = [pa.field("valid", pa.bool_()), pa.field("error", pa.string())]
        self._set_fields([*self._own.values(), *outcome], stored, with_row_index)
        self._targets = [name for name, task in tasks.tasks.items() if task.replaces is None]
        self._waits_for = {name: self._predecessors(name) for name in tasks.tasks}
        self.stages = self._schedule()

    def condition_columns(self, name: str) -> list[str]:
        return self.conditions[name].columns if name in self.conditions else []

    def fields_after(self, stage: Stage) -> list[pa.Field]:
        return self.fields + [pa.field(self.prefix + DUE, pa.list_(pa.string()))] * (stage != self.stages[-1])

    def fit(self, sample: Batch, engines_of: Callable[[Stage], Engines]) -> dict[str, dict[str, Any]]:
        """Fit each step to the sampled rows that reach it, first running the steps that it depends on over the
        sample.
        """
        fitted = (name for name, step in self.steps.items() if step.sample_rows)
        needed = set[str]().union(*(_closure(name, self._waits_for) for name in fitted))
        batch, due, states = *self._start(sample), {}
        for stage, name in ((each, name) for each in self.stages for name in each.names):
            errors, runs = self._select(name, batch, due)
            states[name] = self._fit(name, batch.take(runs), functools.partial(engines_of, stage))
            if name in needed:
                [answers] = drive([self._run_step(name, batch, errors, runs)], engines_of(stage))
                batch = self._store(name, batch, due, answers, errors)
        return states

    def unfinished(self, read: Callable[[list[str]], pa.Table], stage: Stage, attempt: int, skip: set[int]) -> Work:
        table = read([self.prefix + name for name in ("row_index", DUE if stage.number else "valid")])
        rows, is_open = table.column(0), table.column(1).is_valid() if stage.number else pc.invert(table.column(1))
        pairs = enumerate(zip(rows.to_pylist(), is_open.to_pylist(), strict=True))
        keys = {at: RowKey(row, attempt=attempt) for at, (row, runs) in pairs if runs and row not in skip}
        return Work(keys, keys)

    def reaching(self, name: str, batch: Batch) -> Batch:
        batch, due = self._start(batch)
        return batch.take(self._select(name, batch, due)[1])

    def dry_run(self, name: str, batch: Batch) -> Round:
        """Return a step's first requests, with placeholders for earlier answers. A `where` that reads one counts as
        true.
        """
        condition, failed, rows = self.conditions.get(name), list[tuple[RowKey, RequestOutput]](), batch.rows
        for column, each in self._own.items():
            rows = rows.append_column(column, pa.repeat(pa.scalar(_placeholder(column, each.type)), len(rows)))
        batch = Batch(rows, batch.keys)
        if condition is not None and self._own.keys().isdisjoint(condition.columns):
            errors, runs = self._select(name, batch, {name: np.ones(len(batch.keys), bool)})
            failed = [(batch.keys[place], RequestOutput.failed(0, error)) for place, error in errors.items()]
            batch = batch.take(runs)
        return itertools.chain(failed, super().dry_run(name, batch))

    def _add(self, name: str, stored: Mapping[str, pa.DataType]) -> None:
        """Bind a step to the input's columns and those of the steps before it."""
        task, target = self.tasks.tasks[name], self.tasks.target(name)
        inputs = set(map(str.casefold, self._schema.names))
        if not inputs.isdisjoint([name.casefold(), f"{name}_info".casefold()]):
            raise InputError("the input has a column of that name; choose another")
        schema = pa.schema([*self._schema, *self._own.values()])
        step = self._bind(name, schema, is_named=True, answer_type=stored.get(target))
        self.warnings += [f"step {name!r}: {warning}" for warning in step.warnings]
        if task.where is not None:
            self.conditions[name] = Condition(task.where, schema)
        columns = [*step.columns, *self.condition_columns(name)]
        self.columns += [column for column in columns if column not in self._own and column not in self.columns]
        self.reads[name] = {each for each in self.steps if each in columns or f"{each}_info" in columns}
        kind = pa.schema(step.fields).field(step.answer_column).type
        if target == name:
            details = [each for each in step.fields if each.name not in (step.answer_column, "sample_index")]
            info = pa.struct({each.name: each.type for each in details} | {"answered_by": pa.string()})
            self._own |= {
                name: pa.field(name, kind),
                f"{name}_info": pa.field(f"{name}_info", stored.get(f"{name}_info", info)),
            }
        elif kind != self._own[target].type:
            raise InputError(
                f"its answer is a {kind}, and that of {target!r}, which it replaces, a {self._own[target].type}"
            )

    def _predecessors(self, name: str) -> set[str]:
        """Return the earlier steps that write what this one reads or writes, or read what it writes."""
        target, names = self.tasks.target, list(self.steps)
        # A step's answer is reused along with those that replace it, so it waits for what they read too.
        touched = {target(name)}.union(*(self.reads[each] for each in (name, *self.tasks.replacers(name))))
        return {
            each for each in names[: names.index(name)] if target(each) in touched or target(name) in self.reads[each]
        }

    def _schedule(self) -> list[Stage]:
        """Group the steps into stages, letting each model run all the steps that it can before the next model
        starts.
        """
        models = {name: (task.engine, task.lora) for name, task in self.tasks.tasks.items()}
        stages, left = list[Stage](), list(self.steps)
        while left:
            stages.append(Stage(len(stages), []))
            model = models[left[0]]
            while wave := [name for name in left if models[name] == model and self._waits_for[name].isdisjoint(left)]:
                if stages[-1].waves and not self.students.keys().isdisjoint(wave):
                    break  # A student is tested on the rows that reach it, so the steps before must have finished.
                stages[-1].waves.append(wave)
                left = [name for name in left if name not in wave]
        return stages

    def _answer(self, batch: Batch, stage: Stage, faults: Mapping[int, str]) -> Rounds[pa.Table]:
        batch, due = self._start(batch)
        # A fault is known only to the first stage, so the row fails in every step at once.
        if broken := batch.among(faults):
            for is_due in due.values():
                is_due[list(broken)] = False
            for name in self._targets:
                batch = self._store(name, batch, {}, (yield from self._run_step(name, batch, broken, [])), broken)
        for wave in stage.waves:
            chosen = [self._select(name, batch, due) for name in wave]
            results = yield from together(
                [self._run_step(name, batch, *each) for name, each in zip(wave, chosen, strict=True)]
            )
            for name, (errors, _), answers in zip(wave, chosen, results, strict=True):
                batch = self._store(name, batch, due, answers, errors)
        problems = [
            pc.binary_join_element_wise(f"{name}: ", self._detail(batch, name, "error"), "") for name in self._targets
        ]
        error = pc.coalesce(*problems)
        columns = {POSITION: np.arange(len(batch.keys))} | {name: batch.rows[name] for name in self._own}
        is_due = np.column_stack(list(due.values()))
        offsets = pa.array(np.concatenate([[0], is_due.sum(axis=1).cumsum()]), pa.int32())
        names = pa.ListArray.from_arrays(offsets, pa.array(list(due)).take(np.nonzero(is_due)[1]))
        return pa.table(columns | {"valid": error.is_null(), "error": error, DUE: names})

    def _start(self, batch: Batch) -> tuple[Batch, Due]:
        """Add a column for each step to a batch, without the output prefix. Also return which rows each step is due
        on.
        """
        rows, count = batch.rows, len(batch.keys)
        earlier = {
            name: rows[self.prefix + name] for name in [*self._own, DUE] if self.prefix + name in rows.column_names
        }
        own = {
            name: earlier[name].cast(each.type) if earlier else pa.nulls(count, each.type)
            for name, each in self._own.items()
        }
        kept = [*self.columns, *(name for name in self.carried if name in rows.column_names)]
        batch = Batch(pa.table({name: rows[name] for name in kept} | own), batch.keys)
        due = {name: np.full(count, not earlier and name in self._targets) for name in self.steps}
        if DUE in earlier:
            lists = earlier[DUE].combine_chunks()
            for name, is_due in due.items():
                is_due[pc.list_parent_indices(lists).filter(pc.equal(lists.flatten(), name)).to_numpy()] = True
        if DUE in earlier or not earlier:
            return batch, due
        # In a retry, an answer is also open if a step that may replace it depends on an invalid one.
        group_reads = {name: set[str]() for name in self._targets}
        for name, reads in self.reads.items():
            group_reads[self.tasks.target(name)] |= reads
        for name in self._targets:
            causes = {name} if group_reads[name] - {name} == self.reads[name] else {name, *_closure(name, group_reads)}
            for cause in causes:
                due[name] |= np.asarray(self._detail(batch, cause, "error").is_valid())
        return batch, due

    def _select(self, name: str, batch: Batch, due: Due) -> tuple[dict[int, str], list[int]]:
        """Evaluate a step's `where`. Return its errors by row position, and the positions of the rows that the step
        runs on.
        """
        places: list[int] = np.flatnonzero(due[name]).tolist()
        if name not in self.conditions or not places:
            return {}, places
        verdicts = dict(zip(places, self.conditions[name].evaluate(batch.take(places)), strict=True))
        errors = {place: verdict for place, verdict in verdicts.items() if isinstance(verdict, str)}
        return errors, [place for place, verdict in verdicts.items() if verdict is True]

    def _store(self, name: str, batch: Batch, due: Due, answers: pa.Table, errors: Mapping[int, str]) -> Batch:
        """Write a step's answers into the batch, and mark the steps that depend on or replace them as due."""
        target, count = self.tasks.target(name), len(batch.keys)
        places = answers[POSITION].to_numpy()
        has_failed = np.isin(places, list(errors))
        sources = np.arange(count)  # Into the old cells, and after those the new ones. -1 is null.
        if due and name == target:
            sources[due[name]] = -1
        stands = np.asarray(answers["valid"]) | has_failed | (name == target)
        sources[places[stands]] = count + np.flatnonzero(stands)
        authors = (
            answers["answered_by"] if "answered_by" in answers.column_names else pa.nulls(len(answers), pa.string())
        )
        answers = pa.table(
            dict(zip(answers.column_names, answers.columns, strict=True)) | {"answered_by": authors.fill_null(name)}
        )
        details = conformed(answers, pa.schema(self._own[f"{target}_info"].type)).to_struct_array()
        rows = batch.rows
        for column, new in ((target, answers[self.steps[name].answer_column]), (f"{target}_info", details)):
            cells = pa.chunked_array([*rows[column].chunks, *new.chunks], rows[column].type)
            rows = rows.set_column(
                rows.column_names.index(column), column, cells.take(pa.array(sources, mask=sources < 0))
            )
        old, batch = batch, Batch(rows, batch.keys)
        if not due:
            return batch
        before, after = (
            np.asarray(self._detail(each, target, "valid").cast(pa.int8()).fill_null(-1)) for each in (old, batch)
        )
        is_changed = (sources != np.arange(count)) & ((after == 1) | (after != before))
        # A copied answer is final: the steps that may replace it had their turn in the earlier output.
        is_copied = np.asarray(answers[COPIED].fill_null(False)) if COPIED in answers.column_names else False
        due[name][:] = False
        for each, task in self.tasks.tasks.items():
            if task.replaces == name:
                due[each][places[~(has_failed | is_copied)]] = True
            elif task.replaces is None and name in self._waits_for[each] and target in self.reads[each]:
                due[each] |= is_changed
        return batch

    def _detail(self, batch: Batch, name: str, detail: str) -> pa.ChunkedArray:
        return pc.struct_field(batch.rows[f"{name}_info"], detail)


def _placeholder(name: str, kind: pa.DataType) -> Any:
    """Return placeholder text such as `<topic>` for a step's answer, or a dict of placeholders for a struct."""
    if pa.types.is_struct(kind):
        return {each.name: _placeholder(f"{name}.{each.name}", each.type) for each in kind}
    return f"<{name}>"


def _closure(name: str, edges: Mapping[str, set[str]]) -> set[str]:
    """Return the names that can be reached from `name` by following one or more `edges`."""
    reached, pending = set[str](), [name]
    while pending:
        new = edges[pending.pop()] - reached
        reached |= new
        pending += new
    return reached
