"""Sequences, the units that the scheduler runs, and the cache blocks that they hold."""

from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass, field

from .adapters import LoadedAdapter
from .block_pool import Block
from .images import PromptImages
from .prefix_cache import PrefixNode


@dataclass(slots=True)
class Allocation:
    """The cache blocks and recurrent states that a running sequence holds."""

    tables: dict[int, "array[int]"]
    """The block table of each cache kind that is not recurrent."""
    blocks: dict[int, list[Block]]
    """For each cache kind, the blocks still held: the end of its table, without those that have left a window."""
    nodes: list[PrefixNode]
    published: int
    """How many of the sequence's tokens are in the prefix cache."""
    admitted: int
    """How many tokens the sequence had when it was admitted."""
    capacity: int = 0
    """How many tokens every table has room for."""
    state: Block | None = None
    """The block for the sequence's own recurrent state."""
    source: Block | None = None
    """The block with the recurrent state after the computed tokens: `state`, a snapshot, or None at the start."""
    snapshots: dict[int, Block] = field(default_factory=dict)
    """Blocks for snapshots of the recurrent state, by position: those yet to be taken, and any that is `source`."""
    origin: Block | None = None
    """The snapshot that the sequence started from. It stays held, like a prefix's blocks, for others to reuse."""


class Sequence(ABC):
    """A list of tokens, of which the first `computed` are in the KV cache. Each step computes some of the rest.

    There is no separate prefill or decode phase: a prompt, a sampled token, forced tokens and a preemption all just
    leave tokens to compute.
    """

    allocation: Allocation
    """The sequence's cache blocks. Set only while it is running."""

    def __init__(
        self,
        tokens: list[int],
        root: PrefixNode,
        images: PromptImages | None = None,
        adapter: LoadedAdapter | None = None,
    ) -> None:
        self.tokens = tokens
        """The token ids. An image's tokens are replaced by its identity, which is negative."""
        self.images = images
        self.adapter = adapter
        self.root = root
        """The root of the prefix cache tree that the sequence reads from and adds to."""
        self.computed = 0
        self.reused: int | None = None
        """How many tokens came from the prefix cache when the sequence first ran. None before that."""
        self.active = True
        """False once the sequence needs no more steps."""

    @property
    @abstractmethod
    def first_logit(self) -> int:
        """The first position whose logits the sequence needs. It needs those of all later positions too."""

    @property
    def max_draft_tokens(self) -> int:
        """The most tokens that speculative decoding may propose after the known ones."""
        return 0

    def logits_in(self, count: int) -> int:
        """Return how many of the next `count` tokens need logits."""
        return max(0, self.computed + count - self.first_logit)
