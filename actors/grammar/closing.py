"""Finds a short way to complete an unfinished answer, for `finish_within_max_tokens`. Both tiers use it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from .cursor import Cursor
from .language import expressions
from .language.derivatives import Continuation, Derivatives, SearchTooLong
from .language.expressions import Characters, Choice, Expression, Filter, Lexeme, Repeat, Rule, Text, rules_of
from .limits import MAX_SHORTEST_ANSWER_BYTES
from .vocabulary import Vocabulary

# Caches are cleared at this many entries, to bound their memory.
MAX_REMEMBERED = 20_000


class Closer:
    """Finds a short valid ending for an unfinished answer.

    It takes the alternative with the fewest tokens at each choice, and encodes the ending in the fewest tokens.
    """

    def __init__(self, texts: Expression, vocabulary: Vocabulary) -> None:
        self.texts = texts
        self._vocabulary = vocabulary
        self._byte_ranks = _rank_bytes(vocabulary)
        self._derivatives = Derivatives()
        self._spell = lru_cache(maxsize=1024)(vocabulary.spell_shortest)
        self._endings: dict[Expression, bytes | None] = {}
        self._rule_endings: dict[Expression, bytes | None] = {}
        self._settle_rules(rules_of(texts))

    def after(self, rest: Expression, tokens: Sequence[int]) -> Expression:
        return self._derivatives.after(rest, self._vocabulary.join(tokens))

    def ending(self, rest: Expression) -> bytes | None:
        if len(self._derivatives) + len(self._endings) > MAX_REMEMBERED:
            self._derivatives, self._endings = Derivatives(), {}
        return self._ending(rest)

    def best(self, endings: Sequence[bytes | None]) -> bytes | None:
        found = [ending for ending in dict.fromkeys(endings) if ending is not None]
        return min(found, key=self._cost, default=None) if len(found) != 1 else found[0]

    def spell(self, ending: bytes | None) -> list[int] | None:
        tokens = None if ending is None else self._spell(ending)
        return tokens and tokens.copy()

    def spells_within(self, ending: bytes | None, budget: int) -> bool:
        return ending is None or len(ending) <= budget or len(self._spell(ending) or ()) <= budget

    def _settle_rules(self, rules: list[Rule]) -> None:
        """Compute each rule's shortest ending. Rules refer to each other, so this iterates to a fixed point."""
        improved = True
        while improved:
            improved, self._endings = False, {}
            for rule in reversed(rules):
                known = self._rule_endings.get(rule)
                if (best := self.best([known, self._ending(rule.body)])) != known:
                    self._rule_endings[rule], improved = best, True

    def _ending(self, rest: Expression) -> bytes | None:
        if rest.nullable:
            return b""
        endings = self._endings  # Another thread may replace the cache meanwhile.
        if rest not in endings:
            endings[rest] = self._find_ending(rest)
        return endings[rest]

    def _find_ending(self, rest: Expression) -> bytes | None:
        if rest.min_bytes > MAX_SHORTEST_ANSWER_BYTES:
            return None
        match rest:
            case Text(value=value):
                return value
            case expressions.Sequence(children=parts):
                endings = [self._ending(part) for part in parts]
                return None if None in endings else b"".join(filter(None, endings))
            case Choice(children=options):
                return self.best([self._ending(option) for option in options])
            case Repeat(item=item, low=low):
                ending = self._ending(item)
                return ending and ending * low
            case Lexeme(body=body):
                return self._ending(body)
            case Characters() | Continuation() | Filter():
                with suppress(SearchTooLong):
                    return self._derivatives.search(rest, self._byte_ranks)
        return self._rule_endings.get(rest)

    def _cost(self, ending: bytes) -> tuple[float, int]:
        tokens = self._spell(ending)
        return expressions.UNBOUNDED if tokens is None else len(tokens), len(ending)


class ClosingCursor(Cursor):
    """The base of both tiers' cursors, which finds closing tokens with a `Closer`. Without one it finds none."""

    def __init__(self, closer: Closer | None) -> None:
        self._closer = closer
        self._rest = closer.texts if closer else expressions.NOTHING

    def closing_tokens(self) -> list[int] | None:
        return self._closer.spell(self._closer.ending(self._rest)) if self._closer else None

    def can_close_after(self, tokens: Sequence[int], budget: int) -> bool:
        closer = self._closer
        return not closer or closer.spells_within(closer.ending(closer.after(self._rest, tokens)), budget)

    def _follow(self, tokens: Sequence[int]) -> None:
        if self._closer:
            self._rest = self._closer.after(self._rest, tokens)


def _rank_bytes(vocabulary: Vocabulary) -> list[int]:
    """Rank each byte as filler for required text, lowest first.

    The best filler is a visible byte that a single token repeats many times.
    """

    def rank(byte: int) -> int:
        run = 0
        while vocabulary.begins_token(bytes([byte]) * (run + 1)):
            run += 1
        return 1 if run == 0 else -run if byte > 0x20 else 0

    return [rank(byte) for byte in range(256)]
