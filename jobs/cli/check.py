"""`rayform check`: a dry run that reports what a job would do, without loading weights or starting Ray."""

import itertools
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
from ..runner.reuse import count_reused
from ..steps.fields import field_paths, source_name
from ..steps.generate import Generate
from ..steps.instructions import plain_dates
from ..steps.task import TaskConfig
from ..steps.template import template_names
from .model_report import model_report
from .survey import Survey, shared_start

logger = logging.getLogger("rayform")

MIN_PASSAGE_TOKENS = 32
"""The shortest shared passage, in tokens, for which `check` suggests reordering two steps' prompts."""
SHOWN_FAILURES = 20
SHOWN_PROMPT = 4000  # characters


def report(plan: Plan) -> Iterator[str]:
    """Yield the lines that `rayform check` prints. Likely problems are logged as warnings."""
    rows, files, tasks = plan.source.rows, len(plan.source.files), plan.tasks
    checkpoints = {name: Checkpoint(task.engine) for name, task in tasks.tasks.items()}
    limited = f", of which {len(plan.positions):,} run" if len(plan.positions) < rows else ""
    appended = f", which follow {plan.layout.rows - rows:,} earlier rows" * (plan.layout.rows > rows)
    yield f"Input: {rows:,} rows in {files:,} file{'s' * (files != 1)}{limited}{appended}"
    for stage in plan.pipeline.stages:
        if tasks.is_named:
            yield from [
                "",
                f"Stage {stage.number + 1}: {', '.join(stage.names)}, on {plan.pipeline.task_of(stage).engine.model}",
            ]
        yield from model_report(plan.pipeline.task_of(stage), checkpoints[stage.names[0]])
        surveys = {name: Survey(plan, name, checkpoints[name]) for name in stage.names}
        for name, survey in surveys.items():
            if tasks.is_named:
                yield from ["", _heading(name, tasks.tasks[name])]
            yield from _prompts(tasks.tasks[name], survey)
            yield from _answer(plan, name, checkpoints[name], survey)
        for first, second in itertools.combinations(surveys, 2):
            if advice := _reordering(plan, {name: surveys[name] for name in (first, second)}):
                logger.warning("%s", advice)
                break
    if plan.settings.reuse is not None and (sample := sorted(surveys[stage.names[0]].tokens)):
        scope = f"{'all' if len(sample) == len(plan.positions) else 'a sample of'} {len(sample):,} rows"
        yield f"Reused: {count_reused(plan, sample):,} of {scope} would need no request"


def _heading(name: str, task: TaskConfig) -> str:
    replaces = f", which replaces {task.replaces}" * bool(task.replaces)
    where = f", where {task.where}" * bool(task.where)
    return f"Step {name}{replaces}{where}" + " (any earlier answer may leave it fewer rows)" * bool(replaces or where)


def _answer(plan: Plan, name: str, checkpoint: Checkpoint, survey: Survey) -> Iterator[str]:
    step, params = plan.pipeline.steps[name], plan.tasks.tasks[name].sampling_params
    column = plan.tasks.target(name) if plan.tasks.is_named else step.answer_column
    if isinstance(step, Generate) and step.keeps_json_text:
        yield f'{column}: JSON text, since no one Arrow type holds every answer (a struct needs "type": "object")'
    else:
        yield f"{column}: " + "\n".join(_type_lines(pa.schema(step.fields).field(step.answer_column).type))
    if isinstance(step, Generate) and (constraint := params.structured_outputs) is not None:
        unenforced = ", ".join(step.unenforced) + " (checked once an answer is complete)"
        yield f"Unenforced keywords: {unenforced if step.unenforced else 'none'}"
        task = plan.tasks.tasks[name]
        has_source = source_name(task.prompt, task.source_column, pa.schema([*plan.schema, *plan.pipeline.fields]))
        if has_source and constraint.is_json and (dates := plain_dates(constraint.schema())):
            logger.warning(
                "the model must rewrite the date at %s as YYYY-MM-DD, and small models often get that wrong. If the "
                'text states it, use rayform.Quoted[date] ("x-quote": true), which copies it and reads it',
                dates[0],
            )
        with suppress(ConstraintError):  # No row of the sample can supply the schema's quotes.
            constraint = msgspec.structs.replace(constraint, source=survey.source or constraint.source)
            _warn_of_small_budget(msgspec.structs.replace(params, structured_outputs=constraint), checkpoint)


def _reordering(plan: Plan, surveys: dict[str, Survey]) -> str | None:
    """Return advice if two steps read the same long column but cannot share its prefix cache, or else None."""
    (one, first), (other, second) = surveys.items()
    names = [template_names(plan.tasks.tasks[name].prompt or "") for name in surveys]
    shared = [name for name in names[0] if name in names[1] and name in field_paths(plan.schema)]
    pairs = [(first.prompts[row], second.prompts[row]) for row in first.prompts.keys() & second.prompts.keys()]
    # The tokens after a step's common prefix are specific to the row, and the two steps should share most of them.
    own = [len(tokens) - len(first.prefix or ()) for tokens, _ in pairs]
    is_split = all(len(shared_start(*pair)) <= min(len(first.prefix or ()), len(second.prefix or ())) for pair in pairs)
    if not (shared and len(pairs) > 1 and is_split and statistics.fmean(own) >= MIN_PASSAGE_TOKENS):
        return None
    return (
        f"the steps {one} and {other} both read {{{shared[0]}}}, and each computes it anew since their prompts differ "
        f"before it. To compute it once, start both prompts with {{{shared[0]}}} and put the questions after it; the "
        "system message, show_schema, the choices' descriptions and the examples all come before the prompt"
    )


def _prompts(task: TaskConfig, survey: Survey) -> Iterator[str]:
    if not survey.tokens:
        return
    if survey.first is not None:
        position, text = survey.first
        shown = text if len(text) <= SHOWN_PROMPT else f"{text[:SHOWN_PROMPT]}..."
        yield f"Row {position}, as the model sees it:"
        yield from (f"  | {line.expandtabs()}" for line in shown.splitlines())
    scope = f"{'all' if survey.scale == 1 else 'a sample of'} {len(survey.tokens):,} rows"
    if survey.lengths:
        prompts = scope if task.chunk_tokens is None else f"the {len(survey.lengths):,} chunks of {scope}"
        yield f"Prompt tokens in {prompts}: {_spread(survey.lengths)}; the context is {survey.context:,}"
    if survey.duplicates:
        yield f"Duplicates: {survey.duplicates:,} of {scope} repeat another of them, and are computed once"
    if lengths := survey.image_lengths:
        yield f"Image tokens in the {len(lengths):,} rows that have images: {_spread(lengths)}"
    if survey.requests:
        yield from _estimate(survey, has_prefix_cache=task.engine.enable_prefix_caching)
    if failures := [f"row {position}: {error}" for position, error in sorted(survey.failures.items())]:
        yield "Rows that would fail:" if len(failures) <= SHOWN_FAILURES else "The first rows that would fail:"
        yield from (f"  {failure}" for failure in failures[:SHOWN_FAILURES])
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
    if survey.most_generated:
        limit = "The longest label" if survey.has_labels else "max_tokens"
        yield f"  {limit} allows {scaled(survey.most_generated)} more. A run with --sample-rows tells the real cost."


def _spread(counts: list[int]) -> str:
    return f"{min(counts):,} to {max(counts):,}, median {statistics.median_low(counts):,}"


def _type_lines(kind: pa.DataType, indent: str = "  ") -> list[str]:
    if pa.types.is_struct(kind):
        fields = ((field.name, _type_lines(field.type, indent + "  ")) for field in kind)
        return ["struct", *(line for name, (first, *rest) in fields for line in (f"{indent}{name}: {first}", *rest))]
    if pa.types.is_fixed_size_list(kind):
        return [f"list of {kind.list_size:,} float32"]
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
