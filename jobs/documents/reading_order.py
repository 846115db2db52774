"""Puts the runs of text on a PDF page into reading order.

Programs draw the parts of a page in any order, so the parts are sorted from the top. Those that stand side by side,
such as columns, cells and addresses, keep the order in which they were drawn, since rows would mix them. The exception
is a value that was drawn apart from its label, which joins the label's line.
"""

import bisect
import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from .layout import LINE_BREAK, NO_BOX
from .notation import TICKS

# Distances are in ems, so in multiples of the font's size.
COLUMN_GAP = 1.0
ROW_HEIGHT = 0.45
LINE_SPACING = 1.8
CELL_HEIGHT = 8
LINE_HEIGHT = 0.8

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
    is_answer: bool = False
    """Whether it stands in a field of a form."""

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

    def is_near(self, other: "Run") -> bool:
        """Return whether another run is at most a line higher or lower."""
        return abs(self.baseline - other.baseline) < LINE_SPACING * self.em

    def gap_to(self, other: "Run") -> float:
        """Return the horizontal distance to another run, which is negative if they overlap."""
        return max(self.left - other.right, other.left - self.right)


_Line = list[Run]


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
            lines += _from_the_top(_with_values(_turned_downward(_drawn_lines(own))))
    return [each for line in lines for each in (("\n", LINE_BREAK), *_characters(line))][1:]


def is_right_to_left(character: str) -> bool:
    return unicodedata.bidirectional(character) in ("R", "AL")


def _without_overprints(runs: list[Run]) -> Iterator[Run]:
    """Skip a run that repeats an earlier one in nearly the same place, as fake bold and shadows do."""
    seen: set[tuple[str, int, int]] = set()
    for run in runs:
        text, x, y = run.text, round(run.left), round(run.baseline)
        if not any((text, x + right, y + down) in seen for right in (-1, 0, 1) for down in (-1, 0, 1)):
            seen.add((text, x, y))
            yield run


def _drawn_lines(runs: list[Run]) -> list[_Line]:
    lines: list[_Line] = []
    for run in runs:
        if lines and run.is_level_with(lines[-1][-1]):
            lines[-1].append(run)
        else:
            lines.append([run])
    return lines


def _turned_downward(lines: list[_Line]) -> list[_Line]:
    """Reverse each stack of lines that was drawn from the bottom up."""
    stacks: list[list[_Line]] = []
    for line in lines:
        below, own = _extent(stacks[-1][-1] if stacks else line), _extent(line)
        if own.baseline < below.baseline and own.is_near(below) and abs(own.left - below.left) < own.em:
            stacks[-1].append(line)
        else:
            stacks.append([line])
    return [line for stack in stacks for line in reversed(stack)]


def _with_values(lines: list[_Line]) -> list[_Line]:
    """Join the line of each value with that of its label, in the place of the one that was drawn first."""
    place = {run: number for number, line in enumerate(lines) for run in line}
    pairs = (pair for row in _rows(list(place)) for pair in itertools.pairwise(row))
    label_of = {value: label for label, value in pairs if place[label] != place[value]}
    values = {run for run, label in label_of.items() if run.is_figure or label.text.endswith(":")}
    extents, joined = list(map(_extent, lines)), list(range(len(lines)))

    def first(number: int) -> int:
        while joined[number] != number:
            number = joined[number]
        return number

    for column in _columns(extents):
        count = sum(not values.isdisjoint(lines[number]) for number in column)
        is_of_values = count > 1 and 2 * count >= len(column)
        for run in (run for number in column for run in lines[number] if run in label_of):
            label, own = label_of[run], place[run]
            is_in_block = any(other in column and run.is_near(extents[other]) for other in (own - 1, own + 1))
            is_loose = not is_in_block and (run in values or (len(column) == 1 and run.em < 2 * label.em))
            is_stray = is_loose and not _follows_in_its_row(extents, place[label], own)
            if is_of_values or is_stray or run.is_answer or label.text in TICKS.values():
                earlier, later = sorted((first(place[label]), first(own)))
                joined[later] = earlier
    merged: dict[int, _Line] = defaultdict(list)
    for number, line in enumerate(lines):
        merged[first(number)] += line
    return list(merged.values())


def _follows_in_its_row(extents: list[Run], label: int, value: int) -> bool:
    """Return whether the line `value` was drawn in its turn as a cell of a table's row, so that it needs no moving."""
    own, before = extents[value], extents[max(value - 1, 0)]
    if before.right <= own.left and own.is_near(before):  # On a scan that leans, it may be level with another label.
        return True
    between = (extents[number] for number in range(label, value))
    return label < value and all(
        each.right <= own.left and abs(each.baseline - own.baseline) < CELL_HEIGHT * own.em for each in between
    )


def _rows(runs: list[Run]) -> list[_Line]:
    rows: list[_Line] = []
    for run in sorted(runs, key=lambda run: run.baseline):
        if not rows or not run.is_level_with(rows[-1][0]):
            rows.append([])
        rows[-1].append(run)
    return [sorted(row, key=lambda run: run.left) for row in rows]


def _columns(extents: list[Run]) -> Iterator[range]:
    """Yield the numbers of each sequence of lines that were drawn one under another."""
    pairs = enumerate(itertools.pairwise(extents), 1)
    starts = [number for number, (last, own) in pairs if own.baseline < last.baseline or own.gap_to(last) > 0]
    return itertools.starmap(range, itertools.pairwise([0, *starts, len(extents)]))


def _from_the_top(lines: list[_Line]) -> list[_Line]:
    """Sort lines by height. Where the drawing goes back up and runs beside earlier lines, that band keeps its order."""
    heights = [line[0].baseline for line in lines]
    jumps = [number for number in range(1, len(lines)) if heights[number] < heights[number - 1]]
    drawn: list[float] = []
    bands: list[tuple[float, float]] = []
    for start, end in itertools.pairwise([0, *jumps, len(lines)]):
        reaches = [(line[0].baseline, LINE_HEIGHT * line[0].em) for line in lines[start:end]]
        if any(bisect.bisect(drawn, y - reach) < bisect.bisect(drawn, y + reach) for y, reach in reaches):
            bands.append((heights[start] - reaches[0][1], heights[start - 1] + reaches[0][1]))
        for height in heights[start:end]:
            bisect.insort(drawn, height)
    tops: list[float] = []
    bottoms: list[float] = []
    for top, bottom in sorted(bands):
        if not tops or top > bottoms[-1]:
            tops.append(top)
            bottoms.append(bottom)
        bottoms[-1] = max(bottoms[-1], bottom)

    def rank(line: _Line) -> float:
        band = bisect.bisect(tops, height := line[0].baseline) - 1
        return tops[band] if band >= 0 and height <= bottoms[band] else height

    return sorted(lines, key=rank)


def _extent(line: _Line) -> Run:
    first = line[0]
    return Run(first.angle, min(run.left for run in line), max(run.right for run in line), first.baseline, first.em)


def _characters(line: _Line) -> Iterator[Character]:
    if len(line) > 1:
        letters = [character for run in line for character, _ in run.characters if character.isalpha()]
        line = sorted(line, key=lambda run: run.left, reverse=2 * sum(map(is_right_to_left, letters)) > len(letters))
    yield from line[0].characters
    for before, run in itertools.pairwise(line):
        yield " " if abs(before.gap_to(run)) <= COLUMN_GAP * max(before.em, run.em) else "\t", NO_BOX
        yield from run.characters
