"""Checks stored answers again, against the constraint and the Pydantic class that their task has now."""

from collections.abc import Iterator

import pyarrow as pa

from ...actors.grammar.answers import JsonChecker
from ...params.class_schema import ClassSchema
from ...params.outputs import CompletionOutput
from .answers import Answer, Question
from .generate import Generate
from .step import Batch, RowKey

_KEPT_CHECKERS = 64


class Revalidator:
    def __init__(self, step: Generate) -> None:
        self._reader = step.reader
        self._checkers: dict[int, tuple[object, JsonChecker]] = {}

    def rejections(self, rows: pa.Table, answers: pa.Table) -> Iterator[tuple[int, str]]:
        """Yield the position and error of each stored answer that the step's current Pydantic class rejects."""
        for position, (question, answer) in enumerate(self._answers(rows, answers)):
            constraint = question.params.structured_outputs
            has_class = constraint and isinstance(constraint.json, ClassSchema)
            if has_class and (error := self._checker(question).class_error(answer.json_text, self._source(question))):
                yield position, error

    def checked(self, rows: pa.Table, answers: pa.Table) -> list[Answer]:
        """Validate and parse stored answers again, and return each with its value and spans, or with an error."""
        results = []
        for question, answer in self._answers(rows, answers):
            sample, constraint, source = answer.sample, question.params.structured_outputs, self._source(question)
            if constraint and constraint.is_json:
                checker, text = self._checker(question), answer.json_text
                sample.error = checker.error(text, source)
                if sample.error is None:
                    sample.parsed = checker.parse(text, source)
                    sample.spans = checker.spans(text, source) if checker.has_quotes and source is not None else None
            elif constraint:
                sample.parsed = sample.text
            sample.valid = sample.error is None
            results.append(answer)
        return results

    def _answers(self, rows: pa.Table, answers: pa.Table) -> Iterator[tuple[Question, Answer]]:
        names = [name for name in ("generated_text", "finish_reason", "probabilities") if name in answers.column_names]
        questions = self._reader.questions(Batch(rows, [RowKey(0)] * len(rows)))
        for question, cells in zip(questions, answers.select(names).to_pylist(), strict=True):
            sample = CompletionOutput(0, cells["generated_text"] or "", [], finish_reason=cells["finish_reason"])
            sample.probabilities = dict(cells.get("probabilities") or ()) or None
            constraint = question.params.structured_outputs
            if question.params.stop and constraint and constraint.is_json:  # The column lacks the stop string.
                endings = ("", *question.params.stop)
                checker, source = self._checker(question), self._source(question)
                fits = (each for each in endings if checker.error(sample.text + each, source) is None)
                sample.text += next(fits, "")
            yield question, Answer(sample, question.params)

    def _source(self, question: Question) -> str | None:
        constraint = question.params.structured_outputs
        return (constraint and constraint.source) or question.texts.get(self._reader.source or "")

    def _checker(self, question: Question) -> JsonChecker:
        constraint = question.params.structured_outputs
        assert constraint is not None
        if (entry := self._checkers.get(id(constraint))) is None:
            if len(self._checkers) >= _KEPT_CHECKERS:
                self._checkers = {}
            entry = self._checkers[id(constraint)] = constraint, JsonChecker(constraint)
        return entry[1]
