"""`rayform check`: what a job would do, found without weights or a cluster."""

import itertools
import logging
import statistics
from collections.abc import Iterator

import msgspec
import pyarrow as pa

from ...actors.engine.models.checkpoint import Checkpoint
from ...actors.engine.requests.tokenization import PromptEncoder
from ...actors.grammar.constraint import compile_constraint
from ...params.requests import Request
from ...params.sampling import SamplingParams
from ..execution.plan import Plan
from ..spec.rows import BadRow, RowReader
from .model_report import model_report

logger = logging.getLogger("rayform")

CHECKED_ROWS = 1000
ROWS_AT_ONCE = 16  # They may be large.
SHOWN_PROMPT = 4000  # characters


def report(plan: Plan) -> Iterator[str]:
    """The lines of the report. What is likely to go wrong is logged as a warning."""
    settings, files = plan.settings, len(plan.source.files)
    checkpoint = Checkpoint(settings.engine)
    limited = f", of which {plan.rows:,} run" if plan.rows < plan.source.rows else ""
    yield f"Input: {plan.source.rows:,} rows in {files:,} file{'s' * (files != 1)}{limited}"
    yield from model_report(settings, checkpoint)
    yield from _prompts(plan, checkpoint)
    params = settings.task.sampling_params
    if params.structured_outputs is not None and params.structured_outputs.is_json and not plan.columns.is_typed:
        yield 'parsed: JSON text, since no one Arrow type holds every answer (a struct needs "type": "object")'
    else:
        yield "parsed: " + "\n".join(_type_lines(plan.columns.types["parsed"]))
    if params.structured_outputs is not None:
        unenforced = ", ".join(plan.unenforced) + " (checked once an answer is complete)"
        yield f"Unenforced keywords: {unenforced if plan.unenforced else 'none'}"
        _warn_of_small_budget(params, checkpoint)


def _prompts(plan: Plan, checkpoint: Checkpoint) -> Iterator[str]:
    if not (checked := min(plan.rows, CHECKED_ROWS)):
        return
    encoder, context = PromptEncoder(checkpoint.tokenizer), checkpoint.max_model_len
    spans = (range(start, min(start + ROWS_AT_ONCE, checked)) for start in range(0, checked, ROWS_AT_ONCE))
    requests = map(RowReader(plan.settings.task, plan.source.schema).requests, plan.source.read(spans))
    lengths: list[int] = []
    failures: list[str] = []
    for row_index, row in enumerate(itertools.chain.from_iterable(requests)):
        try:
            text, tokens = _encode(row, encoder, context)
            if not lengths:
                shown = text if len(text) <= SHOWN_PROMPT else f"{text[:SHOWN_PROMPT]}..."
                yield f"Row {row_index}, as the model sees it:"
                yield from (f"  | {line}" for line in shown.splitlines())
            lengths.append(len(tokens))
            if len(tokens) >= context and not (row.params and row.params.truncate_prompt_tokens):
                raise ValueError(f"its prompt has {len(tokens):,} tokens, and the context is {context:,}")
        except ValueError as error:
            failures.append(f"row {row_index}: {error}")
    scope = f"the first {checked:,} rows" if checked < plan.rows else f"all {checked:,} rows"
    if lengths:
        spread = f"{min(lengths):,} to {max(lengths):,}, median {statistics.median_low(lengths):,}"
        yield f"Prompt tokens in {scope}: {spread}; the context is {context:,}"
    if failures:
        logger.warning("%s of %s would fail, such as %s", f"{len(failures):,}", scope, failures[0])


def _encode(row: Request | BadRow, encoder: PromptEncoder, context: int) -> tuple[str, list[int]]:
    if isinstance(row, BadRow):
        raise ValueError(row.error)
    text, tokens = encoder.encode(row.prompt, None if row.params and row.params.truncate_prompt_tokens else context)
    return text or "", tokens


def _type_lines(kind: pa.DataType, indent: str = "  ") -> list[str]:
    if pa.types.is_struct(kind):
        fields = ((field.name, _type_lines(field.type, indent + "  ")) for field in kind)
        return ["struct", *(line for name, (first, *rest) in fields for line in (f"{indent}{name}: {first}", *rest))]
    if pa.types.is_map(kind) or pa.types.is_list(kind):
        name, inner = ("map to", kind.item_type) if pa.types.is_map(kind) else ("list of", kind.value_type)
        first, *rest = _type_lines(inner, indent)
        return [f"{name} {first}", *rest]
    return [str(kind)]


def _warn_of_small_budget(params: SamplingParams, checkpoint: Checkpoint) -> None:
    assert params.structured_outputs is not None
    closable = msgspec.structs.replace(params.structured_outputs, finish_within_max_tokens=True, score_choices=False)
    shortest = compile_constraint(closable, checkpoint.tokenizer).start().closing_tokens()
    if shortest is None or params.max_tokens is None:
        return
    if params.max_tokens < len(shortest):
        logger.warning(
            "max_tokens is %d, but the shortest valid answer has %d tokens", params.max_tokens, len(shortest)
        )
    elif (
        params.max_tokens < 2 * len(shortest)
        and closable.is_json
        and not params.structured_outputs.finish_within_max_tokens
    ):
        logger.warning(
            "max_tokens is %d, and the shortest valid answer already has %d tokens, so many answers may be cut off; "
            "raise it, or set finish_within_max_tokens",
            params.max_tokens,
            len(shortest),
        )
