"""Puts the runs of text on a PDF page into reading order.

Programs draw a page in any order, often all labels first and then all values. So the page is read in rows, from the
top. Lines that were drawn one under another, such as an address, stay together, unless they are labels or values. A
page with columns of prose keeps the order in which it was drawn, since rows would mix its columns.
"""

import bisect
import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from .layout import LINE_BREAK, NO_BOX

# Distances are in ems, so in multiples of the font's size.
COLUMN_GAP = 1.0
WORD_GAP = 0.15
ROW_HEIGHT = 0.45
LINE_SPACING = 1.8
PROSE_WIDTH = 12
TICKS = "[ ]", "[x]"

Character = tuple[str, bytes]
"""A character, and its entry in the layout."""


@dataclass(eq=False, slots=True)
class Run:
    """Characters on one baseline with no wide gap. Positions are in points, with the text upright and y downward."""

    angle: int | None
    """The direction of the text in degrees, or None if its characters stand one under another."""
    left: float
    right: float
    baseline: float
    em: float
    characters: list[Character] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(character for character, _ in self.characters)

    @property
    def is_figure(self) -> bool:
        """Whether it is mostly an amount, a date or a code."""
        text = self.text
        return sum(map(str.isdigit, text)) > sum(map(str.isalpha, text))

    def is_level_with(self, other: "Run") -> bool:
        return abs(self.baseline - other.baseline) <= ROW_HEIGHT * min(self.em, other.em)


_Line = list[Run]
_Block = list[_Line]


def in_reading_order(runs: list[Run]) -> list[Character]:
    """Return the characters of a page's runs, which come in drawing order, with tabs and line breaks between them."""
    by_angle: dict[int | None, list[Run]] = defaultdict(list)
    for run in _without_overprints(runs):
        by_angle[run.angle].append(run)
    lines: list[_Line] = []
    for own in sorted(by_angle.values(), key=lambda own: -sum(run.right - run.left for run in own)):
        if own[0].angle is None:  # Vertical writing starts at the right.
            lines += ([run] for line in _drawn_lines(own) for run in sorted(line, key=lambda run: -run.left))
        else:
            lines += _drawn_lines(own) if _has_columns_of_prose(own) else _sorted_lines(own)
    return [each for line in lines for each in (("\n", LINE_BREAK), *_characters(line))][1:]


def is_right_to_left(character: str) -> bool:
    return unicodedata.bidirectional(character) in ("R", "AL")


def _without_overprints(runs: list[Run]) -> Iterator[Run]:
    """Skip a run that repeats an earlier one in nearly the same place, as fake bold and shadows do."""
    seen = set()
    for run in runs:
        text, x, y = run.text, round(run.left), round(run.baseline)
        if not any((text, x + right, y + down) in seen for right in (-1, 0, 1) for down in (-1, 0, 1)):
            seen.add((text, x, y))
            yield run


def _has_columns_of_prose(runs: list[Run]) -> bool:
    """Return whether a third of the text is in long lines that stand side by side."""
    long = sorted((run for run in runs if run.right - run.left > PROSE_WIDTH * run.em), key=lambda run: run.baseline)
    beside = {
        run
        for one, other in itertools.pairwise(long)
        if other.baseline - one.baseline < one.em and _gap(one, other) > 0
        for run in (one, other)
    }
    return len(beside) >= 6 and 3 * sum(len(run.characters) for run in beside) > sum(
        len(run.characters) for run in runs
    )


def _drawn_lines(runs: list[Run]) -> list[_Line]:
    lines: list[_Line] = []
    for run in runs:
        if lines and run.is_level_with(lines[-1][-1]):
            lines[-1].append(run)
        else:
            lines.append([run])
    return lines


def _sorted_lines(runs: list[Run]) -> Iterator[_Line]:
    """Yield the lines from the top down. A block that stays together comes whole, at the height of its first line."""
    blocks = _whole_blocks(_blocks(_drawn_lines(runs)), _rows(runs))
    inside = {run: block for block in blocks for line in block for run in line}
    for row in _rows([run for run in runs if run not in inside or run is inside[run][0][0]]):
        for is_block, neighbours in itertools.groupby(row, inside.__contains__):
            own = list(neighbours)
            yield from (line for run in own for line in inside[run]) if is_block else [own]


def _rows(runs: list[Run]) -> list[_Line]:
    rows: list[_Line] = []
    top = None
    for run in sorted(runs, key=lambda run: run.baseline):
        if top is None or not run.is_level_with(top):
            rows.append([])
            top = run
        bisect.insort(rows[-1], run, key=lambda run: run.left)
    return rows


def _blocks(lines: list[_Line]) -> list[_Block]:
    """Group lines that were drawn each just under, or just over, the one before. Leave out those that stand alone."""
    blocks: list[_Block] = []
    for line in lines:
        if blocks and _are_stacked(_extent(blocks[-1][-1]), _extent(line)):
            blocks[-1].append(line)
        else:
            blocks.append([line])
    return [sorted(block, key=lambda line: line[0].baseline) for block in blocks if len(block) > 1]


def _whole_blocks(blocks: list[_Block], rows: list[_Line]) -> list[_Block]:
    """Return the blocks that neither are a column of values, nor hold the labels of values that were drawn apart."""
    block_of = {run: number for number, block in enumerate(blocks) for line in block for run in line}
    extents = [_extent([run for line in block for run in line]) for block in blocks]
    labels: dict[int, list[int | None]] = defaultdict(list)
    broken: set[int | None] = set()
    for label, value in (pair for row in rows for pair in itertools.pairwise(row)):
        left, right = block_of.get(label), block_of.get(value)
        if left == right:
            continue
        is_within = left is not None and value.left < extents[left].right
        if is_within or value.is_figure or label.text.endswith((":", *TICKS)):
            if right is None:
                broken.add(left)
            else:
                labels[right].append(left)
    for number, own in labels.items():
        if 2 * len(own) >= len(blocks[number]):
            broken.update(own, [number])
    return [block for number, block in enumerate(blocks) if number not in broken]


def _extent(runs: list[Run]) -> Run:
    first = runs[0]
    return Run(first.angle, min(run.left for run in runs), max(run.right for run in runs), first.baseline, first.em)


def _are_stacked(one: Run, other: Run) -> bool:
    return abs(one.baseline - other.baseline) < LINE_SPACING * max(one.em, other.em) and _gap(one, other) < 0


def _gap(one: Run, other: Run) -> float:
    return max(one.left - other.right, other.left - one.right)


def _characters(line: _Line) -> Iterator[Character]:
    letters = [character for run in line for character, _ in run.characters if character.isalpha()] * (len(line) > 1)
    line = sorted(line, key=lambda run: run.left, reverse=2 * sum(map(is_right_to_left, letters)) > len(letters))
    yield from line[0].characters
    for before, run in itertools.pairwise(line):
        gap = _gap(before, run) / max(before.em, run.em)
        if abs(gap) > WORD_GAP:
            yield " " if 0 < gap <= COLUMN_GAP else "\t", NO_BOX
        yield from run.characters
