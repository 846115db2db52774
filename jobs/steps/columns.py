"""The columns that rayform adds to the input's. Their names and types are a promise."""

import copy
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any, Self

import msgspec
import pyarrow as pa

from ...actors.grammar.answers import has_quotes
from ...params.errors import InputError
from ...params.outputs import Logprob, RequestOutput
from ...params.sampling import SamplingParams
from ..sources.tables import row_bytes, take
from .answers import Answer, answers_of, json_text
from .parsed_schema import parsed_type
from .parsed_types import JsonText, Misfit, ParsedType
from .stored_types import StoredType
from .task import CONSTRAINT_FIELDS, Task

logger = logging.getLogger("rayform")

PIECE_BYTES = 64 * 2**20
"""Arrow's offsets have 32 bits, so an array, and a row group that is read into one, must stay under 2 GiB."""

_ENTRY_BYTES = 32
_TOKEN = {"token_id": pa.int32(), "token": pa.string(), "logprob": pa.float64(), "rank": pa.int32()}
_LOGPROBS = pa.list_(pa.struct({**_TOKEN, "top": pa.list_(pa.struct(_TOKEN))}))
_OFFSETS = {"start": pa.int64(), "end": pa.int64()}
_SPANS = pa.list_(pa.struct({"path": pa.string(), **_OFFSETS}))
_CHUNKS = pa.list_(pa.struct({**_OFFSETS, "generated_text": pa.string(), "error": pa.string()}))


class OutputColumns:
    """They follow from the task and the input's types, never from the answers, so every file has the same."""

    def __init__(self, task: Task, input_schema: pa.Schema | None, *, with_row_index: bool) -> None:
        params, per_row = task.sampling_params, _per_row_fields(task, input_schema)
        constraint = params.structured_outputs
        constraint_varies = not per_row.isdisjoint(CONSTRAINT_FIELDS)
        self._prefix = task.output_prefix
        self._parsed: ParsedType = JsonText()
        if constraint is not None and constraint.is_json and not constraint_varies:
            self._parsed = parsed_type(constraint.schema(), constraint.disable_additional_properties)
        self.types: dict[str, pa.DataType] = {
            **({"row_index": pa.int64()} if with_row_index else {}),
            "sample_index": pa.int32(),
            "generated_text": pa.string(),
            "reasoning": pa.string(),
            "parsed": self._parsed.arrow,
            "valid": pa.bool_(),
            "error": pa.string(),
            "finish_reason": pa.string(),
            "num_input_tokens": pa.int32(),
            "num_generated_tokens": pa.int32(),
        }
        if constraint_varies or (constraint is not None and constraint.score_choices):
            self.types["probabilities"] = pa.map_(pa.string(), pa.float64())
            self.types["confidence"] = pa.float64()
        quotes = has_quotes(constraint)
        if quotes or constraint_varies:
            self.types["spans"] = _SPANS
        if task.chunk_tokens is not None and task.merge_chunks:
            self.types["chunks"] = _CHUNKS
        elif task.chunk_tokens is not None:
            self.types |= {"chunk_index": pa.int32(), "chunk_start": pa.int64(), "chunk_end": pa.int64()}
        for name in ("logprobs", "prompt_logprobs"):
            if name in per_row or getattr(params, name) is not None:
                self.types[name] = _LOGPROBS
        # A task gets these without asking, so an input that has one of their names must still run.
        self._optional = ["confidence"] if quotes else ["confidence", "spans"]
        if input_schema is not None:
            for name in self.drop_taken(input_schema):
                logger.warning("the input has a column %r, so none is added; output_prefix keeps both", name)

    def drop_taken(self, input_schema: pa.Schema) -> list[str]:
        """Leaves out the optional columns whose names the input has, and returns those names."""
        names = set(map(str.casefold, input_schema.names))
        taken = [name for name in self._optional if name in self.types and (self._prefix + name).casefold() in names]
        self.types = {name: kind for name, kind in self.types.items() if name not in taken}
        return [self._prefix + name for name in taken]

    @property
    def is_typed(self) -> bool:
        """Whether `parsed` holds the values of JSON answers, and not their text."""
        return not isinstance(self._parsed, JsonText)

    def refuse_clashes(self, input_schema: pa.Schema) -> None:
        # SQL engines do not tell `Error` from `error`.
        added = {(self._prefix + name).casefold() for name in self.types}
        if clashes := [name for name in input_schema.names if name.casefold() in added]:
            raise InputError(
                f"the input already has {', '.join(map(repr, clashes))}, which the output would add; "
                f"set {'another ' if self._prefix else ''}output_prefix (--output-prefix)"
            )

    def with_types(self, fields: Sequence[pa.Field]) -> Self:
        """The columns as a folder has them already."""
        columns = copy.copy(self)
        columns.types = {field.name.removeprefix(self._prefix): field.type for field in fields}
        if (parsed := columns.types["parsed"]) != self.types["parsed"]:
            columns._parsed = JsonText() if parsed == JsonText.arrow else StoredType(parsed)
        return columns

    def schema(self, input_schema: pa.Schema) -> pa.Schema:
        added = [pa.field(self._prefix + name, kind) for name, kind in self.types.items()]
        return pa.schema([*input_schema, *added], input_schema.metadata)

    def append(
        self, rows: pa.Table, results: Sequence[tuple[SamplingParams, RequestOutput]], first_row_index: int = 0
    ) -> pa.Table:
        """`rows` with their answers beside them, one line for each sample."""
        return pa.concat_tables(self.pieces(rows, results, first_row_index))

    def pieces(
        self, rows: pa.Table, results: Sequence[tuple[SamplingParams, RequestOutput]], first_row_index: int = 0
    ) -> Iterator[pa.Table]:
        """The same lines, in tables of about PIECE_BYTES at most, or of one line. There is always one table."""
        positions: list[int] = []
        lines: list[dict[str, Any]] = []
        size = 0
        for position, (row_size, (params, output)) in enumerate(zip(row_bytes(rows).tolist(), results, strict=True)):
            for answer in answers_of(output):
                line = self._line(params, answer) | {"row_index": first_row_index + position}
                line_size = row_size + _answer_bytes(line)
                if lines and size + line_size > PIECE_BYTES:
                    yield self._table(rows, positions, lines)
                    positions, lines, size = [], [], 0
                positions.append(position)
                lines.append(line)
                size += line_size
        yield self._table(rows, positions, lines)

    def _table(self, rows: pa.Table, positions: list[int], lines: list[dict[str, Any]]) -> pa.Table:
        is_stretch = positions and positions == list(range(positions[0], positions[-1] + 1))
        table = rows.slice(positions[0], len(positions)) if is_stretch else take(rows, positions)
        for name, kind in self.types.items():
            table = table.append_column(self._prefix + name, pa.array([line[name] for line in lines], kind))
        return table

    def _line(self, params: SamplingParams, answer: Answer) -> dict[str, Any]:
        output, sample = answer.output, answer.sample
        parsed, error = None, None if sample.valid else sample.error or "the answer is not valid"
        if sample.valid and (constraint := params.structured_outputs) is not None:
            try:
                parsed = self._parsed.from_text(json_text(params, sample)) if constraint.is_json else sample.parsed
            except (Misfit, json.JSONDecodeError, RecursionError) as misfit:
                error = str(misfit)
        return {
            "sample_index": sample.index,
            "generated_text": None if sample.finish_reason == "error" else sample.text,
            "reasoning": sample.reasoning,
            "parsed": parsed,
            "valid": error is None,
            "error": _storable(error),
            "finish_reason": sample.finish_reason,
            "num_input_tokens": answer.input_tokens,
            "num_generated_tokens": len(sample.token_ids),
            "probabilities": sample.probabilities,
            "confidence": sample.probabilities.get(sample.parsed) if sample.probabilities else None,
            "spans": None if error else msgspec.to_builtins(sample.spans),
            "chunks": answer.chunks and [chunk | {"error": _storable(chunk["error"])} for chunk in answer.chunks],
            "chunk_index": answer.chunk_index,
            "chunk_start": answer.chunk_start,
            "chunk_end": answer.chunk_end,
            "logprobs": _logprobs(sample.token_ids, sample.logprobs, params.logprobs),
            "prompt_logprobs": _logprobs(output.prompt_token_ids, output.prompt_logprobs, params.prompt_logprobs),
        }


def has_added(schema: pa.Schema, prefix: str, name: str) -> bool:
    """Whether rayform added this column to an output. The input's columns, which come first, may have any name."""
    return bool(prefix + name in schema.names[schema.names.index(f"{prefix}sample_index") :])


def _storable(error: str | None) -> str | None:
    return error and error.encode(errors="backslashreplace").decode()  # It may quote what it refuses.


def _per_row_fields(task: Task, input_schema: pa.Schema | None) -> set[str]:
    """The sampling params that some row may set for itself."""
    if task.params_column is None:
        return set()
    if input_schema is not None and pa.types.is_struct(kind := input_schema.field(task.params_column).type):
        return {field.name for field in kind}
    return set(SamplingParams.__struct_fields__)


def _logprobs(
    token_ids: list[int], steps: Sequence[dict[int, Logprob] | None] | None, count: int | None
) -> list[dict[str, Any]] | None:
    def likeliest(step: dict[int, Logprob]) -> list[dict[str, Any]]:
        ranked = sorted(step, key=lambda token_id: -step[token_id].logprob)
        return [_token(token_id, step) for token_id in (ranked if count == -1 else ranked[:count])]

    if steps is None:
        return None
    return [
        _token(token_id, step) | {"top": likeliest(step)} if step else {"token_id": token_id}
        for token_id, step in zip(token_ids, steps, strict=False)
    ]


def _token(token_id: int, step: dict[int, Logprob]) -> dict[str, Any]:
    entry = step[token_id]
    return {"token_id": token_id, "token": entry.decoded_token, "logprob": entry.logprob, "rank": entry.rank}


def _answer_bytes(line: dict[str, Any]) -> int:
    """Roughly: a piece is 32 times smaller than what overflows."""
    size = 2 * len(line["generated_text"] or "") + len(line["reasoning"] or "") + len(line["error"] or "")
    size += sum(_ENTRY_BYTES + len(chunk["generated_text"] or "") for chunk in line["chunks"] or ())
    if line["probabilities"]:
        size += sum(map(len, line["probabilities"])) + _ENTRY_BYTES * len(line["probabilities"])
    for steps in (line["logprobs"], line["prompt_logprobs"]):
        if steps:
            size += _ENTRY_BYTES * sum(1 + len(step.get("top", ())) for step in steps)
    return size
