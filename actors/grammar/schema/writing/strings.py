"""Converts expressions for strings into expressions for their JSON form, with quotation marks and escapes."""

import json
from functools import lru_cache

from ...language import ranges
from ...language.expressions import (
    ANY_CHARACTER,
    NOTHING,
    Characters,
    Choice,
    Expression,
    Filter,
    Repeat,
    Sequence,
    Text,
    characters,
    choice,
    filtered,
    lexeme,
    repeat,
    sequence,
    text,
)
from ...language.regexes import read_regex
from ..reading.nodes import Count

_ESCAPED = ranges.union([(0, 0x1F), *ranges.of('"\\')])
_UNESCAPED = ranges.complement(_ESCAPED)
_QUOTE = text('"')
# A surrogate is allowed only in a pair, which counts as one character.
_ANY_SPELLING = read_regex(
    r'[^"\\\x00-\x1f]|\\(?:["\\/bfnrt]|u(?:[0-9A-CEFa-cef][0-9A-Fa-f]{3}'
    r"|[Dd](?:[0-7]|[89ABab][0-9A-Fa-f]{2}\\u[Dd][C-Fc-f])[0-9A-Fa-f]{2}))"
)
_SKETCH = read_regex(r'"[ !#-~]*"')


def literal(value: object) -> Expression:
    return text(json.dumps(value, ensure_ascii=False))


def with_length(strings: Expression, length: Count) -> Expression:
    """Restrict `strings` to a range of lengths. Avoid a `Filter` if possible, since the table tier cannot run one."""
    shortest, longest = _length_range(strings)
    if shortest >= length.low and (length.high is None or longest <= length.high):
        return strings
    if longest < length.low or (length.high is not None and shortest > length.high):
        return NOTHING
    if isinstance(strings, Repeat) and isinstance(strings.item, Characters):
        return repeat(strings.item, *(length & Count(strings.low, strings.high)))
    return filtered([strings, repeat(ANY_CHARACTER, *length)])


def quoted(strings: Expression) -> Expression:
    """Return the expression for `strings` as JSON string literals.

    Free text may use any escape. Other strings are escaped only as `json.dumps` would, so that filters stay exact.
    """
    if isinstance(strings, Repeat) and strings.item is ANY_CHARACTER:
        return lexeme(sequence(_QUOTE, repeat(_ANY_SPELLING, strings.low, strings.high), _QUOTE), _SKETCH)
    return lexeme(_in_quotes(strings))


def _in_quotes(strings: Expression) -> Expression:
    if isinstance(strings, Filter):  # llguidance is fastest when the filter is outermost.
        return filtered(map(_in_quotes, strings.required), [_in_quotes(strings.excluded)])
    return sequence(_QUOTE, escaped(strings), _QUOTE)


@lru_cache(maxsize=4096)
def escaped(strings: Expression) -> Expression:
    match strings:
        case Text(value=value):
            return text(json.dumps(value.decode(), ensure_ascii=False)[1:-1])
        case Characters():
            return _escape_characters(strings)
        case Sequence(children=parts):
            return sequence(*map(escaped, parts))
        case Repeat(item=item, low=low, high=high):
            return repeat(escaped(item), low, high)
        case Filter(required=required, excluded=excluded):
            return filtered(map(escaped, required), [escaped(excluded)])
    return choice(map(escaped, strings.children))


def _escape_characters(members: Characters) -> Expression:
    endings: dict[str, str] = {}
    for low, high in ranges.intersection(members.ranges, _ESCAPED):
        for code in range(low, high + 1):
            escape = json.dumps(chr(code))[1:-1]
            endings[escape[:-1]] = endings.get(escape[:-1], "") + escape[-1]
    escapes = [sequence(text(start), characters(ranges.of(ends))) for start, ends in endings.items()]
    return choice([characters(ranges.intersection(members.ranges, _UNESCAPED)), *escapes])


@lru_cache(maxsize=4096)
def _length_range(strings: Expression) -> tuple[float, float]:
    """Return a lower and an upper bound on the number of characters in `strings`."""
    match strings:
        case Text(value=value):
            return len(value.decode()), len(value.decode())
        case Characters():
            return 1, 1
        case Repeat(item=item, low=low, high=high):
            shortest, longest = _length_range(item)
            return low * shortest, longest and (high or float("inf")) * longest
    parts = [_length_range(part) for part in (strings.required if isinstance(strings, Filter) else strings.children)]
    lows, highs = [low for low, _ in parts], [high for _, high in parts]
    if isinstance(strings, Choice):
        return min(lows, default=0), max(highs, default=0)
    return (max(lows), min(highs)) if isinstance(strings, Filter) else (sum(lows), sum(highs))
