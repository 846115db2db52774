"""Reads one step's answers from an output, in the same batch format whether or not the job has named steps."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..sources.tables import take
from ..steps.fields import field_paths, source_name
from ..steps.template import Template
from .output import Output
from .tallies import Place, shuffled_ranks
from .values import decoded, json_values

_READ = (
    *("row_index", "sample_index", "generated_text", "parsed", "valid", "error", "finish_reason"),
    *("num_input_tokens", "num_generated_tokens", "probabilities", "confidence", "spans", "chunks"),
    *("chunk_index", "chunk_start", "chunk_end", "conflicts", "answered_by"),
)
_UNREAD = ("reasoning", "logprobs", "prompt_logprobs")


@dataclass
class AnswerBatch:
    """A batch of one step's answers, from the rows of one output file in which the step ran."""

    part: str
    positions: NDArray[np.int64]
    columns: dict[str, pa.Array]
    """The step's output columns, under the names that they would have in a single-prompt job."""
    inputs: pa.RecordBatch
    valid: list[bool]
    answers: list[Any]
    """Each row's answer as a JSON value, or None if it is invalid."""

    def place(self, offset: int) -> Place:
        return Place(self.part, int(self.positions[offset]))

    @property
    def starts_a_row(self) -> NDArray[np.bool_]:
        """A mask of the output rows that come first for their input row, which may have several samples or chunks."""
        return self.integers("sample_index") + self.integers("chunk_index") < 1

    @property
    def ranks(self) -> NDArray[np.float64]:
        within_row = self.integers("chunk_index") * 2**14 + self.integers("sample_index")
        return shuffled_ranks(self.integers("row_index") + (within_row << 36))

    def integers(self, name: str) -> NDArray[np.int64]:
        """Return a column with 0 for each null, or only zeros if the output lacks it."""
        if name not in self.columns:
            return np.zeros(len(self.valid), np.int64)
        return np.asarray(self.columns[name].cast(pa.int64()).fill_null(0))

    def texts(self, name: str) -> pa.Array:
        """Return a column as text, or only nulls if the output lacks it."""
        return self.columns.get(name, pa.nulls(len(self.valid))).cast(pa.large_string())

    def scores(self) -> Iterator[tuple[str, NDArray[np.int64], NDArray[np.float64]]]:
        """Yield, for each scored choice: its label, the offsets of the rows that scored it, and its probabilities."""
        column = self.columns.get("probabilities")
        if column is None or column.null_count == len(column):
            return
        if pa.types.is_struct(column.type):  # The dicts of a pandas column.
            for field, values in zip(column.type, column.flatten(), strict=True):
                yield field.name, np.flatnonzero(np.asarray(values.is_valid())), np.asarray(values.drop_null())
            return
        entries = column.cast(pa.large_list(pa.struct({"key": pa.large_string(), "value": pa.float64()})))
        offsets = np.arange(len(column)).repeat(np.asarray(entries.value_lengths().fill_null(0)))
        keys, values = entries.flatten().flatten()
        keys = keys.dictionary_encode()
        order = np.argsort(numbers := np.asarray(keys.indices), kind="stable")
        groups = np.split(order, np.bincount(numbers).cumsum()[:-1])
        for choice, group in zip(keys.dictionary.to_pylist(), groups, strict=False):
            yield choice, offsets[group], np.asarray(values)[group]

    def confidences(self) -> NDArray[np.float64]:
        """Return the probability of each row's answer, or NaN. For older outputs it is derived from the scores."""
        if "confidence" in self.columns:
            return np.array(self.columns["confidence"].to_pylist(), np.float64)
        confidences = np.full(len(self.valid), np.nan)
        for choice, offsets, probabilities in self.scores():
            is_chosen = [self.answers[offset] == choice for offset in offsets]
            confidences[offsets[is_chosen]] = probabilities[is_chosen]
        return confidences


class Answers:
    """A reader of one step's answers in an output.

    For a step that replaces another, it reads only the answers that this step wrote into the other's columns.
    """

    def __init__(self, output: Output, step: str) -> None:
        self.output, self.job, self.step = output, output.job, output.job.steps[step]
        schema, prefix = output.schema or pa.schema([]), self.job.prefix
        owner = self.job.column_of(step)
        self._only_by = None if owner == step else step
        if self.job.has_named_steps:
            own = {"row_index": "row_index", "parsed": owner, "info": f"{owner}_info"}
            plain = {prefix + step + end: step + end for step in self.job.steps for end in ("", "_info")}
        else:
            own, plain = {name: name for name in _READ}, {}
        added = schema.names[schema.names.index(f"{prefix}row_index") :] if schema else []
        self._own = {name: prefix + column for name, column in own.items() if prefix + column in added}
        self.parsed_type = schema.field(self._own["parsed"]).type if "parsed" in self._own else pa.null()
        self.has_values = "parsed" in self._own and not pa.types.is_fixed_size_list(self.parsed_type)
        """Whether the step has answer values to report on. It is false for embeddings, which are not read."""
        if not self.has_values:
            self._own.pop("parsed", None)
        hidden = {*self._own.values(), *(prefix + name for name in _UNREAD)}.intersection(added).difference(plain)
        self._stored = {plain.get(name, name): name for name in schema.names if name not in hidden}
        self.inputs = pa.schema([schema.field(stored).with_name(name) for name, stored in self._stored.items()])
        """The schema of the columns that the step could read. Steps' columns lack the output prefix, as in a prompt."""

    @property
    def source(self) -> str | None:
        """The name of the column or field that the step quotes from and splits into chunks, if any."""
        task = self.step.task
        return source_name(task.get("prompt"), task.get("source_column"), self.inputs) if self.inputs else None

    @property
    def cell_names(self) -> list[str]:
        """The names of the columns and fields in the step's prompt, or of all text inputs if the prompt is unknown."""
        if not self.step.task:
            added = self.job.prefix + "row_index"
            names = self.output.schema.names if self.output.schema else [added]
            before = [self.inputs.field(name) for name in names[: names.index(added)] if name in self.inputs.names]
            return [field.name for field in before if "string" in str(field.type) and not field.type.num_fields]
        prompt = self.step.task.get("prompt", self.step.task.get("embed")) if self.inputs else None
        named = [self.source, *Template(prompt or "", field_paths(self.inputs)).columns]
        return [name for name in dict.fromkeys(named) if name is not None]

    def columns_of(self, names: Iterable[str]) -> list[str]:
        """Return the top-level columns that contain the named columns or nested fields."""
        paths = field_paths(self.inputs)
        return list(dict.fromkeys(paths[name][0] for name in names if name in paths))

    def batches(self, inputs: list[str]) -> Iterator[AnswerBatch]:
        """Yield batches of all rows in which the step ran, including the input columns named in `inputs`."""
        return self._batches(self.output.batches, inputs)

    def rows_at(self, places: Iterable[Place], inputs: list[str]) -> Iterator[AnswerBatch]:
        """Yield a batch of one row for each place."""
        return self._batches(lambda columns: self.output.rows_at(places, columns), inputs)

    def _batches(
        self, read: Callable[[list[str]], Iterable[tuple[Place, pa.RecordBatch]]], inputs: list[str]
    ) -> Iterator[AnswerBatch]:
        stored = {name: self._stored[name] for name in inputs}
        for first, rows in read(list(dict.fromkeys([*stored.values(), *self._own.values()]))):
            if not len(offsets := self._where_it_ran(rows)):
                continue
            if len(offsets) < len(rows):
                [rows] = take(pa.table(rows), offsets.tolist()).to_batches()
            columns = dict.fromkeys(("parsed", "generated_text"), pa.nulls(len(rows)))
            columns |= {name: rows[column] for name, column in self._own.items()}
            if (info := columns.pop("info", None)) is not None:
                members = zip(info.type, info.flatten(), strict=True)
                columns |= {field.name: values for field, values in members if field.name in _READ}
            valid, texts = columns["valid"].to_pylist(), columns["generated_text"].to_pylist()
            cells = zip(valid, texts, json_values(columns["parsed"]), strict=True)
            answers = [self._answer(text, parsed) if is_valid else None for is_valid, text, parsed in cells]
            others = rows.select(list(stored.values())).rename_columns(list(stored))
            yield AnswerBatch(first.part, first.position + offsets, columns, others, valid, answers)

    def _where_it_ran(self, rows: pa.RecordBatch) -> NDArray[np.int64]:
        if "info" not in self._own:
            return np.arange(len(rows))
        info = rows[self._own["info"]]
        if info.null_count == len(info):  # pandas then knows no type.
            return np.arange(0)
        ran = pc.equal(pc.struct_field(info, "answered_by"), self._only_by) if self._only_by else info.is_valid()
        return np.flatnonzero(np.asarray(ran.fill_null(False)))

    def _answer(self, text: str | None, parsed: Any) -> Any:
        is_json = self.step.is_json
        if text is None:
            return parsed
        if (is_json or (self.step.may_be_json and text.lstrip().startswith(("{", "[")))) and (
            written := decoded(text)
        ) is not text:
            return _typed(written, parsed)
        if parsed is None:
            return text
        # A stop string may have taken the end off the text.
        return decoded(parsed) if is_json and isinstance(parsed, str) else parsed


def _typed(written: Any, parsed: Any) -> Any:
    """Combine an answer decoded from its generated text, `written`, with its typed column value, `parsed`.

    Neither is enough alone: the column stores mixed-type values as JSON text, and the generated text has a quoted date
    or number only as the source spells it.
    """
    if isinstance(written, dict) and isinstance(parsed, dict):
        return {key: _typed(item, parsed.get(key)) for key, item in written.items()}
    if isinstance(written, list) and isinstance(parsed, list) and len(written) == len(parsed):
        return list(map(_typed, written, parsed))
    if isinstance(written, str) and parsed is not None and parsed != written:
        return written if isinstance(parsed, str) and decoded(parsed) == written else parsed
    return written
