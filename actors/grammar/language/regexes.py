"""Converts regexes to expressions. Anchors and lookaheads become conditions on the text around them."""

import re
from typing import NamedTuple

import regex

from . import ranges
from .expressions import (
    ANY_CHARACTER,
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Expression,
    choice,
    either,
    filtered,
    repeat,
    sequence,
)
from .regex_syntax import Assertion, Compound, RegexParser, Syntax

_WORD_CHARACTERS = r"\p{L}\p{M}\p{N}\p{Pc}"
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)


class Pattern(NamedTuple):
    """A parsed JSON Schema `pattern`, which may match anywhere in a string."""

    strings: Expression
    exact: bool
    """False if `strings` also includes strings that the pattern does not match."""
    strict_source: str


class _Rest(NamedTuple):
    """The texts that may follow a position in a regex: when it is at the start of the text, and when it is later."""

    at_start: Expression
    later: Expression


def read_regex(source: str, name: str = "regex") -> Expression:
    """Parse a Python regex into the expression of the texts that `re.fullmatch` would match."""
    parser = RegexParser(source, name, ecma=False)
    texts = _resolve(parser.parse(), _Rest(EMPTY, EMPTY), parser).at_start
    for feature, position in parser.loosened:
        parser.scanner.fail(f"{feature} is not supported", position)
    return texts


def read_pattern(source: str, name: str) -> Pattern:
    parser = RegexParser(source, name, ecma=True)
    at_start, later = _resolve(parser.parse(), _Rest(ANY_TEXT, ANY_TEXT), parser)
    if at_start is later:
        strings = ANY_TEXT if later is ANY_TEXT else sequence(ANY_TEXT, later)
    else:
        strings = either(at_start, sequence(repeat(ANY_CHARACTER, 1), later))
    return Pattern(strings, not parser.loosened, parser.strict_source())


def with_unicode_words(source: str) -> str:
    r"""Rewrite a schema's pattern so that `\w` and `\W` cover every script, where ECMAScript has only ASCII."""

    def in_class(escape: re.Match[str]) -> str:
        if escape[0] != r"\W":
            return _WORD_CHARACTERS if escape[0] == r"\w" else escape[0]
        others = ranges.matching(regex.compile(f"[^{_WORD_CHARACTERS}]+"))  # ECMAScript's classes do not nest.
        return "".join(rf"\u{{{low:x}}}-\u{{{high:x}}}" for low, high in others)

    def rewritten(part: re.Match[str]) -> str:
        if part[0][0] == "[":
            return re.sub(r"\\.", in_class, part[0])
        return {r"\w": f"[{_WORD_CHARACTERS}]", r"\W": f"[^{_WORD_CHARACTERS}]"}.get(part[0], part[0])

    return _ESCAPE_OR_CLASS.sub(rewritten, source)


def _resolve(syntax: Syntax, rest: _Rest, parser: RegexParser) -> _Rest:
    """Return the texts that match `syntax` followed by `rest`, with the anchors and lookaheads of `syntax` applied."""
    match syntax:
        case Expression():
            if syntax.nullable and rest.later is ANY_TEXT:
                return rest
            later = sequence(syntax, rest.later)
            skips = syntax.nullable and rest.at_start is not rest.later
            return _Rest(either(later, rest.at_start) if skips else later, later)
        case Assertion(kind="^"):
            return _Rest(rest.at_start, NOTHING)
        case Assertion(kind="$"):
            return _Rest(*(filtered([EMPTY, texts]) for texts in rest))
        case Assertion():
            return _look_ahead(syntax, rest, parser)
        case Compound(kind="sequence"):
            for part in reversed(syntax.parts):
                rest = _resolve(part, rest, parser)
            return rest
        case Compound(kind="choice") | Compound(high=1):
            options = [_resolve(part, rest, parser) for part in syntax.parts] + [rest] * (syntax.low == 0)
            return _Rest(choice(option.at_start for option in options), choice(option.later for option in options))
    return _resolve(_without_assertions(syntax, parser), rest, parser)


def _look_ahead(assertion: Assertion, rest: _Rest, parser: RegexParser) -> _Rest:
    loosened_before = len(parser.loosened)
    ahead = _resolve(assertion.body, _Rest(ANY_TEXT, ANY_TEXT), parser)
    if assertion.kind == "=":
        return _Rest(filtered([rest.at_start, ahead.at_start]), filtered([rest.later, ahead.later]))
    # `_resolve` assumes that `at_start` includes all of `later`, and a negated ^ would break that.
    if len(parser.loosened) > loosened_before or ahead.at_start is not ahead.later:
        parser.loosened.append(("this lookahead", assertion.position))
        return rest
    return _Rest(*(filtered([texts], [ahead.later]) for texts in rest))


def _without_assertions(syntax: Syntax, parser: RegexParser) -> Expression:
    if isinstance(syntax, Expression):
        return syntax
    if isinstance(syntax, Assertion):
        parser.loosened.append(("an anchor or lookahead inside a repeat", syntax.position))
        return EMPTY
    parts = [_without_assertions(part, parser) for part in syntax.parts]
    return choice(parts) if syntax.kind == "choice" else repeat(sequence(*parts), syntax.low, syntax.high)
