"""Checks a user's Lark grammar for faults that llguidance accepts. The grammar itself goes to llguidance unchanged."""

import re
from collections import defaultdict
from contextlib import suppress

from ....params.structured import ConstraintError
from ..limits import check_shortest_answer
from .expressions import (
    ANY_CHARACTER,
    UNBOUNDED,
    Expression,
    Rule,
    choice,
    optional,
    repeat,
    sequence,
    shortest_lengths,
)
from .regexes import read_regex
from .scanner import Scanner

_SPACE_OR_COMMENTS = re.compile(r"(?:\s|#.*|//.*)*+")
_DEFINITION = re.compile(r"[?!]?([\w-]++)(?:\.-?\d+)?(?:\[[^\]\n]*\])? *(?:::_ *)?:(?!:)")
_STATEMENT = re.compile(r"%(?:ignore|import|declare|llguidance)\b")
_LITERAL = re.compile(r'"(?:\\.|[^"\\])*+"[a-z]*|/(?:\\.|[^/\\])++/[a-z]*', re.DOTALL)
_NAME = re.compile(r"[\w-]+")
_COUNT = re.compile(r"[?*]|(\+)|\{ *(\d*)[ \d,]*\}|~ *(\d+)(?: *\.\. *\d+)?")


def check_lark_ends(source: str) -> None:
    """Refuse a well-formed grammar that names special tokens, or has a rule that never ends or is far too long."""
    outline = _Outline(source)
    outline.read()
    lengths = shortest_lengths(outline.rules[name] for name in outline.definitions)
    for name, position in outline.definitions.items():
        if lengths[outline.rules[name]] == UNBOUNDED:
            outline.scanner.fail(f"no text can satisfy the rule {name}, which never ends", position)
        check_shortest_answer(lengths[outline.rules[name]])


class _Outline:
    """A rough Lark parser that finds which rules depend on which, and treats everything else as a terminal."""

    def __init__(self, source: str) -> None:
        self.scanner = Scanner(source, "grammar")
        self.rules: dict[str, Rule] = defaultdict(Rule)
        self.definitions: dict[str, int] = {}

    def read(self) -> None:
        while self._skip_space():
            if definition := self.scanner.match(_DEFINITION):
                self.definitions[definition[1]] = definition.start()
                self.rules[definition[1]].body = self._alternatives()
            else:
                self.scanner.match(_STATEMENT)
                self._atom()

    def _skip_space(self) -> str:
        self.scanner.match(_SPACE_OR_COMMENTS)
        return self.scanner.peek()

    def _alternatives(self) -> Expression:
        scanner = self.scanner
        options: list[list[Expression]] = [[]]
        while self._skip_space() not in ("", ")", "]") and not self._at_statement():
            if scanner.take("|"):
                options.append([])
            elif options[-1] and (count := scanner.match(_COUNT)):
                options[-1][-1] = repeat(options[-1][-1], 1 if count[1] else int(count[2] or count[3] or 0))
            else:
                options[-1].append(self._atom())
        return choice(sequence(*parts) for parts in options)

    def _at_statement(self) -> bool:
        source, position = self.scanner.source, self.scanner.position
        return bool(_DEFINITION.match(source, position) or _STATEMENT.match(source, position))

    def _atom(self) -> Expression:
        scanner = self.scanner
        self._skip_space()
        if name := scanner.match(_NAME):
            return self.rules[name[0]]
        if literal := scanner.match(_LITERAL):
            if literal[0].startswith("/") and literal[0].endswith("/"):
                with suppress(ConstraintError):  # llguidance has accepted it, and knows syntax that Python does not.
                    return read_regex(f"(?a){literal[0][1:-1]}")
            return ANY_CHARACTER
        match scanner.next():
            case "(" | "[" as bracket:
                inside = self._alternatives()
                scanner.next()
                return inside if bracket == "(" else optional(inside)
            case "{":  # Inline JSON, or a nested grammar.
                while self._skip_space() and not scanner.take("}"):
                    self._atom()
            case "<":
                scanner.fail("an answer cannot hold a special token", scanner.position - 1)
        return ANY_CHARACTER
