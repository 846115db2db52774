"""Turns the cells of a row into its request."""

import json
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import msgspec
import pyarrow as pa

from ...params.media import check_request_size
from ...params.requests import ChatPrompt, Request
from ...params.sampling import SamplingParams
from ...params.structured import KINDS, StructuredOutputsParams
from ..inputs.cells import MAX_CELL_BYTES, require_small
from ..media.ahead import read_ahead
from ..media.reader import MediaReader
from .conversations import parse_json, read_conversation
from .row_images import MAX_CELL_BYTES_WITH_IMAGES, read_cell, require_image_column, with_images
from .spelling import require_known
from .task import CONSTRAINT_FIELDS, Task, sampling_params_from
from .template import Template, placeholders


class BadRow(msgspec.Struct):
    """A row that makes no request. It comes out with this error."""

    error: str
    params: SamplingParams


class RowReader:
    """A task, bound to the input's columns. A column that is missing or of a useless type is a ValueError."""

    def __init__(self, task: Task, schema: pa.Schema, media: MediaReader | None = None) -> None:
        """Without `media`, the requests have only the rows' text."""
        self._task, self._media = task, media
        self._image_columns = task.image_columns or ()
        for name in self._image_columns:
            require_image_column(schema, name)
        self._template = Template(task.prompt or "", schema.names)
        _require_column(schema, task.messages_column, "a list of messages", "list")
        _require_column(schema, task.params_column, "a struct", "struct", "map")
        named = [*self._template.columns, task.messages_column, task.params_column]
        self.columns = list(dict.fromkeys(name for name in named if name is not None))
        """Those that are read as text."""
        self._params_of_text = lru_cache(maxsize=64)(self._parse_params)

    def warnings(self, schema: pa.Schema) -> Iterator[str]:
        if self._task.prompt is not None and not self._template.columns and not self._image_columns:
            yield "the prompt names no {column}, so every row gets the same one"
        yield from self._template.warnings
        for written, _ in placeholders(self._task.system or "", schema.names):
            yield f"{written} in the system message stays as it is: only the prompt is a template"

    def requests(self, table: pa.Table) -> Iterator[Request | BadRow]:
        """Paths and URLs are read ahead, in threads."""
        if self._image_columns or self._task.messages_column is not None:
            return read_ahead(self._request, self._cells(table), _image_bytes)
        return map(self._request, self._cells(table))

    def _cells(self, table: pa.Table) -> Iterator[dict[str, pa.Scalar]]:
        for batch in table.to_batches():
            columns = {name: batch.column(name) for name in (*self.columns, *self._image_columns)}
            for position in range(batch.num_rows):
                yield {name: column[position] for name, column in columns.items()}

    def _request(self, cells: dict[str, pa.Scalar]) -> Request | BadRow:
        task, params = self._task, self._task.sampling_params
        try:
            for name in self.columns:
                is_conversation = name == task.messages_column
                require_small(name, cells[name], MAX_CELL_BYTES_WITH_IMAGES if is_conversation else MAX_CELL_BYTES)
            if task.params_column is not None:
                params = self._params(task.params_column, cells[task.params_column])
            messages, images = self._conversation(cells)
            shown = params.structured_outputs if task.show_schema else None
            if shown is not None:
                messages = _with_instruction(messages, _instruction(shown))
        except (ValueError, TypeError, OverflowError, RecursionError) as error:
            return BadRow(str(error), params)
        prompt = ChatPrompt(messages, task.chat_template_kwargs, system_may_move=shown is not None, images=images)
        return Request(prompt, params)

    def _conversation(self, cells: dict[str, pa.Scalar]) -> tuple[list[dict[str, Any]], list[bytes]]:
        task, column = self._task, self._task.messages_column
        if column is not None:
            messages = _messages(column, cells[column])
        else:
            text = self._template.fill({name: cell_text(name, cells[name]) for name in self._template.columns})
            messages = [{"role": "system", "content": task.system}] if task.system is not None else []
            messages.append({"role": "user", "content": text})
        images: list[bytes] = []
        if self._media is not None and (self._image_columns or column is not None):
            for name in self._image_columns:
                images += read_cell(name, cells[name], self._media)
                check_request_size(sum(map(len, images)))
            messages, images = with_images(messages, images, self._media)
        if column is not None:  # What is left beside the images is held to the limit of any text.
            require_small(column, pa.scalar(repr(messages)) if images else cells[column])
        return messages, images

    def _params(self, column: str, cell: pa.Scalar) -> SamplingParams:
        try:
            value = cell.as_py(maps_as_pydicts="strict")
            if isinstance(value, str):
                return self._params_of_text(value)
            return _overridden(self._task.sampling_params, _without_nulls(value))
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(f"column {column!r}: {error}") from None

    def _parse_params(self, text: str) -> SamplingParams:
        return _overridden(self._task.sampling_params, parse_json(text) if text.strip() else None)


def _image_bytes(row: Request | BadRow) -> int:
    return sum(map(len, row.prompt.images)) if isinstance(row, Request) else 0


def _require_column(schema: pa.Schema, name: str | None, expected: str, *kinds: str) -> None:
    if name is not None:
        require_known("column", [name], schema.names)
        found = schema.field(name).type
        if not any(kind in str(found) for kind in (*kinds, "string", "null", "extension")):
            raise ValueError(f"the column {name!r} must hold {expected} or JSON text, but its type is {found}")


def cell_text(column: str, cell: pa.Scalar) -> str:
    try:
        value = cell.as_py(maps_as_pydicts="strict")
        if isinstance(value, bytes):
            value = value.decode()
    except (ValueError, OverflowError, KeyError) as error:
        raise ValueError(f"column {column!r} cannot be written as text: {error}") from None
    if isinstance(value, str):
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        raise ValueError(f"column {column!r} is {'null' if value is None else 'NaN'}")
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if cell.type == pa.float32():  # Widened, its 0.1 would be 0.10000000149011612.
        value = float(cell.cast(pa.string()).as_py())
    return str(value)


def _messages(column: str, cell: pa.Scalar) -> list[dict[str, Any]]:
    try:
        messages = read_conversation(cell, stored=True)
    except (ValueError, KeyError) as error:
        raise ValueError(f"column {column!r}: {error}") from None
    if messages is None:
        raise ValueError(f"column {column!r} is null")
    if not isinstance(messages, list) or not messages:
        raise ValueError(f"column {column!r} must hold a non-empty list of messages")
    for number, message in enumerate(messages):
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise ValueError(f"message {number} of column {column!r} has no role")
        if message.get("content") is None and not message.get("tool_calls"):
            raise ValueError(f"message {number} of column {column!r} has no content")
    return messages


def _without_nulls(value: Any) -> Any:
    """A struct has every field that any row has, so a null field is one that this row left out."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _overridden(base: SamplingParams, overrides: Any) -> SamplingParams:
    if overrides is None:
        return base
    if not isinstance(overrides, dict):
        raise ValueError(f"expected an object of sampling params, got {overrides!r:.80}")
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


def _instruction(constraint: StructuredOutputsParams) -> str:
    if constraint.is_json:
        return f"Answer with JSON that fits this schema:\n{json.dumps(constraint.schema(), ensure_ascii=False)}"
    if constraint.choice is not None:
        return "\n".join(["Answer with exactly one of these:", *constraint.choice])
    if constraint.regex is not None:
        return f"Answer with text that matches this regular expression:\n{constraint.regex}"
    return f"Answer with text that follows this grammar:\n{constraint.grammar}"


def _with_instruction(messages: list[dict[str, Any]], instruction: str) -> list[dict[str, Any]]:
    first, *rest = messages
    if first["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    content, addition = first["content"], f"\n\n{instruction}"
    content = [*content, {"type": "text", "text": addition}] if isinstance(content, list) else content + addition
    return [first | {"content": content}, *rest]
