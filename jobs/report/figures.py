"""Computes all of a report's figures for one step, in a single pass over its answers."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
import pyarrow.compute as pc

from ...params.errors import InputError
from ...params.spelling import require_known
from ..store.answer_counts import WHOLE, AnswerCounter, AnswerCounts, FieldCounts
from ..student.guarantee import STUDENT
from .accuracy import Accuracy, Judge
from .answers import AnswerBatch, Answers
from .comparison import Comparison
from .confidence import Confidence, LabelCurve, LabelCurves, Point
from .distributions import COMMONEST, MAX_DEPTH, MAX_FIELDS, Field
from .outcomes import Outcomes
from .tallies import Picks, Spread
from .values import json_values
from .wording import counted, percent

SAMPLE_ROWS = 20
WRONG_ROWS = 10
UNSURE_ROWS = 5
DEFAULT_GOALS = tuple((metric, share) for metric in ("precision", "recall") for share in (0.8, 0.9, 0.95, 0.99))

Goal = tuple[str, float]
"""A target for a threshold: "precision" or "recall", and the share to reach."""


class Figures:
    def __init__(
        self,
        answers: Answers,
        gold_column: str | None,
        against: Answers | None,
        goals: Sequence[Goal],
        on_rows: Callable[[int], Any],
    ) -> None:
        self.answers, self.step, self.goals = answers, answers.step, goals
        self.outcomes = Outcomes()
        self.answer = Field("", answers.parsed_type)
        self.prompt_tokens, self.answer_tokens, self.chunks = Spread(), Spread(), Spread()
        self.input_tokens = self.generated_tokens = self.quotes = self.conflicts = 0
        self.reached_limit = 0
        """The number of answers, valid or not, that ended at max_tokens or at the context length."""
        self.answered_by, self._judged_by, self._right_by = Counter[str](), Counter[str](), Counter[str]()
        self.confidence, self._curves = Confidence(), LabelCurves(answers.parsed_type)
        self.sample, self.wrong, self.unsure = Picks(SAMPLE_ROWS), Picks(WRONG_ROWS), Picks(UNSURE_ROWS)
        self._counter, self._counts = AnswerCounter(self.step.task), AnswerCounts()
        self.judge: Judge | None = None
        inputs = answers.columns_of(self._counter.cell_names)
        if gold_column is not None and answers.output.schema is not None:
            require_known("column of the input", [gold_column], answers.inputs.names)
            self.judge = Judge(gold_column, answers, self.step.constraint.get("locale"))
            inputs.append(gold_column)
        self.accuracy = Accuracy(self.judge) if self.judge else None
        self.comparison = Comparison(answers, against, self.judge) if against else None
        for batch in answers.batches(inputs + (self.comparison.columns if self.comparison else [])):
            self._add(batch)
            on_rows(int(batch.starts_a_row.sum()))
        self.curves = self._curves.curves()
        self._finish()

    def fields(self) -> dict[str, Field]:
        return {field.name or "answer": field for field in self.answer.walk()}

    def accuracy_of(self, answerer: str) -> float | None:
        """Return the accuracy of the rows whose `answered_by` is `answerer`, or None if none has a gold value."""
        return self._right_by[answerer] / self._judged_by[answerer] if self._judged_by[answerer] else None

    def student_lines(self) -> Iterator[str]:
        """Yield lines on how many model calls the student classifier saved, and on its latest agreement guarantee."""
        for guarantee in self.step.guarantees[-1:]:
            yield f"The student saved {counted(self.answered_by[STUDENT], 'model call')}."
            yield from guarantee.lines()

    def thresholds(self, curve: LabelCurve) -> list[tuple[Goal, Point | None]]:
        """Return the best point of a label's curve for each goal."""
        finders = {"precision": curve.for_precision, "recall": curve.for_recall}
        return [((metric, share), finders[metric](share)) for metric, share in self.goals or DEFAULT_GOALS]

    def warnings(self) -> Iterator[str]:
        """Yield warnings about anything that makes this step's answers or figures unreliable."""
        scores = {".".join(path): score for path, score in self.accuracy.scores.items()} if self.accuracy else {}
        confirmed = {name for name, score in scores.items() if score.is_rightly_lopsided}
        yield from self._counts.warnings(frozenset(confirmed))
        if self.accuracy is not None:
            yield from self._gold_warnings(self.accuracy)
        if unmarked := self.reached_limit - self.outcomes.not_valid["cut_off"]:
            yield f"A limit on tokens ended {unmarked:,} of the valid answers, which may stop short."
        if self.answer.has_untallied_fields:
            yield f"Only the first {MAX_FIELDS} fields of the answers are tallied, to a depth of {MAX_DEPTH}."
        if self.comparison and self.comparison.other_inputs:
            rows = counted(self.comparison.other_inputs, "row")
            yield f"The comparison leaves out {rows} whose input differs between the two runs."

    def as_json(self) -> dict[str, Any]:
        outcomes = self.outcomes
        figures: dict[str, Any] = {
            "rows": outcomes.rows,
            "samples": outcomes.samples,
            "valid": outcomes.valid,
            **outcomes.not_valid,
            "causes": {cause.error: cause.count for cause in outcomes.causes()},
            "conflicts": self.conflicts,
            "input_tokens": self.input_tokens,
            "generated_tokens": self.generated_tokens,
            "num_input_tokens": self.prompt_tokens.as_json(),
            "num_generated_tokens": self.answer_tokens.as_json(),
            "distributions": {name: field.as_json() for name, field in self.fields().items()},
        }
        if self.answered_by:
            figures["answered_by"] = dict(self.answered_by.most_common())
        if self.step.guarantees:
            figures["guarantees"] = msgspec.to_builtins(self.step.guarantees)
        if self.accuracy is not None:
            figures |= self._gold_figures(self.accuracy)
        if self.confidence.spread.count:
            figures["confidence"] = [cut._asdict() for cut in self.confidence.cuts()]
        if self.curves:
            figures["thresholds"] = {name: self._curve_as_json(curve) for name, curve in self.curves.items()}
        return figures | (self.comparison.as_json() if self.comparison else {}) | {"warnings": list(self.warnings())}

    def _gold_figures(self, accuracy: Accuracy) -> dict[str, Any]:
        by_key = {".".join(path): (len(path), score) for path, score in accuracy.by_key().items()}
        figures = {
            "gold_rows": accuracy.whole.rows,
            **accuracy.main.as_json(),
            "fields": {name: score.accuracy for name, (depth, score) in by_key.items() if depth == 1},
            "nested_fields": {name: score.accuracy for name, (depth, score) in by_key.items() if depth > 1},
            "field_metrics": {name: score.as_json() for name, (_, score) in by_key.items()},
            "mistakes": {
                ".".join(path) or "answer": [
                    {"gold": gold, "answer": answer, "rows": rows} for gold, answer, rows in mistakes[:COMMONEST]
                ]
                for path, score in accuracy.scores.items()
                if (mistakes := score.mistakes())
            },
        }
        if self.answered_by:
            figures["accuracy_by"] = {name: self.accuracy_of(name) for name in self.answered_by}
        return figures

    def _curve_as_json(self, curve: LabelCurve) -> dict[str, Any]:
        figures: dict[str, Any] = {"curve": [point._asdict() for point in curve.outline()]}
        for (metric, share), point in self.thresholds(curve):
            figures.setdefault(f"for_{metric}", {})[str(share)] = point and point._asdict()
        return figures

    def _gold_warnings(self, accuracy: Accuracy) -> Iterator[str]:
        main, column = accuracy.main, accuracy.judge.column
        if unread := [score.unread for score in accuracy.scores.values() if score.unread.total]:
            yield (
                f"Gold values that are not clearly one date or number count as wrong answers: "
                f"{sum(each.total for each in unread):,}, such as {next(iter(unread[0].counts))!r}. "
                "Write them like 2031-04-03 or 1480.5."
            )
        if unknown := accuracy.unknown_keys():
            yield f"The gold values have keys that the schema lacks, which no answer can get right: {unknown[:5]}."
        elif self.outcomes.valid and not any(score.right for score in accuracy.scores.values()):
            example = "".join(f", such as {gold!r} for {answer!r}" for gold, answer, _ in main.mistakes()[:1])
            yield f"No answer equals its gold value. The column {column!r} may spell them in another way{example}."
        elif main.fails_baseline:
            yield (
                f"Accuracy is no better than the baseline: the answers get {percent(main.accuracy)}, "
                f"and always answering {main.commonest_gold!r} gets {percent(main.baseline)}."
            )
        elif facts := [
            f"{'.'.join(path)} gets {percent(score.accuracy)} against {percent(score.baseline)}"
            for path, score in accuracy.by_key().items()
            if score.fails_baseline and score.baseline < 1
        ]:
            yield f"A field's accuracy is no better than the baseline of its commonest value: {'; '.join(facts[:5])}."

    def _add(self, batch: AnswerBatch) -> None:
        self.outcomes.add(batch)
        ranks, valid = batch.ranks, np.flatnonzero(batch.valid).tolist() if self.answers.has_values else []
        self.answer.add([batch.answers[offset] for offset in valid])
        self.sample.offer(batch.place, ranks, valid)
        self._add_lengths(batch)
        parsed, texts = batch.columns["parsed"], batch.columns["generated_text"]
        self._counts.add(self._counter.count(parsed, texts, batch.columns["valid"], batch.inputs))
        answerers = batch.texts("answered_by").to_pylist()
        self.answered_by.update(filter(None, answerers))
        golds = outcomes = None
        if self.accuracy is not None:
            golds = json_values(batch.inputs[self.accuracy.judge.column])
            verdicts = self.accuracy.add(golds, batch.answers, batch.valid)
            outcomes = [row[0].is_right if row else None for row in verdicts]
            self._judged_by.update(name for name, right in zip(answerers, outcomes, strict=True) if right is not None)
            self._right_by.update(name for name, right in zip(answerers, outcomes, strict=True) if right)
            wrong = (offset for offset in valid if outcomes[offset] is False)
            self.wrong.offer(batch.place, -ranks, wrong)  # From the other end, so as not to repeat the sample.
            if "probabilities" in batch.columns:
                self._curves.add(batch, verdicts)
        if "probabilities" in batch.columns:
            confidences = batch.confidences()
            self.confidence.add(confidences, outcomes)
            self.unsure.offer(batch.place, confidences, np.flatnonzero(~np.isnan(confidences)))
        if self.comparison is not None:
            self.comparison.add(batch, golds)

    def _add_lengths(self, batch: AnswerBatch) -> None:
        is_first, reasons = batch.integers("sample_index") == 0, batch.texts("finish_reason")
        has_run = np.asarray(pc.not_equal(reasons, "error").fill_null(False))
        has_run = has_run & np.asarray(pc.not_equal(batch.texts("answered_by"), STUDENT).fill_null(True))
        prompts, answers = batch.integers("num_input_tokens")[is_first], batch.integers("num_generated_tokens")
        self.input_tokens += int(prompts.sum())
        self.generated_tokens += int(answers.sum())
        self.reached_limit += pc.equal(reasons, "length").true_count
        self.prompt_tokens.add(prompts[prompts > 0])
        self.answer_tokens.add(answers[has_run])
        lists = {name: column for name, column in batch.columns.items() if column.null_count < len(column)}
        if "spans" in lists:
            self.quotes += len(lists["spans"].flatten())
        if "conflicts" in lists:
            self.conflicts += len(lists["conflicts"].flatten())
        if "chunks" in lists:
            self.chunks.add(lists["chunks"].value_lengths().filter(is_first).drop_null())

    def _finish(self) -> None:
        if self.comparison is not None:
            self.comparison.require_rows()
        if not self.outcomes.samples:
            self.accuracy = None
        if not self.confidence.spread.count:
            self.curves = {}
        if self.goals and not self.curves:
            raise InputError("a threshold needs a gold column, and answers whose labels were scored (score_choices)")
        if self.accuracy is None:
            return
        if not self.accuracy.whole.rows:
            column, keys = self.accuracy.judge.column, ", ".join(map(repr, self.accuracy.judge.keys[:10]))
            needed = f": it must hold objects with keys among {keys}, or have the name of one" if keys else ""
            raise InputError(f"the gold column {column!r} has no value to compare with an answer{needed}")
        for path, score in self.accuracy.scores.items():
            score.has_choices = self._counts.fields.get(".".join(path), FieldCounts()).choices > 0
            score.independent = min(1.0, max(1, self.outcomes.rows) / self.outcomes.samples)
        whole, counts = self.accuracy.whole, self._counts.fields.get(WHOLE)
        if counts and not counts.choices and whole.is_of_labels and len(whole.labels) > 1:
            counts.choices = len(whole.labels)  # A table has no manifest to list the choices.
