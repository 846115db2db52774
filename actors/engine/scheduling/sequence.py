"""What the scheduler runs."""

from abc import ABC, abstractmethod
from array import array

from .block import Block, Branches


class Sequence(ABC):
    """Known tokens, of which the first `computed` are in the KV cache. Each step closes some of that gap.

    So there is no prefill or decode phase: a prompt, a sampled token, forced tokens and a preemption all just
    leave a gap.
    """

    def __init__(self, tokens: list[int], root: Branches) -> None:
        self.tokens = tokens
        self.root = root
        """The tree of cached prefixes that it draws on and adds to."""
        self.computed = 0
        self.published = 0
        """How many of its tokens other sequences can find in the tree."""
        self.reused: int | None = None
        """How many tokens the cache held when it first ran."""
        self.blocks: list[Block] = []
        self.block_table = array("i")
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
