"""The punctuation of arrays and objects, with the whitespace that a constraint allows around it."""

from typing import NamedTuple, Self

from .....params.structured import ConstraintError, StructuredOutputsParams
from ...language import ranges
from ...language.derivatives import Derivatives
from ...language.expressions import (
    EMPTY,
    NOTHING,
    Expression,
    characters,
    either,
    filtered,
    lexeme,
    repeat,
    sequence,
    text,
)
from ...language.regexes import read_regex

MAX_FREE_WHITESPACE = 32
_WHITESPACE = characters(ranges.of(" \t\n\r"))


class Separators(NamedTuple):
    gap: Expression
    comma: Expression
    colon: Expression

    @classmethod
    def of(cls, params: StructuredOutputsParams) -> Self:
        if params.whitespace_pattern is not None:
            gap = lexeme(_read_whitespace(params.whitespace_pattern))
        elif params.disable_any_whitespace is False:
            gap = lexeme(repeat(_WHITESPACE, 0, MAX_FREE_WHITESPACE))
        else:
            return cls(EMPTY, text(", "), text(": "))
        return cls(gap, sequence(gap, text(","), gap), sequence(gap, text(":"), gap))

    def enclose(self, brackets: str, content: Expression, may_be_empty: bool) -> Expression:
        inside = either(EMPTY if may_be_empty else NOTHING, sequence(content, self.gap))
        return sequence(text(brackets[0]), self.gap, inside, text(brackets[1]))

    def listed(self, item: Expression, low: int, high: int | None) -> Expression:
        """Build a comma-separated list of `item`, repeated from `low` (but at least once) to `high` times."""
        if high == 0:
            return NOTHING
        return sequence(item, repeat(sequence(self.comma, item), max(low - 1, 0), high and high - 1))


def _read_whitespace(source: str) -> Expression:
    r"""Parse `whitespace_pattern`, and restrict it to JSON's four whitespace characters, since `\s` matches more."""
    gap = read_regex(source, "whitespace_pattern")
    derivatives = Derivatives()
    if derivatives.proves_empty(filtered([gap], [repeat(_WHITESPACE)])):
        narrowed = gap
    else:
        narrowed = filtered([gap, repeat(_WHITESPACE)])
    if derivatives.proves_empty(narrowed) or not derivatives.proves_empty(filtered([gap], [read_regex(r"\s*")])):
        raise ConstraintError(f"whitespace_pattern must match whitespace and nothing else, got {source!r:.80}")
    return narrowed
