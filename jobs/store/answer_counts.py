"""Counts of a step's valid answers, and the warnings that follow from them without a gold column.

The counts are small and add up, so each output file keeps its own in its footer and no row is read twice.
"""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ..steps.fields import cell_at, field_paths
from .manifest import Manifest

MIN_ANSWERS = 30
NEARLY_ALL = 0.98
"""Well above 90%, since tables in which one label is that common are ordinary."""
MANY_CHOICES, NEARLY_ALL_OF_MANY = 10, 0.85
MIN_COPIES, COPIED_SHARE = 5, 0.1

WHOLE = ""
"""The name of the whole answer among its fields."""

_MAX_FIELDS = 100
_KEPT_VALUES = 4
_SHOWN_CHARACTERS = 80
_SHOWN_FIELDS = 5
_MAX_DEPTH = 8


class FieldCounts(msgspec.Struct, omit_defaults=True):
    count: int = 0
    nulls: int = 0
    values: dict[str, int] = {}
    """Lower bounds on the counts of the most common values. They are kept only for whole answers, booleans and
    enums.
    """
    choices: int = 0
    """How many values the constraint allows, or 0 if it does not list them."""

    def add(self, other: "FieldCounts") -> None:
        self.count += other.count
        self.nulls += other.nulls
        self.values = _commonest(self.values, other.values)
        self.choices = max(self.choices, other.choices)

    def dominant_value(self) -> tuple[str, int] | None:
        """Return the value that nearly every answer has, with its count, or None if there is no such value."""
        if self.count < MIN_ANSWERS or self.choices == 1:
            return None
        share = NEARLY_ALL_OF_MANY if self.choices >= MANY_CHOICES else NEARLY_ALL
        return next((pair for pair in self.values.items() if pair[1] >= share * self.count), None)


class AnswerCounts(msgspec.Struct, omit_defaults=True):
    fields: dict[str, FieldCounts] = {}
    copies: int = 0
    """The number of answers that contain a value from a few-shot example which their own input row lacks."""
    copied_values: dict[str, int] = {}

    def add(self, other: "AnswerCounts") -> None:
        for name, field in other.fields.items():
            self.fields.setdefault(name, FieldCounts()).add(field)
        self.copies += other.copies
        self.copied_values = _commonest(self.copied_values, other.copied_values)

    def warnings(self, confirmed: frozenset[str] = frozenset()) -> Iterator[str]:
        """Yield at most one warning of each kind, skipping the `confirmed` fields, which gold values show are right."""
        if WHOLE not in self.fields:
            return
        valid = self.fields[WHOLE].count
        fields = {name: field for name, field in self.fields.items() if name not in confirmed}
        dominant = {name: pair for name, field in fields.items() if (pair := field.dominant_value())}
        if WHOLE in dominant:
            value, count = dominant[WHOLE]
            yield (
                f"Nearly every row got the same answer: {value!r} in {count:,} of {valid:,} valid answers. "
                "Unless the data is like that, the model is not following the prompt."
            )
        elif dominant:
            facts = [f"{name} is {value!r} in {n:,} of {fields[name].count:,}" for name, (value, n) in dominant.items()]
            yield f"Nearly every row got the same answer in a field: {_listed(facts)}."
        if facts := [
            f"{name or 'the answer'} in {field.nulls:,} of {field.count:,}"
            for name, field in fields.items()
            if field.count >= MIN_ANSWERS and field.nulls >= NEARLY_ALL * field.count
        ]:
            yield f"A field is nearly always null: {_listed(facts)}."
        if self.copies >= max(MIN_COPIES, COPIED_SHARE * valid):
            yield (
                f"The model is copying the few-shot examples: {self.copies:,} of {valid:,} valid answers have a value "
                f"from an example that their own row lacks, such as {next(iter(self.copied_values))!r}."
            )


ByStep = dict[str, AnswerCounts]


class AnswerCounter:
    """Counts the values in one task's valid answers. `task` is the task's settings as the manifest stores them."""

    def __init__(self, task: Mapping[str, Any]) -> None:
        constraint = task.get("sampling_params", {}).get("structured_outputs") or {}
        schema = constraint.get("json")
        schema = json.loads(schema.removeprefix("\ufeff")) if isinstance(schema, str) else schema
        self._choices = {WHOLE: len(constraint.get("choice") or ())} | dict(
            islice(_enum_sizes(schema, schema, WHOLE, _MAX_DEPTH), _MAX_FIELDS)
        )
        self._is_by_chunk = task.get("merge_chunks") is False  # Most chunks rightly have nothing to report.
        examples = task.get("examples") or []
        instructions = json.dumps([task.get("system"), task.get("prompt"), constraint], ensure_ascii=False)
        self._example_values = _example_specific_values(examples, instructions.casefold())
        self.cell_names: list[str] = [name for name in examples[0] if name != "answer"] if self._example_values else []
        """The columns or fields that `count` reads in `rows`."""

    def count(self, parsed: Any, texts: Any, valid: Any, rows: pa.Table | pa.RecordBatch) -> AnswerCounts:
        """Count a batch of answers. `parsed`, `texts` and `valid` are Arrow columns with one value for each of
        `rows`.
        """
        positions = np.flatnonzero(np.asarray(valid.fill_null(False)))
        if self._is_by_chunk or not len(positions):
            return AnswerCounts()
        parsed, texts = (pa.chunked_array(column.take(positions)).combine_chunks() for column in (parsed, texts))
        whole = texts.cast(pa.large_string())
        if not pa.types.is_nested(parsed.type):
            whole = pc.coalesce(parsed.cast(pa.large_string()), whole)
        counts = AnswerCounts({WHOLE: FieldCounts(len(whole), 0, _value_counts(whole), self._choices[WHOLE])})
        leaves = [(whole, positions)]
        for name, values, owners in islice(_fields(WHOLE, parsed, positions), _MAX_FIELDS):
            if not pa.types.is_nested(values.type):
                leaves.append((values, owners))
            if "[]" not in name:
                choices = self._choices.get(name, 2 * pa.types.is_boolean(values.type))
                commonest = _value_counts(values) if choices and not pa.types.is_nested(values.type) else {}
                counts.fields[name] = FieldCounts(len(values), values.null_count, commonest, choices)
        if self._example_values:
            copies = dict(pair for values, owners in leaves for pair in self._copies(values, owners, rows))
            counts.copies, counts.copied_values = len(copies), _commonest(Counter(map(_shown, copies.values())))
        return counts

    def _copies(self, values: pa.Array, owners: NDArray[np.int64], rows: Any) -> Iterator[tuple[int, str]]:
        texts, paths = values.cast(pa.large_string()), field_paths(rows.schema)
        read = [paths[name] for name in self.cell_names if name in paths]
        for offset in np.flatnonzero(np.asarray(pc.is_in(texts, pa.array(self._example_values, texts.type)))):
            row, value = int(owners[offset]), texts[offset].as_py()
            cells = (cell_at({path[0]: rows[path[0]][row]}, path).as_py() for path in read)
            if not any(value.casefold() in str(cell).casefold() for cell in cells):
                yield row, value


class StepCounters:
    """Counts each step's answers in an output. A replacing step's answers count toward the step that it replaces."""

    def __init__(self, tasks: Mapping[str, Mapping[str, Any]], has_named_steps: bool, prefix: str) -> None:
        self._counters = {name: AnswerCounter(task) for name, task in tasks.items() if not task.get("replaces")}
        self._has_named_steps, self._prefix = has_named_steps, prefix

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        return cls(
            {name: step.task for name, step in manifest.steps.items()}, manifest.has_named_steps, manifest.prefix
        )

    def add(self, totals: ByStep, rows: pa.Table, answers: pa.Table) -> None:
        """Add to each step's `totals`. `rows` has the cells that the steps read, and `answers` the added columns."""
        if self._has_named_steps:  # A prompt names an earlier step without the prefix.
            rows = rows.rename_columns({self._prefix + name: name for name in self._counters})
        for name, counter in self._counters.items():
            if self._has_named_steps:
                info = answers[f"{self._prefix}{name}_info"]
                columns = dict(zip(info.type.names, info.flatten(), strict=True), parsed=answers[self._prefix + name])
            else:
                columns = {column.removeprefix(self._prefix): answers[column] for column in answers.column_names}
            if "generated_text" in columns:
                counts = counter.count(columns["parsed"], columns["generated_text"], columns["valid"], rows)
                totals.setdefault(name, AnswerCounts()).add(counts)

    def warnings(self, counts: Iterable[ByStep], latest: Iterable[ByStep] = ()) -> list[str]:
        """Return warnings about the sum of `counts`, plus any that apply only to the `latest` append."""
        # Months of good appends would hide a bad one.
        of_latest = {kind: f"In the latest append: {text}" for kind, text in self._warnings(latest).items()}
        return list((of_latest | self._warnings(counts)).values())

    def _warnings(self, counts: Iterable[ByStep]) -> dict[tuple[str, str], str]:
        totals = {name: AnswerCounts() for name in self._counters}
        for each in counts:
            for name in each.keys() & totals.keys():
                totals[name].add(each[name])
        return {
            (name, text.partition(":")[0]): f"{name}: " * self._has_named_steps + text
            for name, total in totals.items()
            for text in total.warnings()
        }


def _fields(name: str, values: pa.Array, owners: NDArray[np.int64]) -> Iterator[tuple[str, pa.Array, Any]]:
    """Yield each field nested in `values`: its name, its values where its parent is not null, and their rows."""
    if pa.types.is_struct(values.type):
        present = np.flatnonzero(np.asarray(values.is_valid()))
        children = zip(values.type, values.take(present).flatten(), strict=True)
        inside = [(f"{name}.{field.name}".removeprefix("."), child, owners[present]) for field, child in children]
    elif pa.types.is_list(values.type) or pa.types.is_large_list(values.type):
        inside = [(f"{name}[]", values.flatten(), owners.repeat(np.asarray(values.value_lengths().fill_null(0))))]
    else:
        return
    for child in inside:
        if child[0] != WHOLE:
            yield child
            yield from _fields(*child)


def _enum_sizes(root: Any, schema: Any, name: str, depth: int) -> Iterator[tuple[str, int]]:
    """Yield the name and number of allowed values of each `enum` or `const` field in a JSON Schema."""
    if not isinstance(schema, dict) or not depth:
        return
    if "enum" in schema or "const" in schema:
        yield name, len(schema.get("enum", [None]))
        return
    branches = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
    if match := re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(schema.get("$ref"))):
        branches = [root.get(match[1], {}).get(match[2])]
    if len(branches) == 1:
        yield from _enum_sizes(root, branches[0], name, depth - 1)
    for key, member in schema.get("properties", {}).items():
        if depth > _MAX_DEPTH - 4:  # A recursive schema with many keys would take for ever.
            yield from _enum_sizes(root, member, f"{name}.{key}".removeprefix("."), depth - 1)


def _example_specific_values(examples: list[dict[str, str]], instructions: str) -> list[str]:
    """Return the values in few-shot answers that are specific to one example, and so reveal copying in an answer."""
    owners: dict[str, list[str]] = {}
    for example in examples:
        answer: Any = example["answer"]
        with suppress(ValueError):
            answer = json.loads(answer)
        for value in set(_scalars(answer)):
            owners.setdefault(value, []).append(" ".join(text for name, text in example.items() if name != "answer"))
    return [
        value
        for value, (cells, *others) in owners.items()
        if len(value) > 2
        and not others
        and json.dumps(value, ensure_ascii=False)[1:-1].casefold() not in instructions
        and (value.casefold() in cells.casefold() or len(value.split()) > 3 or len(re.findall(r"\d", value)) > 3)
    ]


def _scalars(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _scalars(item)
    elif isinstance(value, str):
        yield value
    elif type(value) in (int, float):
        yield str(value).removesuffix(".0")


def _value_counts(values: pa.Array) -> dict[str, int]:
    counted = values.drop_null().cast(pa.large_string()).value_counts()
    top = counted.take(pc.array_sort_indices(counted.field("counts"), order="descending")[:_KEPT_VALUES])
    return {_shown(each["values"]): each["counts"] for each in top.to_pylist()}


def _commonest(*counts: Mapping[str, int]) -> dict[str, int]:
    return dict(sum(map(Counter, counts), Counter[str]()).most_common(_KEPT_VALUES))


def _shown(text: str) -> str:
    """Shorten a long text for display. A checksum keeps texts with the same start distinct."""
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}… #{zlib.crc32(text.encode()):08x}"


def _listed(facts: list[str]) -> str:
    more = len(facts) - _SHOWN_FIELDS
    return "; ".join(facts[:_SHOWN_FIELDS]) + f"; and {more} more" * (more > 0)
