"""Chooses the lexemes of a grammar so that llguidance's greedy lexer rejects no valid text.

The lexer never backtracks. With the lexemes "in" and "info", it reads "inform" as "info" and then fails, although "in"
"form" would match: "info" overruns "in". Single characters are always safe but slow, so only lexemes that can overrun
another are split.
"""

from collections import defaultdict
from functools import cache
from itertools import groupby

from .derivatives import Derivatives
from .expressions import (
    NOTHING,
    UNBOUNDED,
    Characters,
    Choice,
    Expression,
    Lexeme,
    Repeat,
    Rule,
    Sequence,
    Text,
    choice,
    either,
    lexeme,
    reachable,
    repeat,
    rules_of,
    sequence,
    text,
)

# Past these limits, a lexeme is assumed to overrun and is split.
_MAX_STEPS = 100_000
_MAX_PAIR_STATES = 500
_MAX_ROUNDS = 20


def with_safe_lexemes(root: Expression) -> Expression:
    derivatives = Derivatives()
    split: set[Expression] = set()
    for _ in range(_MAX_ROUNDS):
        lexed = _lex(root, split)
        if not (unsafe := _overrunning(lexed, derivatives)):
            return lexed
        split |= unsafe
    return _lex(root, None)


def _lex(root: Expression, split: set[Expression] | None) -> Expression:
    """Turn the largest rule-free subexpressions into lexemes, except those in `split`. With None, split them all."""
    rules = {rule: Rule() for rule in rules_of(root)}

    @cache
    def visit(part: Expression) -> Expression:
        if isinstance(part, Rule):
            return rules[part]
        regular = part.states < UNBOUNDED
        if regular and split is not None and part not in split:
            return lexeme(part)
        match part:
            case Text(value=value):
                return sequence(*map(text, value.decode()))
            case Sequence() if not regular:
                runs = groupby(part.children, lambda child: child.states < UNBOUNDED)
                return sequence(*(visit(item) for plain, run in runs for item in ([sequence(*run)] if plain else run)))
            case Sequence():
                return sequence(*map(visit, part.children))
            case Choice():
                return choice(map(visit, part.children))
            case Repeat():
                return repeat(visit(part.item), part.low, part.high)
        return part

    for rule, copy in rules.items():
        copy.body = visit(rule.body)
    return visit(root)


def _overrunning(root: Expression, derivatives: Derivatives) -> set[Expression]:
    """Return the lexemes that can continue past the end of a lexeme with a byte that could start the next lexeme."""
    followers = _Followers(root, derivatives)
    bodies = {leaf: leaf.body if isinstance(leaf, Lexeme) else leaf for leaf in followers.leaves}
    ending = [leaf for leaf in bodies if followers.after[leaf]]
    return {
        body
        for leaf, body in bodies.items()
        if not _is_one_character(body)
        and any(
            _overruns(body, bodies[other], followers.after[other], derivatives)
            for other in ending
            if followers.first[leaf] & followers.first[other]
        )
    }


def _is_one_character(body: Expression) -> bool:
    return isinstance(body, Characters) or (isinstance(body, Text) and len(body.value.decode()) <= 1)


def _overruns(long: Expression, short: Expression, next_bytes: int, derivatives: Derivatives) -> bool:
    pending = [(long, short)]
    seen: set[tuple[Expression, Expression]] = set()
    while pending:
        if len(seen) > _MAX_PAIR_STATES or len(derivatives) > _MAX_STEPS:
            return True
        pair = pending.pop()
        for run, _ in derivatives.moves(either(*pair)):
            long, short = (derivatives.after(part, bytes(run[:1])) for part in pair)
            if NOTHING not in (long, short) and (long, short) not in seen:
                if short.nullable and _first_bytes(long, derivatives) & next_bytes:
                    return True
                seen.add((long, short))
                pending.append((long, short))
    return False


def _first_bytes(part: Expression, derivatives: Derivatives) -> int:
    return sum((1 << run.stop) - (1 << run.start) for run, _ in derivatives.moves(part))


class _Followers:
    """The FIRST and FOLLOW sets of each subexpression of a grammar, as bit sets of bytes."""

    def __init__(self, root: Expression, derivatives: Derivatives) -> None:
        self.leaves: list[Expression] = []
        self.first: dict[Expression, int] = defaultdict(int)
        self.after: dict[Expression, int] = defaultdict(int)
        self._nullable: set[Expression] = set()
        inner = []
        for part in reachable(root, into_lexemes=False):
            if isinstance(part, Lexeme | Text | Characters):
                self.leaves.append(part)
                self.first[part] = _first_bytes(part, derivatives)
            else:
                inner.append(part)
            if part.nullable:
                self._nullable.add(part)
        before = None
        while before != (before := (len(self._nullable), sum(self.first.values()), sum(self.after.values()))):
            for part in (*reversed(inner), *inner):
                self._update(part)

    def _update(self, part: Expression) -> None:
        children = (part.body,) if isinstance(part, Rule) else part.children
        if (all if isinstance(part, Sequence) else any)(child in self._nullable for child in children):
            self._nullable.add(part)
        first, after = 0, self.after[part]
        if isinstance(part, Repeat) and part.high != 1:
            after |= self.first[part.item]
        for child in reversed(children):
            self.after[child] |= after
            if isinstance(part, Sequence):
                if child not in self._nullable:
                    first = after = 0
                after |= self.first[child]
            first |= self.first[child]
        self.first[part] |= first
