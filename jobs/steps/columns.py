"""The output columns that hold a model's answers. Their names and types are a stable public interface."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from ...actors.grammar.answers import has_quotes
from ...params.labels import label_name
from ...params.outputs import Logprob
from ...params.sampling import SamplingParams
from .answers import Answer
from .parsed_schema import parsed_types
from .parsed_types import JsonText, Misfit, ParsedType
from .pdf_rows import PLACE_FIELDS
from .step import POSITION, Context
from .stored_types import as_stored
from .task import CONSTRAINT_FIELDS, TaskConfig

_TOKEN = {"token_id": pa.int32(), "token": pa.string(), "logprob": pa.float64(), "rank": pa.int32()}
_LOGPROBS = pa.list_(pa.struct({**_TOKEN, "top": pa.list_(pa.struct(_TOKEN))}))
_OFFSETS = {"start": pa.int64(), "end": pa.int64()}
_SPANS = pa.list_(pa.struct({"path": pa.string(), **_OFFSETS}))
_PDF_SPANS = pa.list_(pa.struct({"path": pa.string(), **_OFFSETS, **PLACE_FIELDS}))
_CHUNKS = pa.list_(pa.struct({**_OFFSETS, "generated_text": pa.string(), "error": pa.string()}))
_CONFLICTS = pa.list_(pa.struct({"path": pa.string(), "candidates": pa.list_(pa.string())}))


def with_pdf_spans(kind: pa.DataType) -> pa.DataType:
    """Return a column's type with a page and boxes in its spans, also in those of a step's info."""
    if pa.types.is_struct(kind):
        return pa.struct(field.with_type(with_pdf_spans(field.type)) for field in kind)
    return _PDF_SPANS if kind == _SPANS else kind


class AnswerColumns:
    """Builds a task's answer columns. Their schema never depends on the answers, so every output file has the same."""

    def __init__(self, task: TaskConfig, schema: pa.Schema, context: Context) -> None:
        params, constraint, per_row = task.sampling_params, task.constraint, _per_row_fields(task, schema)
        constraint_varies = not per_row.isdisjoint(CONSTRAINT_FIELDS)
        self._holds_free_text = context.is_named
        own: list[ParsedType] = []
        if constraint is not None and constraint.is_json and not constraint_varies:
            own = parsed_types(constraint.schema(), constraint.disable_additional_properties)
        elif constraint is not None and constraint.has_typed_choices and not constraint_varies:
            own = parsed_types({"enum": constraint.choice})
        self._parsed = as_stored([*own, JsonText()], context.answer_type)
        self.keeps_json_text = bool(constraint and constraint.is_json) and isinstance(self._parsed, JsonText)
        """Whether JSON answers are stored as text because no single Arrow type fits the schema."""
        types = {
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
            types |= {"probabilities": pa.map_(pa.string(), pa.float64()), "confidence": pa.float64()}
        if constraint_varies or has_quotes(constraint):
            types["spans"] = _PDF_SPANS if context.has_pdfs else _SPANS
        if task.chunk_tokens is not None and task.merge_chunks:
            types |= {"chunks": _CHUNKS, "conflicts": _CONFLICTS}
        elif task.chunk_tokens is not None:
            types |= {"chunk_index": pa.int32(), "chunk_start": pa.int64(), "chunk_end": pa.int64()}
        for name in ("logprobs", "prompt_logprobs"):
            if name in per_row or getattr(params, name) is not None:
                types[name] = _LOGPROBS
        self.fields = list(pa.schema(types))

    def table(self, answers: Sequence[Sequence[Answer]]) -> pa.Table:
        """Return a table with one row per answer, given the list of answers for each row of a batch."""
        rows = [self._cells(answer) | {POSITION: place} for place, of_row in enumerate(answers) for answer in of_row]
        return pa.Table.from_pylist(rows, pa.schema([(POSITION, pa.int64()), *self.fields]))

    def _cells(self, answer: Answer) -> dict[str, Any]:
        sample, params, constraint = answer.sample, answer.params, answer.params.structured_outputs
        parsed, error = None, None if sample.valid else sample.error or "the answer is not valid"
        if sample.valid and constraint is not None:
            try:
                parsed = (
                    self._parsed.from_text(answer.value_text)
                    if constraint.is_json or constraint.has_typed_choices
                    else sample.parsed
                )
            except (Misfit, json.JSONDecodeError, RecursionError) as misfit:
                error = str(misfit)
        elif sample.valid and self._holds_free_text:
            parsed = sample.text
        logprobs = None if sample.logprobs is None else zip(sample.token_ids, sample.logprobs, strict=False)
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
            "confidence": sample.probabilities.get(label_name(sample.parsed)) if sample.probabilities else None,
            "spans": None if error else msgspec.to_builtins(sample.spans),
            "chunks": answer.chunks and [chunk | {"error": _storable(chunk["error"])} for chunk in answer.chunks],
            "conflicts": answer.conflicts,
            "chunk_index": answer.chunk_index,
            "chunk_start": answer.chunk_start,
            "chunk_end": answer.chunk_end,
            "logprobs": _logprobs(logprobs, -1 if params.logprob_token_ids else params.logprobs),
            "prompt_logprobs": _logprobs(answer.prompt_logprobs, params.prompt_logprobs),
        }


def _storable(error: str | None) -> str | None:
    return error and error.encode(errors="backslashreplace").decode()  # It may quote what it refuses.


def _per_row_fields(task: TaskConfig, schema: pa.Schema) -> set[str]:
    """Return the sampling params that some row may set for itself."""
    if task.params_column is None:
        return set()
    if pa.types.is_struct(kind := schema.field(task.params_column).type):
        return {field.name for field in kind}
    return set(SamplingParams.__struct_fields__)


def _logprobs(
    steps: Iterable[tuple[int, dict[int, Logprob] | None]] | None, count: int | None
) -> list[dict[str, Any]] | None:
    def likeliest(step: dict[int, Logprob]) -> list[dict[str, Any]]:
        ranked = sorted(step, key=lambda token_id: -step[token_id].logprob)
        return [_token(token_id, step) for token_id in (ranked if count == -1 else ranked[:count])]

    if steps is None:
        return None
    return [_token(token, step) | {"top": likeliest(step)} if step else {"token_id": token} for token, step in steps]


def _token(token_id: int, step: dict[int, Logprob]) -> dict[str, Any]:
    entry = step[token_id]
    return {"token_id": token_id, "token": entry.decoded_token, "logprob": entry.logprob, "rank": entry.rank}
