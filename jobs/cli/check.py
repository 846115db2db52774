"""`rayform check`: what a job would do, found without weights or a cluster."""

import functools
import itertools
import logging
import statistics
from collections.abc import Iterator
from typing import TYPE_CHECKING

import msgspec
import pyarrow as pa

from ...actors.engine.models.checkpoint import Checkpoint
from ...actors.engine.requests.tokenization import PromptEncoder
from ...actors.grammar.constraint import compile_constraint
from ...params.config import EngineConfig
from ...params.requests import Request
from ...params.sampling import SamplingParams
from ..execution.plan import Plan
from ..spec.rows import BadRow
from .model_report import model_report
from .printable import printable

if TYPE_CHECKING:
    from ...actors.engine.images.processor import ImageProcessor

logger = logging.getLogger("rayform")

CHECKED_ROWS = 1000
CHECKED_IMAGE_ROWS = 100  # Each is fetched and decoded.
SHOWN_FAILURES = 20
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
    if not plan.rows:
        return
    measure, context = _Measure(plan.settings.engine, checkpoint), checkpoint.max_model_len
    [tables] = plan.source.read_in_pieces([range(min(plan.rows, CHECKED_ROWS))])
    lengths: list[int] = []
    image_lengths: list[int] = []
    failures: list[str] = []
    checked = with_images = 0
    for row_index, row in enumerate(itertools.chain.from_iterable(map(plan.row_reader().requests, tables))):
        try:
            if isinstance(row, BadRow):
                raise ValueError(row.error)
            with_images += bool(row.prompt.images)
            text, length, image_length = measure(row)
            if not lengths:
                shown = text if len(text) <= SHOWN_PROMPT else f"{text[:SHOWN_PROMPT]}..."
                yield f"Row {row_index}, as the model sees it:"
                yield from (f"  | {line}" for line in shown.splitlines())
            lengths.append(length)
            image_lengths += [image_length] if image_length else []
            if length >= context and not (row.params and row.params.truncate_prompt_tokens):
                raise ValueError(f"its prompt has {length:,} tokens, and the context is {context:,}")
        except ValueError as error:
            failures.append(f"row {row_index}: {error}")
        checked += 1
        if checked >= CHECKED_IMAGE_ROWS and (with_images or plan.settings.task.image_columns):
            break
    scope = f"the first {checked:,} rows" if checked < plan.rows else f"all {checked:,} rows"
    if lengths:
        yield f"Prompt tokens in {scope}: {_spread(lengths)}; the context is {context:,}"
    if image_lengths:
        yield f"Image tokens in the {len(image_lengths):,} rows that have images: {_spread(image_lengths)}"
    if failures:
        yield "Rows that would fail:" if len(failures) <= SHOWN_FAILURES else "The first rows that would fail:"
        yield from (f"  {printable(failure)}" for failure in failures[:SHOWN_FAILURES])
        logger.warning("%s of %s would fail, such as %s", f"{len(failures):,}", scope, failures[0])


class _Measure:
    """A request's text as the model sees it, its tokens, and those of them that its images take."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._config, self._checkpoint = config, checkpoint
        self._encoder = PromptEncoder(checkpoint.tokenizer)

    def __call__(self, row: Request) -> tuple[str, int, int]:
        files = self._processor.read(row.prompt) if row.prompt.images else []
        context = None if row.params and row.params.truncate_prompt_tokens else self._checkpoint.max_model_len
        text, tokens = self._encoder.encode(row.prompt, context, files)
        return text or "", len(tokens), sum(image.tokens for pages in files for image in pages)

    @functools.cached_property
    def _processor(self) -> "ImageProcessor":
        from ...actors.engine.images.processor import ImageProcessor  # A job of text need not wait for it to load.

        return ImageProcessor(self._config, self._checkpoint)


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
