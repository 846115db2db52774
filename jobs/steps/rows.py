"""Turns the cells of a row into its question, and a question into its request."""

from collections.abc import Iterator
from functools import lru_cache, partial
from typing import Any

import msgspec
import pyarrow as pa

from ...actors.grammar.answers import has_quotes
from ...params.errors import InputError
from ...params.instructions import with_instruction
from ...params.media import check_request_size
from ...params.outputs import RequestOutput
from ...params.requests import ChatPrompt, Request
from ...params.sampling import SamplingParams
from ...params.spelling import require_known
from ...params.structured import KINDS, StructuredOutputsParams
from ..media.reader import MediaReader
from ..sources.base import PATH_COLUMN
from ..sources.cells import MAX_CELL_BYTES, NullCell, cell_text, require_small, without_nulls
from .answer_prefix import AnswerPrefix
from .answers import Question
from .conversations import parse_json, read_conversation
from .examples import example_turns
from .fields import cell_at, field_paths, source_name
from .instructions import has_descriptions, instruction_of
from .pdf_rows import document_cells
from .row_images import MAX_CELL_BYTES_WITH_IMAGES, read_cell, require_image_column, with_images
from .step import Batch, Context, RowKey
from .task import CONSTRAINT_FIELDS, RANDOM_FIELDS, TaskConfig, sampling_params_from
from .template import Template, placeholders

_OPTION_SPARE_TOKENS = 16
_ROW_ERRORS = (ValueError, TypeError, OverflowError, RecursionError)


class RowReader:
    """Builds a task's requests from rows. It raises InputError if a needed column is missing or has a wrong type."""

    def __init__(self, task: TaskConfig, schema: pa.Schema, context: Context) -> None:
        self._task, self._context, self._media = task, context, MediaReader(task.engine, context.folder)
        self._find_prefix = partial(AnswerPrefix.of, task.answer_prefix, context.defaults.get("answer_prefix", ""))
        self._usual_prefix = self._find_prefix(task.sampling_params)
        self._image_columns = task.image_columns or ()
        for name in self._image_columns:
            require_image_column(schema, name)
        paths = field_paths(schema)
        self.template = Template(task.prompt or "", paths)
        _require_column(schema, task.messages_column, "a list of messages", "list")
        _require_column(schema, task.params_column, "a struct", "struct", "map")
        require_known("column for fill_null", task.fill_null, paths)
        self.source = source_name(task.prompt, task.source_column, schema)
        """The name of the column or field that the task quotes from and splits into chunks, if any."""
        self._has_quotes = has_quotes(task.constraint)
        self.quoted = self.require_source("a schema with quotes") if self._quotes(task.sampling_params) else None
        """The source's name if the task's own schema has quotes, else None."""
        named = [*self.template.columns, task.messages_column, task.params_column, self.source]
        self.fields = {name: paths[name] for name in named if name is not None}
        """The columns, and the fields of structs, that are read as text."""
        self.columns = list(dict.fromkeys([*(path[0] for path in self.fields.values()), *self._image_columns]))
        self.reads_images = bool(self._image_columns) or task.messages_column is not None
        if task.examples and self._image_columns:
            raise InputError("examples are text, so they cannot show how to answer rows that have images")
        system = [] if task.system is None else [{"role": "system", "content": task.system}]
        self._opening = [
            *system,
            *example_turns(task.prompt or "", task.examples or (), self.prefix_of(task.sampling_params)),
        ]
        self._usual_params = self._for_engine(task.sampling_params)
        self._params_of_text = lru_cache(maxsize=64)(self._parse_params)
        self.warnings = list(self._warnings(schema))

    def require_source(self, user: str) -> str:
        """Return the source column's name, or raise an InputError that says that the feature `user` needs one."""
        if self.source is None:
            names = " and ".join(map(repr, dict.fromkeys(self.template.columns))) or "no column"
            raise InputError(f"{user} needs source_column (--source-column), since the prompt names {names}")
        return self.source

    def prefix_of(self, params: SamplingParams) -> AnswerPrefix:
        return self._usual_prefix if params is self._task.sampling_params else self._find_prefix(params)

    def questions(self, batch: Batch) -> list[Question]:
        columns = {name: iter(batch.rows[name]) for name in [*self.columns, *[PATH_COLUMN] * self._context.has_pdfs]}
        return [self._question(key, {name: next(cells) for name, cells in columns.items()}) for key in batch.keys]

    def request(self, question: Question, *, with_source: bool = True) -> Request | RequestOutput:
        """Build a question's request, loading its images. Return a failed output instead if that is not possible."""
        task, params, constraint = self._task, question.params, question.params.structured_outputs
        try:
            if question.error is not None:
                raise InputError(question.error)
            messages, images = self._conversation(question)
            if shown := constraint if task.show_schema or has_descriptions(constraint) else None:
                messages = with_instruction(messages, instruction_of(shown))
            if constraint and with_source and self._quotes(params):
                source = question.texts[self.require_source("a schema with quotes")]
                constraint = msgspec.structs.replace(constraint, source=source)
                params = msgspec.structs.replace(params, structured_outputs=constraint)
        except _ROW_ERRORS as error:
            return RequestOutput.failed(0, str(error), params.n)
        prompt = ChatPrompt(messages, task.chat_template_kwargs, self._context.now, bool(shown), images)
        prompt.answer_prefix = self.prefix_of(params).text
        if question.options is not None:
            return Request(prompt, _picking(question.options, params))
        # Rows that share one object of params have it encoded once.
        return Request(prompt, self._usual_params if params is task.sampling_params else self._for_engine(params))

    def _for_engine(self, params: SamplingParams) -> SamplingParams:
        constraint, task = params.structured_outputs, self._task
        if constraint and constraint.score_choices and (task.calibrate or task.chunk_tokens):  # Both choose anew.
            constraint = msgspec.structs.replace(constraint, exact_scores=True)
            params = msgspec.structs.replace(params, structured_outputs=constraint)
        return self.prefix_of(params).closed(params)

    def _warnings(self, schema: pa.Schema) -> Iterator[str]:
        task = self._task
        if task.prompt is not None and not self.template.columns and not self._image_columns:
            yield "the prompt names no {column}, so every row gets the same one"
        yield from self.template.warnings
        for written, _ in placeholders(task.system or "", field_paths(schema)):
            yield f"{written} in the system message stays as it is: only the prompt is a template"
        if task.source_column and not (self._has_quotes or task.chunk_tokens or task.params_column):
            yield "source_column has no effect, since the schema has no quotes and chunk_tokens is not set"

    def _question(self, key: RowKey, row: dict[str, pa.Scalar]) -> Question:
        task, question = self._task, Question(key, self._task.sampling_params)
        try:
            question.cells = cells = row | {name: cell_at(row, path) for name, path in self.fields.items()}
            for name in self.fields:
                is_conversation = name == task.messages_column
                require_small(name, cells[name], MAX_CELL_BYTES_WITH_IMAGES if is_conversation else MAX_CELL_BYTES)
            if task.params_column is not None:
                question.params = self._params(task.params_column, cells[task.params_column])
            quoted = [self.source] if self.source and self._quotes(question.params) else []
            question.texts = {name: self._text(name, cells[name]) for name in (*self.template.columns, *quoted)}
            if self._context.has_pdfs:
                question.cells = document_cells(cells, self.template.columns, self._image_columns)
        except _ROW_ERRORS as error:
            question.error = str(error)
        if key.samples:
            question.params = msgspec.structs.replace(question.params, n=len(key.samples))
        return question

    def _text(self, name: str, cell: pa.Scalar) -> str:
        try:
            return cell_text(name, cell)
        except NullCell:
            if name not in self._task.fill_null:
                raise
            return self._task.fill_null[name]

    def _quotes(self, params: SamplingParams) -> bool:
        """Return whether a row with these params quotes the source column, and not its constraint's own source."""
        constraint, usual = params.structured_outputs, self._task.constraint
        if constraint is None or (constraint.source is not None and self._task.chunk_tokens is None):
            return False
        return self._has_quotes if usual is not None and constraint.json is usual.json else has_quotes(constraint)

    def _conversation(self, question: Question) -> tuple[list[dict[str, Any]], list[bytes]]:
        images: list[bytes] = []
        for name in self._image_columns:
            images += read_cell(name, question.cells[name], self._media)
            check_request_size(sum(map(len, images)))
        if (column := self._task.messages_column) is not None:
            messages = _messages(column, question.cells[column])
        else:
            messages = [{"role": "user", "content": self.template.fill(question.texts)}]
        if self.reads_images:
            messages, images = with_images(messages, images, self._media)
        if column is not None:  # What is left beside the images is held to the limit of any text.
            require_small(column, pa.scalar(repr(messages)) if images else question.cells[column])
        return [*self._opening, *messages], images

    def _params(self, column: str, cell: pa.Scalar) -> SamplingParams:
        try:
            value = cell.as_py(maps_as_pydicts="strict")
            params = self._params_of_text(value) if isinstance(value, str) else self._overridden(without_nulls(value))
            if params.n > 1 and self._context.is_named:
                raise InputError("steps give one row for each input row, so n > 1 is refused")
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"column {column!r}: {error}") from None
        return params

    def _parse_params(self, text: str) -> SamplingParams:
        return self._overridden(parse_json(text) if text.strip() else None)

    def _overridden(self, overrides: Any) -> SamplingParams:
        """Return the task's sampling params, overridden by a row's own."""
        base = self._task.sampling_params
        if overrides is None:
            return base
        if not isinstance(overrides, dict):
            raise InputError(f"expected an object of sampling params, got {overrides!r:.80}")
        fields = msgspec.structs.asdict(base)
        overrides = {name: value for name, value in overrides.items() if value is not None and value != {}}
        if "temperature" in self._task.unset:
            is_constrained = base.structured_outputs or not overrides.keys().isdisjoint(CONSTRAINT_FIELDS)
            has_default = is_constrained and overrides.keys().isdisjoint(RANDOM_FIELDS)
            fields["temperature"] = self._context.defaults.get("temperature", 1.0) if has_default else 1.0
        for name, value in overrides.items():
            if isinstance(value, float) and value.is_integer():  # pandas turns integers with gaps into floats.
                value = int(value)
            if name in CONSTRAINT_FIELDS:
                fields["structured_outputs"] = None
                if isinstance(value, dict) and value.keys().isdisjoint(KINDS) and base.structured_outputs is not None:
                    value = msgspec.structs.asdict(base.structured_outputs) | value
            fields[name] = value
        return sampling_params_from(fields)


def _picking(options: list[str], params: SamplingParams) -> SamplingParams:
    """Return greedy params that allow only `options`, with a little more than the task's max_tokens."""
    return SamplingParams(
        temperature=0,
        seed=params.seed,
        max_tokens=params.max_tokens and params.max_tokens + _OPTION_SPARE_TOKENS,
        thinking_token_budget=params.thinking_token_budget,
        structured_outputs=StructuredOutputsParams(choice=options, score_choices=True),
    )


def _require_column(schema: pa.Schema, name: str | None, expected: str, *kinds: str) -> None:
    if name is not None:
        require_known("column", [name], schema.names)
        found = schema.field(name).type
        if not any(kind in str(found) for kind in (*kinds, "string", "null", "extension")):
            raise InputError(f"the column {name!r} must hold {expected} or JSON text, but its type is {found}")


def _messages(column: str, cell: pa.Scalar) -> list[dict[str, Any]]:
    try:
        messages = read_conversation(cell, stored=True)
    except (ValueError, KeyError) as error:
        raise InputError(f"column {column!r}: {error}") from None
    if messages is None:
        raise InputError(f"column {column!r} is null")
    if not isinstance(messages, list) or not messages:
        raise InputError(f"column {column!r} must hold a non-empty list of messages")
    for number, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise InputError(f"message {number} of column {column!r} has no role")
        if message.get("content") is None and not message.get("tool_calls"):
            raise InputError(f"message {number} of column {column!r} has no content")
    return messages
