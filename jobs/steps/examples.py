"""Reads a task's few-shot examples, checks them against the constraint, and turns them into chat turns."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from ...params import checks
from ...params.errors import InputError
from ...params.spelling import suggestion
from ...params.structured import StructuredOutputsParams
from ..files.paths import absolute, is_uri
from ..files.typed_files import read_json, read_text, read_yaml
from ..files.yaml_values import EXAMPLES
from ..sources.cells import plain_value, polars_cells, value_text
from ..sources.source import Source
from .answer_prefix import AnswerPrefix
from .example_answers import AnswerSpeller
from .template import Template

ANSWER = "answer"
MAX_EXAMPLES = 2000
MAX_EXAMPLE_CHARACTERS = 4_000_000
"""The limit on the total length of all examples, which every row's prompt includes."""

_DEEPEST_FIELD = 16

Example = dict[str, str]
"""A few-shot example: the text of each column that the prompt or the source uses, and of the answer."""


def checked_examples(
    given: Any, prompt: str | None, source_column: str | None, constraint: StructuredOutputsParams | None
) -> list[Example]:
    """Read and check the examples in a list, table or file. Passing the result in again returns it unchanged."""
    if prompt is None:
        raise InputError("examples go with prompt; with messages_column, each conversation has its own earlier turns")
    speller, examples, characters = AnswerSpeller(constraint), [], 0
    for number, row in enumerate(_rows(given), 1):
        if not isinstance(row, Mapping):
            checks.refuse(f"example {number}", f"a row with the prompt's columns and an {ANSWER}", row)
        examples.append(example := _example(f"example {number}", _flattened(row), prompt, source_column, speller))
        if (characters := characters + sum(map(len, example.values()))) > MAX_EXAMPLE_CHARACTERS:
            raise InputError(f"the examples are past the limit of {MAX_EXAMPLE_CHARACTERS:,} characters")
    return examples


def example_turns(prompt: str, examples: Iterable[Example], prefix: AnswerPrefix) -> Iterator[dict[str, str]]:
    for example in examples:
        yield {"role": "user", "content": Template(prompt, example).fill(example)}
        yield {"role": "assistant", "content": prefix.text + example[ANSWER] + prefix.closing}


def _example(
    name: str, cells: dict[str, Any], prompt: str, source_column: str | None, speller: AnswerSpeller
) -> Example:
    columns = list(dict.fromkeys(Template(prompt, cells, name).columns))
    if ANSWER in columns:
        raise InputError(f"the prompt names {{{ANSWER}}}, where examples have the model's answer; rename that column")
    source = (source_column or (columns[0] if len(columns) == 1 else None)) if speller.needs_source else None
    if speller.needs_source and source is None:
        raise InputError("quotes need source_column (--source-column), unless the prompt names one column")
    if source is not None:
        columns.append(source)
    for column in (*columns, ANSWER):
        if column not in cells:
            raise InputError(f"{name} has no {column!r}; {suggestion(column, cells)}")
    try:
        example = {column: value_text(column, cells[column]) for column in columns}
        answer = (
            cells[ANSWER].as_py(maps_as_pydicts="strict") if isinstance(cells[ANSWER], pa.Scalar) else cells[ANSWER]
        )
        example[ANSWER] = speller.spell(answer, source and example[source])
        "".join(example.values()).encode()  # A lone surrogate would fail every row.
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise InputError(f"{name}: {error}") from None
    return example


def _rows(given: Any) -> list[Any]:
    if isinstance(given, str | os.PathLike):
        given = _read(absolute(os.fspath(given)))
    if hasattr(given, "__arrow_c_stream__"):
        return _frame_rows(given)
    if not isinstance(given, list | tuple):
        checks.refuse("examples", "a list of rows, or a file of them", given)
    _require_few(len(given))
    return list(given)


def _frame_rows(frame: Any) -> list[dict[str, Any]]:
    """Return the rows of a table or data frame. Python objects stay as they are, since Arrow cannot hold all."""
    frame = frame if hasattr(frame, "iloc") or hasattr(frame, "iter_columns") else pa.table(frame)
    _require_few(len(frame))
    if isinstance(frame, pa.Table):
        columns = dict(zip(frame.column_names, frame.columns, strict=True))
    elif hasattr(frame, "iloc"):
        columns = {name: column.array for name, column in frame.items()}
    else:
        columns = {column.name: polars_cells(column) for column in frame.iter_columns()}
    if ANSWER in columns:
        columns[ANSWER] = [each if isinstance(each, pa.Scalar) else plain_value(each) for each in columns[ANSWER]]
    return [{name: column[position] for name, column in columns.items()} for position in range(len(frame))]


def _read(location: str) -> Any:
    """Read a YAML or JSON file that holds a list, or any other file as a job's input is read."""
    path, what = Path(location), "file of examples"
    if not is_uri(location) and path.suffix.lower() in (".yaml", ".yml"):
        return read_yaml(path, what, EXAMPLES)
    if not is_uri(location) and path.suffix.lower() == ".json" and read_text(path, what).lstrip().startswith("["):
        return read_json(path, what)
    try:
        # As a struct, each answer would have the keys of all.
        source = Source(location, text_columns=[ANSWER], needed_columns=[ANSWER])
    except ValueError as error:
        raise InputError(f"cannot read the examples: {error}") from None
    _require_few(source.rows)
    for position, fault in source.faults.items():
        raise InputError(f"example {position + 1}: {fault}")
    return next(source.read([range(source.rows)])) if source.rows else []


def _require_few(count: int) -> None:
    if count > MAX_EXAMPLES:
        raise InputError(f"there are {count:,} examples, and the limit is {MAX_EXAMPLES:,}")


def _flattened(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row's cells and the fields of its structs, by names such as `customer.name`."""
    cells: dict[str, Any] = {}
    level = [(str(name), cell) for name, cell in row.items()]
    for _ in range(_DEEPEST_FIELD):
        cells = dict(level) | cells
        structs = [(name, cell) for name, cell in level if isinstance(cell, Mapping) and name != ANSWER]
        level = [(f"{name}.{field}", member) for name, cell in structs for field, member in cell.items()]
    return cells
