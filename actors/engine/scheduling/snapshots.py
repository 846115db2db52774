"""Chooses where to snapshot a recurrent state for the prefix cache.

Unlike keys and values, a state serves only the prefix that ends exactly at its position.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from ....kernels.batch import BLOCK_SIZE
from .prefix_cache import Hit, common_length
from .sequence import Sequence

WORTH_A_SNAPSHOT = 32
"""A snapshot is taken only if it saves this many tokens, summed over the sequences that will start from it."""
LOOKAHEAD = 512


def plan_snapshots(sequence: Sequence, hit: Hit, queue: Iterable[Sequence]) -> list[int]:
    """Return the ascending positions at which to snapshot the sequence's recurrent state.

    The waiting `queue` is sorted, so it shows where later prompts branch off from this one.
    """
    branches = Counter([hit.matched])  # Where an earlier prompt branched off, more are likely to.
    shared, is_last = len(sequence.tokens), True
    for follower in islice(queue, LOOKAHEAD):
        is_last = False
        shared = common_length(sequence.tokens[:shared], follower.tokens[:shared])
        if shared <= hit.length + 1 or follower.root is not sequence.root:
            break
        branches[min(shared, follower.first_logit)] += 1
    positions, followers = [hit.length], branches.total()
    for position in sorted(branches):
        if (position - positions[-1]) * followers >= WORTH_A_SNAPSHOT:
            positions.append(position)
        followers -= branches[position]
    if is_last and sequence.reused is None:
        positions += _landmarks(sequence.first_logit)
    return sorted({position for position in positions if position > hit.length})


def _landmarks(length: int) -> list[int]:
    """Guess snapshot positions when no later prompt is known: block ends at growing intervals, and the last."""
    blocks = length // BLOCK_SIZE
    return [count * BLOCK_SIZE for count in (3, *(2**power for power in range(20)), blocks) if count <= blocks]
