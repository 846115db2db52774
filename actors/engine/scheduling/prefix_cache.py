"""What requests need of the prefix cache."""

from .block import Block
from .block_pool import common_length

__all__ = ["PrefixNode", "common_length"]


class PrefixNode(list[Block]):
    """The root of a tree of prefixes."""

    def __bool__(self) -> bool:
        return True
