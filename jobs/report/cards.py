"""Builds the HTML report's cards, each of which shows one row's input beside its answer."""

import itertools
import json
import operator
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa

from ..files.paths import scrubbed
from ..media.parts import split_images
from ..sources.base import PATH_COLUMN
from ..sources.cells import cell_text
from ..steps.conversations import read_conversation
from ..steps.fields import cell_at, field_paths
from .accuracy import Judge, Path
from .answers import AnswerBatch, Answers
from .excerpts import Highlight, Piece, excerpt
from .pdf_pages import Pdf, shown_pdf
from .tallies import Place
from .thumbnails import thumbnails
from .values import aligned, decoded, json_values, label

COLOURS = 6
SHOWN_CELLS = 8
SHOWN_MESSAGES = 4
SHOWN_LINES = 24
SHOWN_PROBABILITIES = 3


class Cell(NamedTuple):
    name: str
    pieces: list[Piece]
    images: tuple[str, ...] = ()


class AnswerLine(NamedTuple):
    """One leaf value of an answer, shown as a line on a card."""

    name: str
    pieces: list[Piece]
    is_literal: bool
    """Whether the value is shown as JSON, like null or a number, and so must look different from a string."""
    colour: int | None
    """The index of the highlight colour if the value is a quote, else None."""


@dataclass
class Card:
    title: str
    cells: list[Cell]
    error: str | None
    lines: list[AnswerLine] = field(default_factory=list)
    more_lines: int = 0
    probabilities: list[tuple[str, float]] = field(default_factory=list)
    chunks: int = 0
    pdf: Pdf | None = None
    is_right: bool | None = None
    corrections: list[tuple[str, str]] = field(default_factory=list)
    """The name and the gold value of each field that is wrong."""


class Cards:
    def __init__(self, answers: Answers, judge: Judge | None) -> None:
        self._answers, self._judge, task = answers, judge, answers.step.task
        self._paths, self._source = field_paths(answers.inputs), answers.source
        self._image_columns, self._messages = task.get("image_columns") or [], task.get("messages_column")
        hidden = (self._messages, None if task or not judge else judge.column)
        self._names = [name for name in answers.cell_names if name not in hidden][:SHOWN_CELLS]
        self._common_source: str | None = answers.step.constraint.get("source")
        self._colours: dict[str, int] = {}

    def at(self, places: Iterable[Place]) -> dict[Place, Card]:
        names = [*self._names, *self._image_columns, self._messages, self._judge.column if self._judge else None]
        names += [PATH_COLUMN] * (self._answers.job.input_folder is not None)
        rows = self._answers.rows_at(places, self._answers.columns_of(filter(None, names)))
        return {row.place(0): self._card(row) for row in rows}

    def _card(self, row: AnswerBatch) -> Card:
        added = {name: json_values(column)[0] for name, column in row.columns.items() if name != "parsed"}
        [answer], [is_valid] = row.answers, row.valid
        quotes = {span["path"]: self._quote(span) for span in added.get("spans") or ()}
        spelt = dict(_leaves(answer)) | dict(_leaves(decoded(added["generated_text"] or ""))) if quotes else {}
        copied = {quote: spelt[pointer] for pointer, quote in quotes.items() if pointer in spelt}
        within = range(added["chunk_start"], added["chunk_end"]) if added.get("chunk_end") is not None else None
        title = f"row {added['row_index']:,}"
        if added.get("chunk_index") is not None:
            title += f", chunk {added['chunk_index']:,}"
        if added.get("sample_index") or self._answers.step.params.get("n", 1) > 1:
            title += f", sample {added['sample_index']}"
        if added.get("answered_by") not in (None, self._answers.step.name):
            title += f", answered by {added['answered_by']}"
        card = Card(title, list(self._cells(row, copied, within)), added.get("error"))
        card.chunks = len(added.get("chunks") or ())
        if located := [(quotes[span["path"]], span) for span in added.get("spans") or () if span.get("boxes")]:
            card.pdf = shown_pdf(self._answers.output, row.inputs, located)
        if is_valid or added["generated_text"] is not None:
            leaves = _leaves(answer if is_valid else added["generated_text"])
            for pointer, value in itertools.islice(leaves, SHOWN_LINES):
                text = value if isinstance(value, str) and value.strip() else json.dumps(value)
                colour = quotes[pointer].colour if pointer in quotes else None
                card.lines.append(AnswerLine(_name(pointer), excerpt(text, []), text is not value, colour))
            card.more_lines = sum(1 for _ in leaves)
        # The answer comes first, though one that was sampled need not be the likeliest.
        scores = [(choice, float(shares[0])) for choice, _, shares in row.scores() if len(shares)]
        ranked = sorted(scores, key=lambda pair: (operator.ne(*aligned(pair[0], answer, pa.null())), -pair[1]))
        card.probabilities = [(label(choice), share) for choice, share in ranked[:SHOWN_PROBABILITIES]]
        if self._judge is not None and is_valid:
            [gold] = json_values(row.inputs[self._judge.column])
            verdicts = self._judge.verdicts(gold, answer, is_valid)
            wrong: dict[Path, Any] = {verdict.path: verdict.gold for verdict in verdicts if not verdict.is_right}
            innermost = [path for path in wrong if not any(other[:-1] == path for other in wrong if other)]
            card.is_right = verdicts[0].is_right if verdicts else None
            card.corrections = [(".".join(path), label(wrong[path])) for path in innermost[:SHOWN_LINES]]
        return card

    def _quote(self, span: dict[str, Any]) -> Highlight:
        """Convert a stored span to a Highlight, with the same colour for its field throughout the page."""
        colour = self._colours.setdefault(re.sub(r"/\d+\b", "", span["path"]), len(self._colours) % COLOURS)
        return Highlight(span["start"], span["end"], _name(span["path"]), colour)

    def _cells(self, row: AnswerBatch, copied: dict[Highlight, str], within: range | None) -> Iterator[Cell]:
        cells = {name: row.inputs[name][0] for name in row.inputs.schema.names}
        for name in self._image_columns:
            yield _images(name, cells[name].as_py())
        for name in self._names:
            try:
                text = cell_text(name, cell_at(cells, self._paths[name]))
            except ValueError as error:
                yield Cell(name, [Piece(f"({error})")])
            else:
                is_source = (name == self._source or not self._answers.step.task) and self._common_source is None
                yield Cell(name, excerpt(text, _standing_in(text, copied), within) if is_source else excerpt(text, []))
        if self._common_source is not None and copied:
            yield Cell("source", excerpt(self._common_source, _standing_in(self._common_source, copied)))
        if self._messages is not None:
            try:
                yield from list(_conversation(cells[self._messages]))
            except (ValueError, KeyError, TypeError, AttributeError):  # The row's error says what is wrong with it.
                yield Cell(self._messages, excerpt(str(cells[self._messages]), []))


def _standing_in(text: str, copied: dict[Highlight, str]) -> list[Highlight]:
    """Return the quotes whose offsets match `text`. Per-row params may have made a row quote another source."""
    return [quote for quote, value in copied.items() if text[quote.start : quote.end] == value]


def _images(name: str, value: Any) -> Cell:
    urls, notes = thumbnails(value)
    return Cell(name, excerpt(scrubbed("\n".join(notes)), []), tuple(urls))


def _conversation(cell: pa.Scalar) -> Iterator[Cell]:
    """Yield cells for a conversation's images and last few messages, without system messages, which rarely vary."""
    messages, images = split_images(read_conversation(cell, stored=True))
    if held := [image for image in images if image is not None]:
        yield _images("images", held)
    for message in [message for message in messages if message["role"] != "system"][-SHOWN_MESSAGES:]:
        content = message.get("content") or ""
        parts = content if isinstance(content, list) else [{"text": content}]
        yield Cell(label(message["role"]), excerpt("\n".join(part["text"] for part in parts if part.get("text")), []))


def _leaves(answer: Any) -> Iterator[tuple[str, Any]]:
    """Yield the JSON pointer and value of each leaf of an answer. An empty array or object is a leaf."""
    unseen = [("", answer)]
    while unseen:
        pointer, value = unseen.pop()
        if not isinstance(value, dict | list) or not value:
            yield pointer, value
            continue
        items = list(value.items() if isinstance(value, dict) else enumerate(value))
        unseen += [(f"{pointer}/{str(key).replace('~', '~0').replace('/', '~1')}", item) for key, item in items[::-1]]


def _name(pointer: str) -> str:
    """Convert a JSON pointer such as `/tools/0/name` to a display name such as `tools[0].name`."""
    keys = (key.replace("~1", "/").replace("~0", "~") for key in pointer.split("/")[1:])
    return "".join(f"[{key}]" if key.isdigit() else f".{key}" for key in keys).removeprefix(".")[:120]
