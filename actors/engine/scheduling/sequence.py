"""What the scheduler runs."""

from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass, field

from .adapters import LoadedAdapter
from .block_pool import Block
from .images import PromptImages
from .prefix_cache import PrefixNode


@dataclass(slots=True)
class Allocation:
    """What a running sequence holds of the cache."""

    tables: dict[int, "array[int]"]
    """The block table of each kind that has one."""
    blocks: dict[int, list[Block]]
    """By kind, the blocks at the end of its table that the sequence has not passed."""
    nodes: list[PrefixNode]
    published: int
    """How many of its tokens other sequences can find in the tree."""
    admitted: int
    """How many tokens it had when it was admitted."""
    capacity: int = 0
    """How many tokens every table has room for."""
    state: Block | None = None
    """Its own recurrent state."""
    source: Block | None = None
    """Where the state after its computed tokens is: its own, a snapshot, or nowhere at the start."""
    snapshots: dict[int, Block] = field(default_factory=dict)
    """By position, those that it is going to take, and any that is its source."""
    origin: Block | None = None
    """The snapshot that it started from. It stays held, like the blocks of a prefix, for the next who starts there."""


class Sequence(ABC):
    """Known tokens, of which the first `computed` are in the cache. Each step closes some of that gap.

    So there is no prefill or decode phase: a prompt, a sampled token, forced tokens and a preemption all just
    leave a gap.
    """

    allocation: Allocation
    """Set while it runs."""

    def __init__(
        self,
        tokens: list[int],
        root: PrefixNode,
        images: PromptImages | None = None,
        adapter: LoadedAdapter | None = None,
    ) -> None:
        self.tokens = tokens
        """Those of an image are its identity, which is negative."""
        self.images = images
        self.adapter = adapter
        self.root = root
        """The tree of cached prefixes that it draws on and adds to."""
        self.computed = 0
        self.reused: int | None = None
        """How many tokens the cache held when it first ran."""
        self.active = True
        """False once it needs no more steps."""

    @property
    @abstractmethod
    def first_logit(self) -> int:
        """It needs the logits of every token from this position on."""

    @property
    def max_draft_tokens(self) -> int:
        """How far past its known tokens speculation may look."""
        return 0

    def logits_in(self, count: int) -> int:
        """How many of the next `count` tokens need logits."""
        return max(0, self.computed + count - self.first_logit)
