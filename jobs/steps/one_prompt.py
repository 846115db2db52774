"""The pipeline of a job with one prompt: the answer is spread over several columns, with an output row per sample."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...actors.grammar.answers import has_quotes
from ..sources.cells import cell_text
from .fields import FieldPath, cell_at, field_paths, is_text, source_name, with_field
from .pipeline import Pipeline, Stage, Work
from .rounds import Engines
from .step import Batch, Context, Rounds, RowKey
from .task_list import ONLY_STEP, TaskList

_CHUNK_COLUMNS = ("chunk_index", "chunk_start", "chunk_end")


class OnePrompt(Pipeline):
    def __init__(
        self,
        tasks: TaskList,
        schema: pa.Schema,
        contexts: Mapping[str, Context],
        stored: Sequence[pa.Field] | None = None,
        with_row_index: bool = True,
    ) -> None:
        super().__init__(tasks, schema, contexts)
        task, types = tasks.first, {each.name: each.type for each in stored or ()}
        answer = "parsed" if task.embed is None else "embedding"
        step = self._bind(ONLY_STEP, schema, answer_type=types.get(self.prefix + answer))
        self.stages, self.columns, self.warnings = [Stage(0, [[ONLY_STEP]])], step.columns, list(step.warnings)
        # A task gets these without asking, so an input that has one of their names must still run.
        unasked = {"confidence", "conflicts", *["spans"] * (not has_quotes(task.constraint))}
        inputs = set(map(str.casefold, schema.names))
        taken = [
            each for each in step.fields if each.name in unasked and (self.prefix + each.name).casefold() in inputs
        ]
        for each in taken:
            name = self.prefix + each.name
            self.warnings.append(f"the input has a column {name!r}, so none is added; output_prefix keeps both")
        fields = [each for each in step.fields if each not in taken]
        self._set_fields(fields + [pa.field("answered_by", pa.string())] * bool(self.students), stored, with_row_index)
        self._cut: FieldPath = ()
        if not task.merge_chunks and not contexts[ONLY_STEP].defaults.get("chunk_rows_repeat_the_text"):
            self._cut = field_paths(schema)[source_name(task.prompt, task.source_column, schema) or ""]
            self.changed_columns = self._cut[:1]

    def fit(self, sample: Batch, engines_of: Callable[[Stage], Engines]) -> dict[str, dict[str, Any]]:
        return {ONLY_STEP: self._fit(ONLY_STEP, sample, functools.partial(engines_of, self.stages[0]))}

    def unfinished(self, read: Callable[[list[str]], pa.Table], stage: Stage, attempt: int, skip: set[int]) -> Work:
        """Return a retry's work: whole rows that have no valid answer, and otherwise only the invalid samples."""
        names = ["row_index", "sample_index", "valid", *_CHUNK_COLUMNS * (not self.tasks.first.merge_chunks)]
        table = read([self.prefix + name for name in names]).rename_columns(names)
        lines = [line | {"position": position} for position, line in enumerate(table.to_pylist())]
        keys, replaced = {}, set[int]()
        for row, group in itertools.groupby(lines, lambda line: line["row_index"]):
            of_row = list(group)
            invalid = [line for line in of_row if not line["valid"] and row not in skip]
            replaced.update(line["position"] for line in invalid)
            for chunk, same_chunk in itertools.groupby(invalid, lambda line: line.get("chunk_index", 0)):
                first, *_ = of_chunk = list(same_chunk)
                span = None if first.get("chunk_start") is None else (first["chunk_start"], first["chunk_end"])
                samples = tuple(line["sample_index"] for line in of_chunk) if invalid != of_row else ()
                keys[first["position"] - first["sample_index"]] = RowKey(row, chunk, attempt, span, samples)
        return Work(keys, replaced)

    def _answer(self, batch: Batch, stage: Stage, faults: Mapping[int, str]) -> Rounds[pa.Table]:
        errors = batch.among(faults)
        return self._run_step(ONLY_STEP, batch, errors, [at for at in range(len(batch.keys)) if at not in errors])

    def _beside(self, rows: pa.Table, places: NDArray[np.int64], answers: pa.Table) -> Iterator[pa.Table]:
        """Join answers to their rows. A chunk's row keeps only its chunk of the source, or the output grows
        quadratically.
        """
        path = self._cut
        if not path or not len(rows) or not is_text((first := cell_at({path[0]: rows[path[0]][0]}, path)).type):
            yield from super()._beside(rows, places, answers)
            return

        @functools.lru_cache(maxsize=1)
        def text_at(place: int) -> str:
            return cell_text(path[-1], cell_at({path[0]: rows[path[0]][place]}, path))

        def chunk(place: int, start: int | None, end: int) -> Any:
            cell = cell_at({path[0]: rows[path[0]][place]}, path)
            if start is None or not cell.is_valid:
                return cell.as_py()
            return text if len(text := text_at(place)) == end - start else text[start:end]

        spans = (answers[self.prefix + name].to_pylist() for name in _CHUNK_COLUMNS[1:])
        chunks = map(chunk, places.tolist(), *spans)
        for table in super()._beside(with_field(rows, path, pa.nulls(len(rows), first.type)), places, answers):
            yield with_field(table, path, pa.array(list(itertools.islice(chunks, len(table))), first.type))
