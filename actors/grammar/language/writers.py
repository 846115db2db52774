"""Writes an expression as a regex for outlines-core, or as a Lark grammar for llguidance."""

import json
from functools import lru_cache

from .expressions import NOTHING, Characters, Choice, Expression, Filter, Lexeme, Repeat, Rule, Sequence, Text

# Without this option, llguidance's masks allow only one tokenization of forced text.
LARK_OPTIONS = '\n%llguidance {"no_forcing": true}'
# A larger terminal is split into named terminals, since a single regex would repeat its shared subexpressions.
_INLINE_STATES = 2_000


def write_regex(expression: Expression) -> str:
    """Write an expression as a regex in the syntax of Rust's regex crate. Its `states` must be finite."""
    match expression:
        case Text(value=value):
            return "".join(_escape(ord(character)) for character in value.decode())
        case Characters(ranges=ranges):
            spans = (_escape(low) if low == high else f"{_escape(low)}-{_escape(high)}" for low, high in ranges)
            return f"[{''.join(spans)}]"
        case Choice(children=options):
            return f"(?:{'|'.join(map(write_regex, options))})"
        case Repeat():
            return f"(?:{write_regex(expression.item)}){_quantifier(expression)}"
    return "".join(map(write_regex, expression.children))


def write_lark(root: Expression) -> str:
    return _LarkWriter().write(root)


class _LarkWriter:
    def __init__(self) -> None:
        self._names: dict[tuple[Expression, bool], str] = {}
        self._undefined: list[tuple[Expression, bool]] = []

    def write(self, root: Expression) -> str:
        lines = [f"start: {self._mention(root, lexical=False)}"]
        while self._undefined:
            expression, lexical = self._undefined.pop()
            lines.append(f"{self._names[expression, lexical]}: {self._define(expression, lexical)}")
        return "\n".join(lines) + LARK_OPTIONS

    def _mention(self, expression: Expression, lexical: bool) -> str:
        if isinstance(expression, Text):
            return json.dumps(expression.value.decode())
        if isinstance(expression, Lexeme):
            return self._mention(expression.body, lexical=True)
        key = expression, lexical or isinstance(expression, Characters)
        if key not in self._names:
            self._names[key] = f"{'T' if key[1] else 'r'}{len(self._names)}"
            self._undefined.append(key)
        return self._names[key]

    def _define(self, expression: Expression, lexical: bool) -> str:
        if lexical and (expression.states <= _INLINE_STATES or isinstance(expression, Characters)):
            return f"/{_cached_regex(expression)}/"
        match expression:
            case Rule(body=body):
                return self._mention(body, lexical)
            case Repeat(item=item):
                return self._mention(item, lexical) + _quantifier(expression)
            case Filter(required=required, excluded=excluded):
                banned = [] if excluded is NOTHING else [f"~{self._mention(excluded, lexical)}"]
                return " & ".join([self._mention(part, lexical) for part in required] + banned)
        separator = " " if isinstance(expression, Sequence) else " | "
        return separator.join([self._mention(part, lexical) for part in expression.children])


# The regexes for strings, numbers and formats recur in many schemas.
_cached_regex = lru_cache(maxsize=256)(write_regex)


def _quantifier(repeat: Repeat) -> str:
    bounds = repeat.low, repeat.high
    return {(0, None): "*", (1, None): "+", (0, 1): "?"}.get(bounds, f"{{{repeat.low},{repeat.high or ''}}}")


def _escape(code: int) -> str:
    return chr(code) if code < 0x80 and chr(code).isalnum() else f"\\x{{{code:X}}}"
