"""Turns the cells of a row into its request."""

from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import msgspec
import pyarrow as pa

from ...actors.grammar.answers import has_quotes
from ...params.errors import InputError
from ...params.instructions import with_instruction
from ...params.media import check_request_size
from ...params.requests import ChatPrompt, Request
from ...params.sampling import SamplingParams
from ...params.spelling import require_known
from ...params.structured import KINDS
from ..media.ahead import read_ahead
from ..media.reader import MediaReader
from ..sources.cells import MAX_CELL_BYTES, cell_text, require_small, without_nulls
from .conversations import parse_json, read_conversation
from .examples import example_turns
from .fields import cell_at, field_paths, source_name
from .instructions import has_descriptions, instruction_of
from .row_images import MAX_CELL_BYTES_WITH_IMAGES, read_cell, require_image_column, with_images
from .task import CONSTRAINT_FIELDS, Task, require_mergeable, sampling_params_from
from .template import Template, placeholders


class BadRow(msgspec.Struct):
    """A row that makes no request. It comes out with this error."""

    error: str
    params: SamplingParams


class LongRequest(Request, kw_only=True):
    """A row whose source is to be split. Its chunks take their salt and their time from it."""

    text: str
    mentions: int
    """How many times the prompt names it."""
    of_chunk: Callable[[str], Request]
    """The row's request, with another text in the source's place."""


class RowReader:
    """A task, bound to the input's columns. A column that is missing or of a useless type is an InputError."""

    def __init__(self, task: Task, schema: pa.Schema, media: MediaReader | None = None) -> None:
        """Without `media`, the requests have only the rows' text."""
        self._task, self._media = task, media
        self._image_columns = task.image_columns or ()
        for name in self._image_columns:
            require_image_column(schema, name)
        paths = field_paths(schema)
        self._template = Template(task.prompt or "", paths)
        _require_column(schema, task.messages_column, "a list of messages", "list")
        _require_column(schema, task.params_column, "a struct", "struct", "map")
        self._source = source_name(task.prompt, task.source_column, schema)
        if task.chunk_tokens is not None:
            self._require_source_in_prompt()
        self._has_quotes = has_quotes(task.sampling_params.structured_outputs)
        if self._source is None and self._quotes(task.sampling_params):
            raise InputError(self._no_source("a schema with quotes"))
        self._texts = {name: paths[name] for name in self._template.columns}
        named = [*self._texts, task.messages_column, task.params_column, self._source]
        self.fields = {name: paths[name] for name in named if name is not None}
        """The columns, and the fields of structs, that are read as text."""
        self.columns = list(dict.fromkeys(path[0] for path in self.fields.values()))
        """The columns that hold them."""
        if task.examples and self._image_columns:
            raise InputError("examples are text, so they cannot show how to answer rows that have images")
        system = [] if task.system is None else [{"role": "system", "content": task.system}]
        self._opening = [*system, *example_turns(task.prompt or "", task.examples or ())]
        self._params_of_text = lru_cache(maxsize=64)(self._parse_params)

    def warnings(self, schema: pa.Schema) -> Iterator[str]:
        if self._task.prompt is not None and not self._template.columns and not self._image_columns:
            yield "the prompt names no {column}, so every row gets the same one"
        yield from self._template.warnings
        for written, _ in placeholders(self._task.system or "", field_paths(schema)):
            yield f"{written} in the system message stays as it is: only the prompt is a template"
        task = self._task
        if task.source_column and not (self._has_quotes or task.chunk_tokens or task.params_column):
            yield "source_column has no effect, since the schema has no quotes and chunk_tokens is not set"

    def requests(self, table: pa.Table) -> Iterator[Request | BadRow]:
        """Paths and URLs are read ahead, in threads."""
        if self._image_columns or self._task.messages_column is not None:
            return read_ahead(self._request, self._cells(table), _image_bytes)
        return map(self._request, self._cells(table))

    def _require_source_in_prompt(self) -> None:
        if self._source is None:
            raise InputError(self._no_source("chunk_tokens"))
        if self._source not in self._template.columns:
            raise InputError(f"chunk_tokens splits {self._source!r}, so the prompt must name it as {{{self._source}}}")

    def _no_source(self, user: str) -> str:
        names = " and ".join(map(repr, dict.fromkeys(self._template.columns))) or "no column"
        return f"{user} needs source_column (--source-column), since the prompt names {names}"

    def _cells(self, table: pa.Table) -> Iterator[dict[str, pa.Scalar]]:
        for batch in table.to_batches():
            columns = {name: batch.column(name) for name in (*self.columns, *self._image_columns)}
            for position in range(batch.num_rows):
                yield {name: column[position] for name, column in columns.items()}

    def _request(self, row: dict[str, pa.Scalar]) -> Request | BadRow:
        task, params = self._task, self._task.sampling_params
        try:
            cells = row | {name: cell_at(row, path) for name, path in self.fields.items()}
            for name in self.fields:
                is_conversation = name == task.messages_column
                require_small(name, cells[name], MAX_CELL_BYTES_WITH_IMAGES if is_conversation else MAX_CELL_BYTES)
            if task.params_column is not None:
                params = self._params(task.params_column, cells[task.params_column])
            texts = {name: cell_text(name, cells[name]) for name in self._texts}
            request = self._assembled(cells, texts, self._images(cells), params)
            quotes = self._quotes(params)
            if task.chunk_tokens is None:
                if quotes:
                    request.params = with_source(params, self._source_text(cells))
                return request
            if task.merge_chunks:
                require_mergeable(params)
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            return BadRow(str(error), params)
        assert self._source is not None
        of_chunk = partial(self._of_chunk, texts, request.prompt.images, params, quotes)
        mentions = self._template.columns.count(self._source)
        return LongRequest(request.prompt, params, text=texts[self._source], mentions=mentions, of_chunk=of_chunk)

    def _of_chunk(
        self, texts: dict[str, str], images: list[bytes], params: SamplingParams, quotes: bool, chunk: str
    ) -> Request:
        assert self._source is not None
        request = self._assembled({}, texts | {self._source: chunk}, images, params)
        request.params = with_source(params, chunk) if quotes else params
        return request

    def _quotes(self, params: SamplingParams) -> bool:
        """Whether the row's answer quotes the source column. A constraint may bring a source of its own."""
        constraint, usual = params.structured_outputs, self._task.sampling_params.structured_outputs
        if constraint is None or (constraint.source is not None and self._task.chunk_tokens is None):
            return False
        return self._has_quotes if usual is not None and constraint.json is usual.json else has_quotes(constraint)

    def _source_text(self, cells: dict[str, pa.Scalar]) -> str:
        if self._source is None:
            raise InputError(self._no_source("a schema with quotes"))
        return cell_text(self._source, cells[self._source])

    def _assembled(
        self, cells: dict[str, pa.Scalar], texts: dict[str, str], images: list[bytes], params: SamplingParams
    ) -> Request:
        task, constraint = self._task, params.structured_outputs
        messages, images = self._conversation(cells, texts, images)
        shown = constraint if task.show_schema or has_descriptions(constraint) else None
        if shown is not None:
            messages = with_instruction(messages, instruction_of(shown))
        prompt = ChatPrompt(messages, task.chat_template_kwargs, system_may_move=shown is not None, images=images)
        return Request(prompt, params)

    def _images(self, cells: dict[str, pa.Scalar]) -> list[bytes]:
        images: list[bytes] = []
        if self._media is not None:
            for name in self._image_columns:
                images += read_cell(name, cells[name], self._media)
                check_request_size(sum(map(len, images)))
        return images

    def _conversation(
        self, cells: dict[str, pa.Scalar], texts: dict[str, str], images: list[bytes]
    ) -> tuple[list[dict[str, Any]], list[bytes]]:
        column = self._task.messages_column
        if column is not None:
            messages = _messages(column, cells[column])
        else:
            messages = [{"role": "user", "content": self._template.fill(texts)}]
        if self._media is not None and (self._image_columns or column is not None):
            messages, images = with_images(messages, images, self._media)
        if column is not None:  # What is left beside the images is held to the limit of any text.
            require_small(column, pa.scalar(repr(messages)) if images else cells[column])
        return [*self._opening, *messages], images

    def _params(self, column: str, cell: pa.Scalar) -> SamplingParams:
        try:
            value = cell.as_py(maps_as_pydicts="strict")
            if isinstance(value, str):
                return self._params_of_text(value)
            return _overridden(self._task.sampling_params, without_nulls(value))
        except (ValueError, TypeError, KeyError) as error:
            raise InputError(f"column {column!r}: {error}") from None

    def _parse_params(self, text: str) -> SamplingParams:
        return _overridden(self._task.sampling_params, parse_json(text) if text.strip() else None)


def with_source(params: SamplingParams, source: str | None) -> SamplingParams:
    constraint = params.structured_outputs
    if constraint is None or constraint.source is source:
        return params
    return msgspec.structs.replace(params, structured_outputs=msgspec.structs.replace(constraint, source=source))


def _image_bytes(row: Request | BadRow) -> int:
    return sum(map(len, row.prompt.images)) if isinstance(row, Request) else 0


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


def _overridden(base: SamplingParams, overrides: Any) -> SamplingParams:
    if overrides is None:
        return base
    if not isinstance(overrides, dict):
        raise InputError(f"expected an object of sampling params, got {overrides!r:.80}")
    fields = msgspec.structs.asdict(base)
    for name, value in overrides.items():
        if value is None or value == {}:
            continue
        if isinstance(value, float) and value.is_integer():  # pandas turns integers with gaps into floats.
            value = int(value)
        if name in CONSTRAINT_FIELDS:
            fields["structured_outputs"] = None
            if isinstance(value, dict) and value.keys().isdisjoint(KINDS) and base.structured_outputs is not None:
                value = msgspec.structs.asdict(base.structured_outputs) | value
        fields[name] = value
    return sampling_params_from(fields)
