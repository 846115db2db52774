"""Wraps a step that chooses a label, so that a small classifier, the student, answers the rows that it is sure of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import xxhash
from scipy import sparse

from ...params.errors import InputError, RunError
from ...params.outputs import CompletionOutput
from ...params.requests import Request, TextPrompt
from ..sources.sampling import sample_positions
from ..student.classifier import Classifier, Features
from ..student.guarantee import STUDENT, Guarantee, RecallTest
from ..student.ngrams import ngram_counts
from ..student.teaching import Integers, sure_labels, teach
from .answers import Answer
from .columns import AnswerColumns
from .rounds import Engines, drive
from .rows import RowReader
from .step import POSITION, Batch, Context, Rounds, Step
from .stored_types import conformed
from .task import STUDENT_POOLING, TaskConfig

MAX_CHARACTERS = 2000
"""The most characters of a row that the student reads, in equal parts from the start of each cell."""
POOL_ROWS, POOL_CHARACTERS, POOL_BYTES = 20_000, 8_000_000, 128 * 2**20
"""Limits on the rows that are held at once while a student is trained and tested."""
PROBE_ROWS = 500


@dataclass
class Lesson:
    """The result of training and testing a student on one run's rows: its guarantee, and the model's answers."""

    guarantee: Guarantee
    answers: pa.Table
    """The model's answers, each with the `key` of its row and text. Those rows are not asked again."""

    @cached_property
    def places(self) -> dict[int, int]:
        return {key: place for place, key in enumerate(self.answers["key"].to_pylist())}


@dataclass
class StudentState:
    classifier: Classifier | None = None
    lessons: list[Lesson] = field(default_factory=list)
    embedder: Engines | None = None
    """The engines of `student_model`."""


class Student:
    """A thread-safe step wrapper in which a classifier answers the easy rows, and the model answers the others.

    Rows that no guarantee covers, and those of a retry, all go to the model.
    """

    def __init__(self, name: str, step: Step, task: TaskConfig, schema: pa.Schema, context: Context) -> None:
        assert task.constraint is not None
        self.name, self.step, self.state, self._task = name, step, StudentState(), task
        self._reader, labels = RowReader(task, schema, context), task.constraint.labels()
        if not self._reader.template.columns:
            raise InputError("min_agreement needs a prompt that names a {column}, whose text the student reads")
        self.label_names = list(labels)
        samples = (
            CompletionOutput(0, text, [], finish_reason="stop", valid=True, parsed=value)
            for text, value in labels.values()
        )
        answers = AnswerColumns(task, schema, context).table([[Answer(each, task.sampling_params)] for each in samples])
        self._label_rows = _answered_by(answers, STUDENT)

    def run(self, batch: Batch) -> Rounds[pa.Table]:
        """Answer the rows as `Step.run` does, with `answered_by`."""
        row = batch.keys[0].row if batch.keys and not batch.keys[0].attempt else None
        lesson = next((each for each in self.state.lessons if each.guarantee.covers(row)), None)
        if lesson is None:
            return _answered_by((yield from self.step.run(batch)), self.name)
        texts, guesses = self.texts(batch), np.full(len(batch.keys), -1)
        places = np.array([lesson.places.get(key, -1) for key in _keys(batch, texts)])
        known = np.flatnonzero(places >= 0)
        unknown = np.setdiff1d(np.flatnonzero([text is not None for text in texts]), known)
        if self.state.classifier and len(unknown) and not lesson.guarantee.unused_because:
            features = self.features([texts[place] or "" for place in unknown])
            labels = sure_labels(self.state.classifier.log_probabilities(features), lesson.guarantee, self.label_names)
            guesses[unknown] = labels if sparse.issparse(features) else np.where(features.any(axis=1), labels, -1)
        sure, asked = np.flatnonzero(guesses >= 0), np.setdiff1d(np.flatnonzero(guesses < 0), known)
        answers = [
            self._label_rows.take(guesses[sure]),
            conformed(_answered_by(lesson.answers.take(places[known]), self.name), self._label_rows.schema),
        ]
        if len(asked):
            fresh = yield from self.step.run(batch.take(asked.tolist()))
            answers.append(conformed(_answered_by(fresh, self.name), self._label_rows.schema))
        positions = pa.array(np.concatenate([sure, known, asked]))
        return pa.concat_tables(answers).set_column(0, POSITION, positions).sort_by(POSITION)

    def fail(self, errors: Sequence[str]) -> pa.Table:
        return _answered_by(self.step.fail(errors), self.name)

    def teach(self, rows: Sequence[int], read: Callable[[list[int]], Batch], engines: Engines) -> Lesson:
        """Train the student if it is untrained, test it on one run's rows, and return the result.

        Args:
            rows: The row_index of each row of the run, ascending.
            read: Returns those of some ascending rows that reach the step.
            engines: They have the step's model.
        """
        task, source = self._task, _Rows(self, rows, read, engines)
        assert task.min_agreement is not None
        recall = {name: RecallTest(share) for name, share in task.min_recall.items()}
        guarantee = Guarantee(
            step=self.name, first_row=rows[0], last_row=rows[-1], min_agreement=task.min_agreement, recall=recall
        )
        seed = [(task.sampling_params.seed or 0) % 2**64, rows[0]]
        self.state.classifier = teach(source, guarantee, self.state.classifier, seed)
        self.state.lessons.append(Lesson(guarantee, pa.concat_tables(source.answers).combine_chunks()))
        return self.state.lessons[-1]

    def texts(self, batch: Batch) -> list[str | None]:
        """Return each row's text for the classifier, or None for a row that fails without a request."""
        names = dict.fromkeys(self._reader.template.columns)
        return [
            None if each.error else "\n".join(each.texts[name][: MAX_CHARACTERS // len(names)] for name in names)
            for each in self._reader.questions(batch)
        ]

    def features(self, texts: Sequence[str]) -> Features:
        """Return the texts' n-gram counts or embeddings. An embedding that fails is all zeros."""
        if self._task.student_model is None:
            return sparse.vstack([ngram_counts(texts[start : start + 256]) for start in range(0, len(texts), 256)])
        assert self.state.embedder is not None
        requests = (Request(TextPrompt(text), pooling=STUDENT_POOLING) for text in texts)
        outputs = {int(output.request_id): output for output in self.state.embedder.run(requests, len(texts))}
        known = 4 * len(self.state.classifier.weights) if self.state.classifier else 0
        if not (size := known or max(len(output.pooled or b"") for output in outputs.values())):
            raise RunError(f"student_model cannot embed the rows: {outputs[0].outputs[0].error}")
        vectors = b"".join(outputs[place].pooled or bytes(size) for place in range(len(texts)))
        return np.frombuffer(vectors, np.float32).reshape(len(texts), -1)

    def labels_of(self, answers: pa.Table) -> Integers:
        """Return the index of each answer's label. An invalid answer gets the index after the last label's."""
        column = self.step.answer_column
        numbers = {value: number for number, value in enumerate(self._label_rows[column].to_pylist())}
        return np.array([numbers.get(value, len(self.label_names)) for value in answers[column].to_pylist()], np.int64)


class _Rows:
    """One run's rows, behind the `teaching.Rows` interface. It keeps the model's answers for reuse."""

    def __init__(
        self, student: Student, rows: Sequence[int], read: Callable[[list[int]], Batch], engines: Engines
    ) -> None:
        self._student, self._rows, self._read, self._engines = student, rows, read, engines
        self.size, self.label_names = len(rows), student.label_names
        self.answers = [student.step.fail([]).append_column("key", pa.array([], pa.uint64()))]
        probe = np.array(sample_positions(self.size, PROBE_ROWS, 0))
        reaching, characters = len(self.load(probe)), sum(len(text or "") for text in self._texts)
        fullness = max(reaching / POOL_ROWS, characters / POOL_CHARACTERS, self._batch.rows.nbytes / POOL_BYTES)
        self.capacity = int(len(probe) / min(max(fullness, len(probe) / (10 * POOL_ROWS)), 1))

    def load(self, positions: Integers) -> Integers:
        wanted = {self._rows[position]: position for position in sorted(positions.tolist())}
        self._batch = self._read(list(wanted))
        self._texts = self._student.texts(self._batch)
        found = enumerate(zip(self._batch.keys, self._texts, strict=True))
        self._places = {wanted[key.row or 0]: place for place, (key, text) in found if text is not None}
        return positions[np.isin(positions, list(self._places))]

    def features(self, positions: Integers) -> Features:
        return self._student.features([self._texts[self._places[position]] or "" for position in positions.tolist()])

    def labels(self, positions: Integers) -> Integers:
        places, step = sorted(self._places[position] for position in positions.tolist()), self._student.step
        parts = (places[start : start + step.batch_rows] for start in range(0, len(places), step.batch_rows))
        answers = pa.concat_tables(drive((step.run(self._batch.take(part)) for part in parts), self._engines))
        keys = _keys(self._batch.take(places), [self._texts[place] for place in places])
        self.answers.append(answers.append_column("key", pa.array(keys, pa.uint64())))
        return self._student.labels_of(answers)[np.argsort(np.argsort(positions))]


def _keys(batch: Batch, texts: Sequence[str | None]) -> list[int]:
    """Hash each row's index with its text, so that a row that has been edited since is asked again."""
    pairs = zip(batch.keys, texts, strict=True)
    return [xxhash.xxh3_64_intdigest(f"{key.row} {text}".encode()) for key, text in pairs]


def _answered_by(answers: pa.Table, name: str) -> pa.Table:
    if "answered_by" in answers.column_names:
        return answers
    return answers.append_column("answered_by", pa.repeat(name, len(answers)))
