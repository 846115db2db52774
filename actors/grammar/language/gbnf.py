"""Parses a grammar in GBNF, llama.cpp's dialect of EBNF, into an expression."""

import re

from ....params.structured import ConstraintError
from ..limits import check_shortest_answer
from . import ranges
from .expressions import (
    ANY_CHARACTER,
    NOTHING,
    UNBOUNDED,
    Choice,
    Expression,
    Repeat,
    Rule,
    Sequence,
    characters,
    choice,
    repeat,
    sequence,
    shortest_lengths,
    text,
)
from .scanner import Scanner

_SPACE_OR_COMMENTS = re.compile(r"(?:\s|#.*)*+")
_DEFINITION = re.compile(r"([\w-]++)\s*::=")
_NAME = re.compile(r"[\w-]+")
_COUNTS = re.compile(r"\{ *(?:(\d+)|(\d*) *, *(\d*)) *\}", re.ASCII)
_HEX = re.compile(r"x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})")
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "v": "\v", "b": "\b", "a": "\a", "0": "\0"}
# A rule this deep in a chain of rules is not inlined, which keeps expressions shallow.
_INLINE_DEPTH = 20


def is_gbnf(source: str) -> bool:
    """Tell whether a grammar is GBNF and not Lark. Only its first definition counts, since a literal may hold `::=`."""
    scanner = Scanner(source, "grammar")
    scanner.match(_SPACE_OR_COMMENTS)
    return scanner.match(_DEFINITION) is not None


def read_gbnf(source: str) -> Expression:
    rules = _Parser(source).parse()
    if "root" not in rules:
        raise ConstraintError("grammar: there is no rule named root")
    lengths = shortest_lengths(rules.values())
    endless = {rule for rule, length in lengths.items() if length == UNBOUNDED}
    if rules["root"] in endless:
        names = ", ".join(name for name, rule in rules.items() if rule in endless)
        raise ConstraintError(f"grammar: no text can satisfy it, since these rules never end: {names:.200}")
    check_shortest_answer(lengths[rules["root"]])
    return _inline(rules["root"], endless)


class _Parser:
    def __init__(self, source: str) -> None:
        self._scanner = Scanner(source, "grammar")
        self._rules: dict[str, Rule] = {}
        self._first_uses: dict[str, int] = {}

    def parse(self) -> dict[str, Rule]:
        scanner, defined = self._scanner, set()
        while self._skip_space():
            definition = scanner.match(_DEFINITION) or scanner.fail("a rule should start here")
            if definition[1] in defined:
                scanner.fail(f"the rule {definition[1]} is defined twice", definition.start())
            defined.add(definition[1])
            rule = self._rules.setdefault(definition[1], Rule())
            rule.body = self._alternatives()
        for name, position in self._first_uses.items():
            if name not in defined:
                scanner.fail(f"the rule {name} is not defined", position)
        return self._rules

    def _skip_space(self) -> str:
        self._scanner.match(_SPACE_OR_COMMENTS)
        return self._scanner.peek()

    def _alternatives(self) -> Expression:
        options = [self._sequence()]
        while self._scanner.take("|"):
            options.append(self._sequence())
        return choice(options)

    def _sequence(self) -> Expression:
        scanner, parts = self._scanner, []
        while self._skip_space() not in ("", "|", ")") and not _DEFINITION.match(scanner.source, scanner.position):
            part = self._atom()
            while self._skip_space() and (bounds := scanner.quantifier(_COUNTS)):
                part = repeat(part, *bounds)
            parts.append(part)
        return sequence(*parts)

    def _atom(self) -> Expression:
        scanner, start = self._scanner, self._scanner.position
        if name := scanner.match(_NAME):
            self._first_uses.setdefault(name[0], start)
            return self._rules.setdefault(name[0], Rule())
        match scanner.next():
            case '"' | "'" as quote:
                letters = []
                while not scanner.take(quote):
                    letters.append(self._character(start))
                return text("".join(letters))
            case "[":
                return self._class(start)
            case ".":
                return ANY_CHARACTER
            case "(":
                with scanner.group(start):
                    return self._alternatives()
        return scanner.fail("a literal, class, group or rule should be here", start)

    def _class(self, start: int) -> Expression:
        scanner, spans = self._scanner, []
        negated = scanner.take("^")
        while not scanner.take("]"):
            low = high = self._character(start)
            if not scanner.source.startswith("-]", scanner.position) and scanner.take("-"):
                high = self._character(start)
            if low > high:
                scanner.fail("a range runs backwards", start)
            spans.append((ord(low), ord(high)))
        return characters(ranges.complement(ranges.union(spans)) if negated else ranges.union(spans))

    def _character(self, opened_at: int) -> str:
        scanner = self._scanner
        if not scanner.peek():
            scanner.fail("a literal or class is never closed", opened_at)
        if not scanner.take("\\"):
            return scanner.next()
        if found := scanner.match(_HEX):
            code = int("".join(found.groups("")), 16)
            return chr(code) if ranges.holds(ranges.EVERY_CHARACTER, code) else scanner.fail("no such character")
        letter = scanner.next()
        if letter.isalnum():
            return _CONTROLS.get(letter) or scanner.fail(f"\\{letter} is not a known escape")
        return letter


def _inline(root: Rule, endless: set[Rule]) -> Expression:
    """Inline all rules except recursive and deeply nested ones, so that most of the grammar can become lexemes."""
    done: dict[Expression, Expression] = dict.fromkeys(endless, NOTHING)
    kept: dict[Rule, Rule] = {}
    chain: list[Rule] = []
    postponed: list[Rule] = []

    def rewrite(part: Expression) -> Expression:
        if part in done:
            return done[part]
        match part:
            case Rule() if part in chain or len(chain) >= _INLINE_DEPTH:
                done[part] = kept[part] = Rule()
                postponed.extend([] if part in chain else [part])
            case Rule():
                done.setdefault(part, rewrite_body(part))
            case Sequence():
                done[part] = sequence(*map(rewrite, part.children))
            case Choice():
                done[part] = choice(map(rewrite, part.children))
            case Repeat():
                done[part] = repeat(rewrite(part.item), part.low, part.high)
        return done.get(part, part)

    def rewrite_body(rule: Rule) -> Expression:
        chain.append(rule)
        body = rewrite(rule.body)
        if chain.pop() in kept:
            kept[rule].body = body
        return body

    result = rewrite(root)
    while postponed:
        rewrite_body(postponed.pop())
    return result
