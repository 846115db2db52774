"""A scanner that tracks the position in a regex or grammar being parsed, and reports syntax errors there."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from ....params.structured import ConstraintError
from ..limits import MAX_GROUP_NESTING, MAX_REPEAT

_COUNTS = re.compile(r"\{(?:(\d+)|(\d*),(\d*))\}", re.ASCII)
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Scanner:
    def __init__(self, source: str, name: str) -> None:
        self.source = source
        self.name = name
        self.position = 0
        self._depth = 0

    def peek(self) -> str:
        return self.source[self.position : self.position + 1]

    def next(self) -> str:
        character = self.peek() or self.fail("it ends too soon")
        self.position += 1
        return character

    def take(self, literal: str) -> bool:
        found = self.source.startswith(literal, self.position)
        self.position += found * len(literal)
        return found

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.source, self.position):
            self.position = found.end()
        return found

    def quantifier(self, counts: re.Pattern[str] = _COUNTS) -> tuple[int, int | None] | None:
        if self.peek() in _SIGNS:
            return _SIGNS[self.next()]
        if not (found := self.match(counts)):
            return None
        if any(digits and float(digits) > MAX_REPEAT for digits in found.groups()):
            self.fail(f"a repeat count is over {MAX_REPEAT:,}", found.start())
        low, high = int(found[1] or found[2] or 0), found[1] or found[3]
        if high and int(high) < low:
            self.fail("a repeat's maximum is below its minimum", found.start())
        return low, int(high) if high else None

    @contextmanager
    def group(self, opened_at: int) -> Iterator[None]:
        """Wrap the parsing of a group: check the nesting depth before it, and consume the closing parenthesis after."""
        self._depth += 1
        if self._depth > MAX_GROUP_NESTING:
            self.fail(f"groups nest more than {MAX_GROUP_NESTING} deep", opened_at)
        yield
        self._depth -= 1
        if not self.take(")"):
            self.fail("a group is never closed", opened_at)

    def fail(self, problem: str, position: int | None = None) -> NoReturn:
        at = self.position if position is None else position
        line, column = self.source.count("\n", 0, at) + 1, at - self.source.rfind("\n", 0, at)
        place = f"line {line}, column {column}" if "\n" in self.source else f"position {at}"
        raise ConstraintError(f"{self.name}: {problem}, at {place} near {self.source[max(0, at - 10) : at + 20]!r}")
