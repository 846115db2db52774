"""Compiles an expression into a deterministic finite automaton (DFA) over bytes, with outlines-core."""

from itertools import chain
from typing import NamedTuple

import numpy as np
import outlines_core
from numpy.typing import NDArray

from .language.derivatives import Derivatives, character_cuts
from .language.expressions import Characters, Expression, Text, reachable
from .language.writers import write_regex

DEAD, START = 0, 1
_MAX_SKETCH_STATES = 4_000


class Automaton(NamedTuple):
    byte_classes: NDArray[np.uint8]
    """The column of `transitions` for each byte."""
    transitions: NDArray[np.int32]
    accepting: NDArray[np.bool_]


def has_small_dfa(texts: Expression) -> bool:
    """Estimate whether the expression's DFA is small enough to build.

    Some short regexes have millions of states, and outlines-core sets no limit.
    """
    derivatives = Derivatives(sketched=True)
    seen, pending = {texts}, [texts]
    while pending and len(seen) <= _MAX_SKETCH_STATES:
        for _, rest in derivatives.moves(pending.pop()):
            if rest not in seen:
                seen.add(rest)
                pending.append(rest)
    return not pending


def build_automaton(texts: Expression) -> Automaton:
    cuts = _byte_cuts(texts)
    end = len(cuts)
    alphabet = outlines_core.Vocabulary(end, {bytes([byte]): [column] for column, byte in enumerate(cuts)})
    # Without the end anchor the leftmost match wins, and "art|artist" never reaches "artist". outlines-core refuses an
    # anchor that can match first, so the regex starts with a zero byte, which is skipped below.
    index = outlines_core.Index(rf"\x00(?:{write_regex(texts)})$", alphabet)
    moves = index.get_transitions()
    start = moves.pop(index.get_initial_state())[0]

    names = [start, *sorted(moves.keys() - {start})]
    numbers = np.zeros(max(names) + 1, np.int32)
    numbers[names] = np.arange(START, START + len(names))
    sources = np.repeat(numbers[list(moves)], [len(row) for row in moves.values()])
    columns = np.fromiter(chain.from_iterable(moves.values()), np.int32)
    targets = np.fromiter(chain.from_iterable(row.values() for row in moves.values()), np.int32)
    transitions = np.zeros((START + len(names), end + 1), np.int32)
    transitions[sources, columns] = numbers[targets]

    byte_classes = (np.searchsorted(cuts, np.arange(256), side="right") - 1).astype(np.uint8)
    return Automaton(byte_classes, np.ascontiguousarray(transitions[:, :end]), transitions[:, end] != DEAD)


def _byte_cuts(texts: Expression) -> list[int]:
    """Split the byte values into ranges that the expression treats alike, and return the first byte of each."""
    cuts = {0}
    for part in reachable(texts):
        if isinstance(part, Text):
            cuts.update(byte + past for byte in set(part.value) for past in (0, 1))
        elif isinstance(part, Characters):
            cuts.update(character_cuts(part.ranges))
    return sorted(cuts)
