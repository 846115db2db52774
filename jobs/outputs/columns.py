"""The columns that rayform adds to the input's. Their names and types are a promise."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa

from ...params.outputs import CompletionOutput, Logprob, RequestOutput
from ...params.sampling import SamplingParams
from ..spec.task import CONSTRAINT_FIELDS, Task
from .parsed_schema import parsed_type
from .parsed_types import JsonText, Misfit, ParsedType

_TOKEN = {"token_id": pa.int32(), "token": pa.string(), "logprob": pa.float64(), "rank": pa.int32()}
_LOGPROBS = pa.list_(pa.struct({**_TOKEN, "top": pa.list_(pa.struct(_TOKEN))}))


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
        for name in ("logprobs", "prompt_logprobs"):
            if name in per_row or getattr(params, name) is not None:
                self.types[name] = _LOGPROBS

    @property
    def is_typed(self) -> bool:
        """Whether `parsed` holds the values of JSON answers, and not their text."""
        return not isinstance(self._parsed, JsonText)

    def refuse_clashes(self, input_schema: pa.Schema) -> None:
        # SQL engines do not tell `Error` from `error`.
        added = {(self._prefix + name).casefold() for name in self.types}
        if clashes := [name for name in input_schema.names if name.casefold() in added]:
            raise ValueError(
                f"the input already has {', '.join(map(repr, clashes))}, which the output would add; "
                f"set {'another ' if self._prefix else ''}output_prefix (--output-prefix)"
            )

    def append(
        self, rows: pa.Table, results: Sequence[tuple[SamplingParams, RequestOutput]], first_row_index: int = 0
    ) -> pa.Table:
        """`rows` with their answers beside them, one line for each sample."""
        positions, lines = [], []
        for position, (params, output) in enumerate(results):
            for sample in output.outputs:
                positions.append(position)
                lines.append(self._line(params, output, sample) | {"row_index": first_row_index + position})
        table = rows if len(positions) == len(rows) else _repeat(rows, positions)
        for name, kind in self.types.items():
            table = table.append_column(self._prefix + name, pa.array([line[name] for line in lines], kind))
        return table

    def _line(self, params: SamplingParams, output: RequestOutput, sample: CompletionOutput) -> dict[str, Any]:
        parsed, error = None, None if sample.valid else sample.error or "the answer is not valid"
        if sample.valid and (constraint := params.structured_outputs) is not None:
            try:
                parsed = self._parsed.from_text(_json_text(params, sample)) if constraint.is_json else sample.parsed
            except (Misfit, json.JSONDecodeError, RecursionError) as misfit:
                error = str(misfit)
        return {
            "sample_index": sample.index,
            "generated_text": None if sample.finish_reason == "error" else sample.text,
            "reasoning": sample.reasoning,
            "parsed": parsed,
            "valid": error is None,
            "error": error and error.encode(errors="backslashreplace").decode(),  # It may quote what it refuses.
            "finish_reason": sample.finish_reason,
            "num_input_tokens": len(output.prompt_token_ids),
            "num_generated_tokens": len(sample.token_ids),
            "probabilities": sample.probabilities,
            "logprobs": _logprobs(sample.token_ids, sample.logprobs, params.logprobs),
            "prompt_logprobs": _logprobs(output.prompt_token_ids, output.prompt_logprobs, params.prompt_logprobs),
        }


def _json_text(params: SamplingParams, sample: CompletionOutput) -> str:
    """The spelling of `sample.parsed`, of which a stop string such as `}` may be a part."""
    if not isinstance(stop := sample.stop_reason, str):
        return sample.text
    bare = sample.text.removesuffix(stop) if params.include_stop_str_in_output else sample.text
    with suppress(ValueError):
        if json.loads(bare) == sample.parsed:
            return bare
    return bare + stop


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


def _repeat(rows: pa.Table, positions: list[int]) -> pa.Table:
    def columns() -> Iterator[pa.ChunkedArray]:
        indices = pa.array(positions, pa.int64())
        for column in rows.columns:
            try:
                yield column.take(indices)
            except pa.ArrowNotImplementedError:  # Arrow has no `take` for view types.
                whole = column.combine_chunks()
                yield pa.chunked_array([pa.concat_arrays([whole.slice(position, 1) for position in positions])])

    return pa.Table.from_arrays(list(columns()), schema=rows.schema)
