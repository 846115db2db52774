"""A job with `steps`: each step has a column for its answer and one for the details, and each input row one row."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...params.errors import InputError
from ...params.outputs import RequestOutput
from .condition import Condition
from .pipeline import Pipeline, Stage, Work
from .rounds import Engines, drive, together
from .step import POSITION, Batch, Context, Round, Rounds, RowKey
from .stored_types import conformed
from .task_list import TaskList

DUE = "due steps"
"""A column of the files between two stages: the steps that each row has yet to go through."""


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

    def fields_after(self, stage: Stage) -> list[pa.Field]:
        return self.fields + [pa.field(self.prefix + DUE, pa.list_(pa.string()))] * (stage != self.stages[-1])

    def fit(self, sample: Batch, engines_of: Callable[[Stage], Engines]) -> dict[str, dict[str, Any]]:
        """A step is fitted to the sample's rows that reach it, so the steps that it waits for run on the sample."""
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
        """A placeholder stands for each earlier answer, and a `where` that needs one counts as true."""
        condition, failed, rows = self.conditions.get(name), list[tuple[RowKey, RequestOutput]](), batch.rows
        for column, each in self._own.items():
            rows = rows.append_column(column, pa.repeat(pa.scalar(_placeholder(column, each.type)), len(rows)))
        batch = Batch(rows, batch.keys)
        if condition is not None and self._own.keys().isdisjoint(condition.columns):
            errors, runs = self._select(name, batch, [{name} for _ in batch.keys])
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
        columns = [*step.columns, *(self.conditions[name].columns if name in self.conditions else ())]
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
        touched = {*self.reads[name], target(name)}
        return {
            each for each in names[: names.index(name)] if target(each) in touched or target(name) in self.reads[each]
        }

    def _schedule(self) -> list[Stage]:
        """Let each model run all the steps that it can before the next one starts."""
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
            for place in broken:
                due[place].clear()
            for name in self._targets:
                batch = self._store(name, batch, [], (yield from self._run_step(name, batch, broken, [])), broken)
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
        columns = {POSITION: np.arange(len(due))} | {name: batch.rows[name] for name in self._own}
        return pa.table(columns | {"valid": error.is_null(), "error": error, DUE: [sorted(names) for names in due]})

    def _start(self, batch: Batch) -> tuple[Batch, list[set[str]]]:
        """Give the batch a column for each step under its plain name, and return the steps that are due in each row."""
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
        if DUE in earlier:
            return batch, list(map(set, earlier[DUE].to_pylist()))
        if not earlier:
            return batch, [set(self._targets) for _ in range(count)]
        # In a retry, an answer is also open if a step that may replace it depends on an invalid one.
        due: list[set[str]] = [set() for _ in range(count)]
        group_reads = {name: set[str]() for name in self._targets}
        for name, reads in self.reads.items():
            group_reads[self.tasks.target(name)] |= reads
        for name in self._targets:
            causes = {name} if group_reads[name] - {name} == self.reads[name] else {name, *_closure(name, group_reads)}
            for cause in causes:
                for place in np.flatnonzero(self._detail(batch, cause, "error").is_valid()):
                    due[place].add(name)
        return batch, due

    def _select(self, name: str, batch: Batch, due: list[set[str]]) -> tuple[dict[int, str], list[int]]:
        """Return the rows where the step's `where` fails, with the errors, and those where the step runs."""
        places = [place for place, names in enumerate(due) if name in names]
        if name not in self.conditions or not places:
            return {}, places
        verdicts = dict(zip(places, self.conditions[name].evaluate(batch.take(places)), strict=True))
        errors = {place: verdict for place, verdict in verdicts.items() if isinstance(verdict, str)}
        return errors, [place for place, verdict in verdicts.items() if verdict is True]

    def _store(
        self, name: str, batch: Batch, due: list[set[str]], answers: pa.Table, errors: Mapping[int, str]
    ) -> Batch:
        """Write a step's answers into the batch, and make the steps due that follow from them."""
        target, count = self.tasks.target(name), len(batch.keys)
        places, is_valid = answers[POSITION].to_pylist(), answers["valid"].to_pylist()
        sources: list[int | None] = list(range(count))  # Into the old cells, and after those the new ones.
        for place, names in enumerate(due):
            sources[place] = None if name in names and name == target else place
        for number, (place, valid) in enumerate(zip(places, is_valid, strict=True)):
            if valid or name == target or place in errors:
                sources[place] = count + number
        if "answered_by" not in answers.column_names:
            answers = answers.append_column("answered_by", pa.repeat(name, len(answers)))
        details = conformed(answers, pa.schema(self._own[f"{target}_info"].type)).to_struct_array()
        rows = batch.rows
        for column, new in ((target, answers[self.steps[name].answer_column]), (f"{target}_info", details)):
            cells = pa.chunked_array([*rows[column].chunks, *new.chunks], rows[column].type)
            rows = rows.set_column(rows.column_names.index(column), column, cells.take(pa.array(sources, pa.int64())))
        before, batch = self._detail(batch, target, "valid").to_pylist(), Batch(rows, batch.keys)
        after, ran = self._detail(batch, target, "valid").to_pylist(), set(places).difference(errors)
        readers = {each for each in self._targets if name in self._waits_for[each] and target in self.reads[each]}
        replacers = {each for each, task in self.tasks.tasks.items() if task.replaces == name}
        for place, names in enumerate(due):
            is_changed = sources[place] != place and (after[place] or after[place] != before[place])
            names.discard(name)
            names.update(readers if is_changed else (), replacers if place in ran else ())
        return batch

    def _detail(self, batch: Batch, name: str, detail: str) -> pa.ChunkedArray:
        return pc.struct_field(batch.rows[f"{name}_info"], detail)


def _placeholder(name: str, kind: pa.DataType) -> Any:
    """Return text that stands for a step's answer, or for each field of it."""
    if pa.types.is_struct(kind):
        return {each.name: _placeholder(f"{name}.{each.name}", each.type) for each in kind}
    return f"<{name}>"


def _closure(name: str, edges: Mapping[str, set[str]]) -> set[str]:
    """Return all that can be reached from `name` in one edge or more."""
    reached, pending = set[str](), [name]
    while pending:
        new = edges[pending.pop()] - reached
        reached |= new
        pending += new
    return reached
