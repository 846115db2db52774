"""Wraps a step to copy answers from an earlier output, and to record the digests that let a later job reuse its own."""

import hashlib
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...params.outputs import RequestOutput
from ...params.requests import Request
from ..media.ahead import read_ahead
from ..sources.base import PATH_COLUMN
from ..sources.documents import LAYOUT, is_pdf_name
from ..sources.tables import take
from .answers import Question
from .cell_keys import cell_keys
from .columns import AnswerColumns
from .fields import FieldPath, cell_at
from .generate import Generate
from .pipeline import Pipeline
from .revalidation import Revalidator
from .step import COPIED, POSITION, Batch, Round, Rounds, RowKey
from .stored_types import conformed

BATCH_ROWS = 8192
"""The batch size when answers are looked up. It is large, since a lookup costs little more for a whole shard."""
REBUILT_COLUMNS = ("parsed", "confidence", "spans", "reasoning")
"""The columns that can be rebuilt from an answer's text and scores, if an earlier output lacks them or differs."""

Finder = Callable[[pa.ChunkedArray, NDArray[np.int64]], pa.Table]
"""A function from rows' keys and row_index to a table of POSITION and the earlier answers that it finds."""


@dataclass(frozen=True)
class Reads:
    """The row data that a step and its replacements read, from which the key for reusing an answer is made."""

    cells: dict[str, FieldPath]
    """The columns and fields that the output keeps as the steps read them."""
    image_columns: tuple[str, ...] = ()
    has_media: bool = False
    cut: str | None = None
    """The source column's name if the output stores only its chunks, and not the whole text."""
    has_pdfs: bool = False
    has_boxes: bool = False

    @classmethod
    def of(cls, pipeline: Pipeline, name: str) -> Self:
        task, step = pipeline.tasks.tasks[name], pipeline.steps[name]
        cells = dict(step.reader.fields)
        for other in pipeline.tasks.replacers(name):
            conditions = {column: (column,) for column in pipeline.condition_columns(other)}
            cells |= pipeline.steps[other].reader.fields | conditions
        own = (name, f"{name}_info") if pipeline.tasks.is_named else ()
        cut = None if task.merge_chunks else step.reader.source
        return cls(
            {each: path for each, path in sorted(cells.items()) if each != cut and path[0] not in own},
            task.image_columns or (),
            step.reader.reads_images,
            cut,
            bool(pipeline.carried),
            any(each.name == "spans" for each in step.fields),
        )

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(path[0] for path in self.cells.values()))

    @property
    def has_hidden(self) -> bool:
        """Whether an answer may depend on something that the output's cells do not hold, such as a file's bytes."""
        return self.has_media or self.has_pdfs or self.cut is not None

    def keys(self, rows: pa.Table, hidden: Sequence[str] | None) -> pa.ChunkedArray:
        """Return each row's lookup key, from its cells and, if `has_hidden`, from its digest in `hidden`."""
        columns = [
            pc.struct_field(rows[path[0]], list(path[1:])) if path[1:] else rows[path[0]]
            for path in self.cells.values()
        ]
        return cell_keys(columns + ([] if hidden is None else [pa.chunked_array([hidden], pa.string())]), len(rows))

    def digest(self, texts: Iterable[bytes], image_digests: Iterable[str]) -> str:
        """Hash the inputs of one row that the output does not store, such as images. Return "" if there are none."""
        parts = [*map(file_digest, texts), *["images"] * bool(self.image_columns), *image_digests]
        return file_digest(" ".join(parts).encode()) if parts else ""


def file_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@dataclass
class Notes:
    """Footer metadata about one shard's rows: their input digests, and which answers were copied."""

    hidden: dict[str, dict[int, str]] = field(default_factory=dict)
    """Each non-empty `Reads.digest`, by step and row_index."""
    copied: set[int] = field(default_factory=set)
    """The row_index of each row that got an earlier answer."""


@dataclass(frozen=True)
class Earlier:
    """An earlier output's answers for one step."""

    find: Finder
    is_trusted: bool
    """Whether the answers already passed the same Pydantic class as the step has now, and need no revalidation."""


class Reusing:
    """A step wrapper that copies valid earlier answers, and runs the step or its student on only the other rows."""

    def __init__(self, pipeline: Pipeline, name: str, reads: Reads, earlier: Earlier | None, notes: Notes) -> None:
        self._pipeline, self._name, self._reads, self._earlier, self._notes = pipeline, name, reads, earlier, notes
        step = pipeline.steps[name]
        self._step, self._reader = pipeline.students.get(name) or step, step.reader
        self.batch_rows = BATCH_ROWS if earlier and not reads.has_hidden else step.batch_rows

    def fail(self, errors: Sequence[str]) -> pa.Table:
        return self._step.fail(errors)

    def run(self, batch: Batch) -> Rounds[pa.Table]:
        copies = self._copies(batch)
        if copies is None or not len(copies):
            return (yield from self._run(batch))
        places = copies[POSITION].to_numpy()
        self._notes.copied.update(_row_indexes(batch)[places].tolist())
        is_missing = np.ones(len(batch.keys), bool)
        is_missing[places] = False
        if not len(missing := np.flatnonzero(is_missing)):
            return copies
        answers = yield from self._run(batch.take(missing.tolist()))
        answers = answers.set_column(0, POSITION, pa.array(missing).take(answers[POSITION]))
        if "answered_by" not in answers.column_names:
            answers = answers.append_column("answered_by", pa.repeat(self._name, len(answers)))
        return pa.concat_tables([copies, conformed(answers, copies.schema)]).sort_by(POSITION)

    def _copies(self, batch: Batch) -> pa.Table | None:
        """Return the earlier answers that are valid for these rows, or None if there are none to look up."""
        if self._earlier is None or not batch.keys or batch.keys[0].attempt:
            return None
        hidden = None
        if self._reads.has_hidden:
            questions = self._reader.questions(batch)
            images = (
                read_ahead(self._image_digests, questions, len) if self._reads.has_media else ([] for _ in questions)
            )
            hidden = [self._note(batch, place, digests) for place, digests in enumerate(images)]
        found = self._earlier.find(self._reads.keys(batch.rows, hidden), _row_indexes(batch))
        step = self._pipeline.steps[self._name]
        if isinstance(step, Generate):
            found = self._checked(batch, found, step)
        extra = {"answered_by": pa.string(), COPIED: pa.bool_()}
        fields = {POSITION: pa.int64()} | {each.name: each.type for each in step.fields} | extra
        return conformed(found.append_column(COPIED, pa.repeat(True, len(found))), pa.schema(fields))

    def _checked(self, batch: Batch, found: pa.Table, step: Generate) -> pa.Table:
        """Validate earlier answers again, and rebuild the columns that they lack or have in other types."""
        assert self._earlier is not None
        task = self._pipeline.tasks.tasks[self._name]
        if task.constraint is None and task.params_column is None:  # Only a named step has its text there.
            text = found["generated_text"] if self._pipeline.tasks.is_named else pa.nulls(len(found), pa.string())
            return found.drop_columns("parsed").append_column("parsed", text)
        types = dict(zip(found.column_names, found.schema.types, strict=True))
        stale = [
            each.name for each in step.fields if each.name in REBUILT_COLUMNS and types.get(each.name) != each.type
        ]
        if not len(found) or (self._earlier.is_trusted and not stale):
            return found.drop_columns([name for name in stale if name in types])
        pieces = []
        for author in pc.unique(found["answered_by"]).to_pylist():
            own, writer = found.filter(pc.equal(found["answered_by"], author)), self._pipeline.steps[author]
            assert isinstance(writer, Generate)
            places = own[POSITION].to_pylist()
            answers = Revalidator(writer).checked(take(batch.rows, places), own)
            rebuilt = AnswerColumns(*self._pipeline.binding_of(author)).table([[each] for each in answers])
            columns = dict(zip(own.column_names, own.columns, strict=True))
            pieces.append(pa.table(columns | {name: rebuilt[name] for name in ("valid", *stale)}))
        table = pa.concat_tables(pieces).sort_by(POSITION)
        rejected = table[POSITION].filter(pc.invert(table["valid"])).combine_chunks()
        return table.filter(pc.invert(pc.is_in(table[POSITION], rejected)))

    def _run(self, batch: Batch) -> Rounds[pa.Table]:
        """Run the step, and hash each row's images as they are sent."""
        rounds = self._step.run(batch)
        if not self._reads.has_hidden:
            return (yield from rounds)
        images: dict[int | None, list[str]] = {}

        def watched(requests: Round) -> Round:
            for key, request in requests:
                if isinstance(request, Request) and key.row not in images:
                    images[key.row] = list(map(file_digest, request.prompt.images))
                yield key, request

        outputs: Any = None
        try:
            while True:
                outputs = yield watched(rounds.send(outputs))
        except StopIteration as stop:
            answers: pa.Table = stop.value
        for place, key in enumerate(batch.keys):
            self._note(batch, place, images.get(key.row, []))
        return answers

    def _image_digests(self, question: Question) -> list[str]:
        request = self._reader.request(question, with_source=False)
        return ["unreadable"] if isinstance(request, RequestOutput) else list(map(file_digest, request.prompt.images))

    def _note(self, batch: Batch, place: int, image_digests: list[str]) -> str:
        key, notes = batch.keys[place], self._notes.hidden.setdefault(self._name, {})
        assert key.row is not None
        if digest := self._reads.digest(self._hidden_texts(batch.rows, place, key), image_digests):
            notes[key.row] = digest
        return digest

    def _hidden_texts(self, rows: pa.Table, place: int, key: RowKey) -> Iterable[bytes]:
        reads = self._reads
        if key.attempt and (
            reads.cut or key.samples
        ):  # The row's answers come from two runs, or from a part of its text.
            yield b"retried"
        elif reads.cut:
            path = self._reader.fields[reads.cut]
            yield cell_keys([pa.chunked_array([pa.repeat(cell_at({path[0]: rows[path[0]][place]}, path), 1)])], 1)[
                0
            ].as_py()
        if reads.has_pdfs and is_pdf_name(rows[PATH_COLUMN][place].as_py()):
            has_layout = reads.has_boxes and LAYOUT.name in rows.column_names
            layout = (has_layout and rows[LAYOUT.name][place].as_py()) or {"pages": None, "boxes": b""}
            yield repr(layout["pages"]).encode() + (layout["boxes"] or b"")


def with_reuse(pipeline: Pipeline, earlier: Mapping[str, Earlier], notes: Notes) -> Pipeline:
    """Return the pipeline with `Reusing` around each step that has earlier answers or input digests to record."""
    reads = {name: Reads.of(pipeline, name) for name, task in pipeline.tasks.tasks.items() if not task.replaces}
    wanted = (name for name, each in reads.items() if name in earlier or each.has_hidden)
    return pipeline.wrapped({name: Reusing(pipeline, name, reads[name], earlier.get(name), notes) for name in wanted})


def _row_indexes(batch: Batch) -> NDArray[np.int64]:
    return np.fromiter(map(operator.itemgetter(0), batch.keys), np.int64, len(batch.keys))
