"""`rayform check`: what a job would do, found without weights or a cluster."""

import logging
import math
import statistics
from collections.abc import Iterator
from contextlib import suppress

import msgspec
import pyarrow as pa

from ...actors.engine.models.checkpoint import Checkpoint
from ...actors.grammar.constraint import compile_constraint
from ...params.sampling import SamplingParams
from ...params.structured import ConstraintError
from ..runner.plan import Plan
from ..steps.rows import with_source
from .model_report import model_report
from .printable import printable
from .survey import Survey

logger = logging.getLogger("rayform")

SHOWN_FAILURES = 20
SHOWN_PROMPT = 4000  # characters


def report(plan: Plan) -> Iterator[str]:
    """The lines of the report. What is likely to go wrong is logged as a warning."""
    settings, files = plan.settings, len(plan.source.files)
    checkpoint = Checkpoint(settings.engine)
    limited = f", of which {len(plan.positions):,} run" if len(plan.positions) < plan.source.rows else ""
    appended = f", which follow {plan.rows - plan.source.rows:,} earlier rows" * (plan.rows > plan.source.rows)
    yield f"Input: {plan.source.rows:,} rows in {files:,} file{'s' * (files != 1)}{limited}{appended}"
    yield from model_report(settings, checkpoint)
    survey = Survey(plan, checkpoint)
    yield from _prompts(plan, checkpoint, survey)
    params = settings.task.sampling_params
    if params.structured_outputs is not None and params.structured_outputs.is_json and not plan.columns.is_typed:
        yield 'parsed: JSON text, since no one Arrow type holds every answer (a struct needs "type": "object")'
    else:
        yield "parsed: " + "\n".join(_type_lines(plan.columns.types["parsed"]))
    if params.structured_outputs is not None:
        unenforced = ", ".join(plan.unenforced) + " (checked once an answer is complete)"
        yield f"Unenforced keywords: {unenforced if plan.unenforced else 'none'}"
        with suppress(ConstraintError):  # No row of the sample can supply the schema's quotes.
            _warn_of_small_budget(with_source(params, survey.source) if survey.source else params, checkpoint)


def _prompts(plan: Plan, checkpoint: Checkpoint, survey: Survey) -> Iterator[str]:
    if not survey.tokens:
        return
    if survey.first is not None:
        position, text = survey.first
        shown = text if len(text) <= SHOWN_PROMPT else f"{text[:SHOWN_PROMPT]}..."
        yield f"Row {position}, as the model sees it:"
        yield from (f"  | {printable(line.expandtabs())}" for line in shown.splitlines())
    scope = f"{'all' if survey.scale == 1 else 'a sample of'} {len(survey.tokens):,} rows"
    if survey.lengths:
        prompts = scope if plan.settings.task.chunk_tokens is None else f"the {len(survey.lengths):,} chunks of {scope}"
        yield f"Prompt tokens in {prompts}: {_spread(survey.lengths)}; the context is {checkpoint.max_model_len:,}"
    if lengths := survey.image_lengths:
        yield f"Image tokens in the {len(lengths):,} rows that have images: {_spread(lengths)}"
    if survey.requests:
        yield from _estimate(survey, has_prefix_cache=plan.settings.engine.enable_prefix_caching)
    if failures := [f"row {position}: {error}" for position, error in sorted(survey.failures.items())]:
        yield "Rows that would fail:" if len(failures) <= SHOWN_FAILURES else "The first rows that would fail:"
        yield from (f"  {printable(failure)}" for failure in failures[:SHOWN_FAILURES])
        logger.warning("%s of %s would fail, such as %s", f"{len(failures):,}", scope, failures[0])


def _estimate(survey: Survey, *, has_prefix_cache: bool) -> Iterator[str]:
    def scaled(count: float) -> str:
        total = round(count * survey.scale)
        return f"{total:,}" if survey.scale == 1 else f"about {round(total, 3 - len(str(total))):,}"

    tokens, shared = sum(survey.tokens.values()), len(survey.prefix or ())
    doubt = f" (within {math.ceil(100 * survey.margin)}%)" if survey.margin else ""
    if not survey.is_uniform:
        doubt = ", if the rows at the start of the files are typical"
    yield f"The whole job: {scaled(tokens)} prompt tokens{doubt}"
    if has_prefix_cache and shared and survey.requests > 1:
        left = tokens - shared * (survey.requests - 1 / survey.scale)
        yield f"  The first {shared:,} of each prompt are the same and are computed once, which leaves {scaled(left)}."
    yield f"  max_tokens allows {scaled(survey.most_generated)} more. A run with --sample-rows tells the real cost."


def _spread(counts: list[int]) -> str:
    return f"{min(counts):,} to {max(counts):,}, median {statistics.median_low(counts):,}"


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
