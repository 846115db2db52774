"""Where to keep a recurrent state. Unlike keys and values, it serves only the prefix that ends exactly there."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice

from ....kernels.batch import BLOCK_SIZE
from .prefix_cache import Hit, common_length
from .sequence import Sequence

WORTH_A_SNAPSHOT = 32
"""The tokens that a snapshot must save, over all who will start from it."""
LOOKAHEAD = 512


def plan_snapshots(sequence: Sequence, hit: Hit, queue: Iterable[Sequence]) -> list[int]:
    """Ascending positions. The `queue` behind a sequence is sorted, so it shows where later prompts branch off."""
    branches = Counter([hit.matched])  # One that has branched off here before suggests more.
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
    """For a prompt whose followers are not known yet: the ends of its first blocks, then ever fewer, and its last."""
    blocks = length // BLOCK_SIZE
    return [count * BLOCK_SIZE for count in (3, *(2**power for power in range(20)), blocks) if count <= blocks]
