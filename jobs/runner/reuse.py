"""Finds, for each step of a job, the step of an earlier output that asked the same model the same thing."""

import logging
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, suppress

import msgspec
import pyarrow as pa

from ...actors.engine.models.identity import ModelIdentity, identify
from ...params.errors import RayformError
from ...params.outputs import RequestOutput
from ...params.reasoning import NO_PARSER
from ...params.requests import Request
from ..steps.fields import field_paths
from ..steps.pipeline import Pipeline, Work
from ..steps.reusing import REBUILT_COLUMNS, Earlier, Notes, Reads, with_reuse
from ..steps.step import RowKey
from ..store.earlier_answers import EarlierAnswers, Match
from ..store.folder import OutputFolder
from ..store.manifest import StepRecord
from ..store.stored_answers import column_of
from .plan import Plan

logger = logging.getLogger("rayform")


class Reuse:
    """The earlier output that a job's `reuse` setting names, from which matching steps copy their answers."""

    def __init__(self, plan: Plan) -> None:
        assert plan.settings.reuse is not None
        self._plan, self._folder = plan, OutputFolder(plan.settings.reuse)
        self._manifest, self._schema = self._folder.manifest(overwrite=False), self._folder.schema()

    def load(self, pipeline: Pipeline, names: list[str], stack: ExitStack) -> dict[str, EarlierAnswers]:
        """Index the earlier answers of the named steps, and return them by step. They last until `stack` closes.

        The steps' models must have been identified. A step with nothing to reuse is logged and left out.
        """
        loaded = {}
        for name in (name for name in names if not pipeline.tasks.tasks[name].replaces):
            if isinstance(match := self._match(pipeline, name), Match):
                assert self._manifest is not None
                logger.info("reading the answers of %r in %s", match.step, self._folder.name)
                scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="rayform-"))
                answers = EarlierAnswers(self._folder, self._manifest, match, scratch)
                stack.callback(answers.close)
                needed = {each.name for each in pipeline.steps[name].fields} - {"sample_index", *REBUILT_COLUMNS}
                if (schema := answers.load()) is not None and needed.issubset(schema.names):
                    loaded[name] = answers
                    continue
                match = (
                    "it has no valid answer with these params"
                    if schema is None
                    else f"it lacks the column {min(needed.difference(schema.names))}"
                )
            of_step = f" for the step {name!r}" * pipeline.tasks.is_named
            logger.warning("nothing of %s is reused%s: %s", self._folder.name, of_step, match)
        return loaded

    def adopt_fit(self) -> bool:
        """Copy the earlier job's calibration if its steps and sample were the same, and return whether it was
        copied.
        """
        old, new, plan = self._manifest, self._plan.manifest, self._plan
        if old is None or list(old.steps) != list(new.steps):
            return False
        if old.sample_digest != new.sample_digest if old.sample_digest else old.input != plan.layout.files:
            return False
        names, fitted = list(new.steps), [name for name, step in plan.pipeline.steps.items() if step.sample_rows]
        for name in names[: names.index(fitted[-1]) + 1]:
            record = msgspec.structs.replace(self._record(name), task_state=old.steps[name].task_state)
            if record.task.get("where") != old.steps[name].task.get("where") or any(
                self._differences(old.steps[name], record, name, is_retry=False)
            ):
                return False
        for name in fitted:
            new.steps[name].task_state = old.steps[name].task_state
        return True

    def _match(self, pipeline: Pipeline, name: str) -> Match | str:
        """Find an earlier step, under any name, that gives the same answers as step `name`, or return why none does."""
        old, reads = self._manifest, Reads.of(pipeline, name)
        if old is None or self._schema is None:
            return "it has no finished file"
        if cause := _obstacle_to_reuse(pipeline, name, reads):
            return cause
        causes = []
        for candidate in sorted(old.steps, key=lambda each: each != name):
            if not old.steps[candidate].task.get("replaces"):
                if isinstance(match := self._compare(pipeline, name, candidate, reads), Match):
                    return match
                causes.append(match)
        return causes[0] if name in old.steps or len(causes) == 1 else "it has no such step"

    def _compare(self, pipeline: Pipeline, name: str, candidate: str, reads: Reads) -> Match | str:
        old, members = self._manifest, [name, *pipeline.tasks.replacers(name)]
        assert old is not None
        assert self._schema is not None
        old_members = old.group_of(candidate)
        if len(old_members) != len(members) or (members[1:] and candidate != name):
            return "other steps replace it"
        authors = dict(zip(old_members, members, strict=True))
        attempts, is_trusted = set(range(len(old.first.retries) + 1)), True
        for old_name, new_name in authors.items():
            before, now = old.steps[old_name], self._record(new_name)
            if new_name != name and (before.task.get("where"), authors[before.task["replaces"]]) != (
                now.task.get("where"),
                now.task["replaces"],
            ):
                return f"{new_name!r} replaces it in other rows"
            if now.task.get("params_column") and old.has_named_steps != pipeline.tasks.is_named:
                return "only one of the two jobs has steps"
            changes = list(self._differences(before, now, new_name, is_retry=False))
            retries = {
                number for number, each in enumerate(before.retries, 1) if each.sampling_params == now.retry_params()
            }
            if changes and (not retries or any(self._differences(before, now, new_name, is_retry=True))):
                return f"in step {new_name!r}, " * (new_name != name) + changes[0]
            attempts &= retries | (set() if changes else {0})
            is_trusted &= now.validator is not None and now.validator == before.validator
        stored, order = set(field_paths(self._schema).values()), list(old.steps)
        for column, *inside in [*reads.cells.values(), *((column,) for column in reads.image_columns)]:
            if (column_of(old, column), *inside) not in stored:
                return f"it lacks the column {column!r}"
            step = column.removesuffix("_info") if column not in old.steps else column
            if (
                old.has_named_steps
                and step in old.steps
                and order.index(old.group_of(step)[-1]) > order.index(candidate)
            ):
                return f"there, {step!r} was replaced after this step had read it"
        return Match(candidate, authors, pipeline.steps[name].answer_column, reads, frozenset(attempts), is_trusted)

    def _record(self, name: str) -> StepRecord:
        """Return a step's record for this run: the requested params, with the manifest's model identity and state."""
        settled = self._plan.manifest.steps[name]
        return msgspec.structs.replace(
            self._plan.requested.steps[name], model_identity=settled.model_identity, task_state=settled.task_state
        )

    def _differences(self, old: StepRecord, new: StepRecord, name: str, *, is_retry: bool) -> Iterator[str]:
        ignored = {"reasoning_parser"} if self._has_no_parser(old, new, name) else set()
        if old.model_identity and new.model_identity:
            before, now = (msgspec.convert(each.model_identity, ModelIdentity) for each in (old, new))
            yield from before.differences(now)
            # These only name the model just compared.
            ignored |= {"model", "revision", "tokenizer", "tokenizer_revision"}
        yield from old.answer_differences(new, ignored, is_retry=is_retry)

    def _has_no_parser(self, old: StepRecord, new: StepRecord, name: str) -> bool:
        """Return whether one step disables the reasoning parser, while the other auto-detects that none is needed."""
        if {each.engine.get("reasoning_parser") for each in (old, new)} != {None, NO_PARSER}:
            return False
        from ...actors.engine.models.checkpoint import Checkpoint  # It loads transformers.

        with suppress(RayformError):
            engine = msgspec.structs.replace(self._plan.engine_of(name), reasoning_parser=None)
            return Checkpoint(engine).reasoning_parser(self._plan.tasks.tasks[name].chat_template_kwargs) is None
        return False


def count_reused(plan: Plan, positions: list[int]) -> int:
    """Count the rows at these positions of the input that `reuse` would answer in every step. No model is needed."""
    reuse, source = Reuse(plan), plan.source
    for name, step in plan.manifest.steps.items():
        step.model_identity = step.model_identity or msgspec.to_builtins(identify(plan.engine_of(name)))
    if plan.is_new and plan.pipeline.sample_rows:
        plan.draw_sample(plan.pipeline)
        reuse.adopt_fit()
    pipeline, notes, asked = plan.bind(None), Notes(), list[RowKey]()
    tables, first = list(next(source.read_in_pieces([positions]))), plan.layout.segments[-1].starts[0]
    work = Work.of(RowKey(first + position) for position in positions)
    with ExitStack() as stack:
        loaded = reuse.load(pipeline, list(pipeline.steps), stack)
        earlier = {name: Earlier(each.find, each.match.is_trusted) for name, each in loaded.items()}
        pipeline = with_reuse(pipeline, earlier, notes)
        for stage in pipeline.stages:
            if stage.number:
                work = pipeline.unfinished(pa.concat_tables(tables).select, stage, 0, set())
            tables = list(pipeline.run(stage, tables, work, NoEngines(fails=True), on_output=asked.append))
    return len(notes.copied.difference(key.row for key in asked))


class NeedsModel(Exception):
    """Raised by `NoEngines` when a row has no earlier answer, and so needs a request to the model."""


class NoEngines:
    """A stand-in for engines that have not started. A request raises NeedsModel, or with `fails` returns a failure."""

    def __init__(self, *, fails: bool = False) -> None:
        self._fails = fails

    def run(
        self, requests: Iterable[Request | RequestOutput], expected: int | None = None
    ) -> Generator[RequestOutput, None, None]:
        for position, request in enumerate(requests):
            if isinstance(request, RequestOutput):
                yield msgspec.structs.replace(request, request_id=str(position))
            elif self._fails:
                yield RequestOutput.failed(position, "it needs the model")
            else:
                raise NeedsModel


def _obstacle_to_reuse(pipeline: Pipeline, name: str, reads: Reads) -> str | None:
    """Return why a step and the steps that replace it cannot be reused as one unit, or None if they can."""
    tasks, order, replacers = pipeline.tasks, list(pipeline.steps), pipeline.tasks.replacers(name)
    for other in replacers:
        media = [(tasks.tasks[each].image_columns, tasks.tasks[each].messages_column) for each in (other, name)]
        if any(media[0]) and media[0] != media[1]:
            return f"{other!r} replaces it, and reads other images or messages"
    for other in order[order.index(name) + 1 :] if replacers else ():
        target = tasks.target(other)
        is_read = not {target, f"{target}_info"}.isdisjoint(reads.columns)
        columns = [*pipeline.steps[other].columns, *pipeline.condition_columns(other)]
        reads_it = not {name, f"{name}_info"}.isdisjoint(columns)
        if target != name and order.index(other) < order.index(replacers[-1]) and (is_read or reads_it):
            return f"{other!r} stands between it and {replacers[-1]!r}, which replaces it; move that step up"
    return None
