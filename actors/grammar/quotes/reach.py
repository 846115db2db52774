"""Finds how far a quote with a pattern can extend from each start, in one pass over the source.

Starts that have brought the pattern to the same state behave alike from then on, so they are merged into one group.
"""

from collections.abc import Callable, Sequence

from ..language.expressions import NOTHING, Expression

NO_END = -1


class _Groups:
    """A union-find over the starts of quotes, in which a group keeps the ends that it found before it was merged."""

    def __init__(self, starts: int) -> None:
        self._parents = list(range(starts))
        self.last_ends = [NO_END] * starts

    def merge(self, left: int, right: int) -> int:
        merged = self._parents[left] = self._parents[right] = len(self._parents)
        self._parents.append(merged)
        self.last_ends.append(NO_END)
        return merged

    def last_end(self, group: int) -> int:
        chain = []
        while self._parents[group] != group:
            chain.append(group)
            group = self._parents[group]
        end = NO_END
        for member in reversed(chain):
            end = self.last_ends[member] = max(end, self.last_ends[member])
            self._parents[member] = group
        return max(end, self.last_ends[group])


def farthest_ends(
    data: bytes,
    boundaries: Sequence[int],
    is_end: Sequence[int],
    limits: Sequence[int],
    pattern: Expression,
    step: Callable[[Expression, int], Expression],
) -> list[int]:
    """Return, for each boundary but the last, the farthest end up to its limit of a match of `pattern` from there.

    A boundary without a match gets NO_END. `limits` must ascend. `is_end` tells, by offset, where a quote may end.
    """
    groups, ends = _Groups(len(limits)), list[int]()
    live: dict[Expression, int] = {}
    for start in range(len(limits)):
        position, following = boundaries[start], boundaries[start + 1]
        live[pattern] = groups.merge(live[pattern], start) if pattern in live else start
        while len(ends) <= start and limits[len(ends)] < following:
            ends.append(groups.last_end(len(ends)))
        piece, before, live = data[position:following], live, {}
        for state, group in before.items():
            for byte in piece:
                if (state := step(state, byte)) is NOTHING:
                    break
            else:
                live[state] = groups.merge(live[state], group) if state in live else group
                if state.nullable and is_end[following]:
                    groups.last_ends[live[state]] = following
    return ends + [groups.last_end(start) for start in range(len(ends), len(limits))]
