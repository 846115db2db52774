"""Expressions that stand for sets of texts. Every kind of constraint except a Lark grammar is translated into one.

Build them with the lower-case functions, which simplify and intern them: equal expressions are the same object, and an
expression that obviously matches no text is `NOTHING`.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar, cast
from weakref import WeakValueDictionary

from .ranges import EVERY_CHARACTER, Ranges

UNBOUNDED = float("inf")
# Nested repeats multiply sizes. They are capped here so as not to overflow to infinity, which means UNBOUNDED.
_HUGE = 1e100


class Expression:
    children: tuple["Expression", ...] = ()
    nullable = False
    """Whether the expression matches the empty text."""
    min_bytes: float = 0
    """A lower bound on the length in bytes of any text that the expression matches."""
    states: float = 1
    """The approximate number of states of the expression's automaton. Infinite if no plain regex can express it."""


class Text(Expression):
    def __init__(self, value: bytes) -> None:
        self.value = value
        self.nullable = not value
        self.min_bytes = self.states = len(value)


class Characters(Expression):
    """Matches any one character in `ranges`."""

    def __init__(self, ranges: Ranges) -> None:
        self.ranges = ranges
        self.min_bytes = len(chr(ranges[0][0]).encode())
        wide_ranges = sum(high > 0x7F for _, high in ranges)
        self.states = 7 + wide_ranges // 2 if wide_ranges else 1


class Sequence(Expression):
    def __init__(self, parts: tuple[Expression, ...]) -> None:
        self.children = parts
        self.nullable = all(part.nullable for part in parts)
        self.min_bytes = sum(part.min_bytes for part in parts)
        self.states = sum(part.states for part in parts)


class Choice(Expression):
    def __init__(self, options: tuple[Expression, ...]) -> None:
        self.children = options
        self.nullable = any(option.nullable for option in options)
        self.min_bytes = min((option.min_bytes for option in options), default=UNBOUNDED)
        self.states = sum(option.states for option in options)


class Repeat(Expression):
    def __init__(self, item: Expression, low: int, high: int | None) -> None:
        self.item, self.low, self.high = item, low, high
        self.children = (item,)
        self.nullable = low == 0
        self.min_bytes = min(low * item.min_bytes, _HUGE)
        self.states = min(item.states * (high or low + 1), max(item.states, _HUGE))


class Filter(Expression):
    """Matches the texts that match all of `required` and do not match `excluded`."""

    def __init__(self, required: tuple[Expression, ...], excluded: Expression) -> None:
        self.required, self.excluded = required, excluded
        self.children = (*required, excluded)
        self.nullable = all(part.nullable for part in required) and not excluded.nullable
        self.min_bytes = max(part.min_bytes for part in required)
        self.states = UNBOUNDED


class Lexeme(Expression):
    """A subexpression without rules, which llguidance's greedy lexer can safely match as a single terminal."""

    def __init__(self, body: Expression, sketch: Expression) -> None:
        self.body = body
        self.sketch = sketch
        """A smaller stand-in for the body, used to estimate DFA size. It overlaps other lexemes as the body does."""
        self.children = (body,)
        self.nullable, self.min_bytes, self.states = body.nullable, body.min_bytes, body.states


class Rule(Expression):
    """A grammar rule, whose body is set after it is created, so that expressions can be recursive."""

    states = UNBOUNDED

    def __init__(self) -> None:
        self.body: Expression = NOTHING


_E = TypeVar("_E", bound=Expression)
# Keys hold the children's ids, not the children: with a recursive rule, a key would keep its own value alive.
_interned: WeakValueDictionary[Hashable, Expression] = WeakValueDictionary()


def _intern(kind: Callable[..., _E], key: Hashable, *fields: object) -> _E:
    found = _interned.get((kind, key))
    if found is None:
        found = _interned[kind, key] = kind(*fields)
    return cast(_E, found)


def text(value: str | bytes) -> Expression:
    encoded = value.encode() if isinstance(value, str) else value
    return _intern(Text, encoded, encoded)


def characters(ranges: Ranges) -> Expression:
    return _intern(Characters, ranges, ranges) if ranges else NOTHING


def sequence(*parts: Expression) -> Expression:
    if NOTHING in parts:
        return NOTHING
    parts = tuple([part for part in parts if part is not EMPTY])
    if len(parts) <= 1:
        return parts[0] if parts else EMPTY
    return _intern(Sequence, tuple(map(id, parts)), parts)


def choice(options: Iterable[Expression]) -> Expression:
    flat = tuple({leaf: None for option in options for leaf in _options(option)})
    if len(flat) <= 1:
        return flat[0] if flat else NOTHING
    return _intern(Choice, tuple(map(id, flat)), flat)


def either(*options: Expression) -> Expression:
    return choice(options)


def repeat(item: Expression, low: int = 0, high: int | None = None) -> Expression:
    if high is not None and high < low:
        return NOTHING
    if item is NOTHING:
        return NOTHING if low else EMPTY
    if item is EMPTY or high == 0:
        return EMPTY
    if item.nullable:
        low = 0
    if high == 1 and (low == 1 or item.nullable):
        return item
    return _intern(Repeat, (id(item), low, high), item, low, high)


def optional(item: Expression) -> Expression:
    return repeat(item, 0, 1)


def filtered(required: Iterable[Expression], excluded: Iterable[Expression] = ()) -> Expression:
    parts = tuple(dict.fromkeys(part for part in required if part is not ANY_TEXT)) or (ANY_TEXT,)
    banned = choice(excluded)
    if NOTHING in parts or not {ANY_TEXT, *parts}.isdisjoint(_options(banned)):
        return NOTHING
    if EMPTY in parts:
        return EMPTY if all(part.nullable for part in parts) and not banned.nullable else NOTHING
    if len(parts) == 1 and banned is NOTHING:
        return parts[0]
    return _intern(Filter, (*map(id, parts), id(banned)), parts, banned)


def lexeme(body: Expression, sketch: Expression | None = None) -> Expression:
    if body is NOTHING or isinstance(body, Text):
        return body
    return _intern(Lexeme, id(body), body, sketch or body)


def reachable(root: Expression, *, into_lexemes: bool = True) -> list[Expression]:
    """Return `root` and each of its distinct subexpressions, including those in the bodies of rules."""
    found, pending = {root: None}, [root]
    while pending:
        part = pending.pop()
        if isinstance(part, Lexeme) and not into_lexemes:
            continue
        for child in (part.body,) if isinstance(part, Rule) else part.children:
            if child not in found:
                found[child] = None
                pending.append(child)
    return list(found)


def rules_of(root: Expression) -> list[Rule]:
    return [part for part in reachable(root, into_lexemes=False) if isinstance(part, Rule)]


def shortest_lengths(rules: Iterable[Rule]) -> dict[Rule, float]:
    """Return the length in bytes of each rule's shortest text, or infinity if its recursion never ends.

    A rule that is not in `rules` counts as empty.
    """
    lengths = dict.fromkeys(rules, UNBOUNDED)
    users: dict[Rule, set[Rule]] = defaultdict(set)

    def measure(part: Expression, user: Rule, known: dict[Expression, float]) -> float:
        if isinstance(part, Rule):
            users[part].add(user)
            return lengths.get(part, 0)
        if part.states < UNBOUNDED or part.nullable or isinstance(part, Lexeme | Filter):
            return part.min_bytes
        if part not in known:
            inner = [measure(child, user, known) for child in part.children]
            times = part.low if isinstance(part, Repeat) else 1
            known[part] = min(inner) if isinstance(part, Choice) else times * sum(inner)
        return known[part]

    pending = dict.fromkeys(lengths)
    while pending:
        rule, _ = pending.popitem()
        length = measure(rule.body, rule, {})
        if length < UNBOUNDED and (length := min(length, _HUGE)) < lengths[rule]:
            lengths[rule] = length
            pending.update(dict.fromkeys(users[rule]))
    return lengths


def endless_rules(rules: Iterable[Rule]) -> set[Rule]:
    return {rule for rule, length in shortest_lengths(rules).items() if length == UNBOUNDED}


def _options(expression: Expression) -> tuple[Expression, ...]:
    return expression.children if isinstance(expression, Choice) else (expression,)


NOTHING: Expression = Choice(())
EMPTY = text("")
ANY_CHARACTER = characters(EVERY_CHARACTER)
ANY_TEXT = repeat(ANY_CHARACTER)
