"""One block of the cache, as a node in a tree of prefixes."""


class Block:
    __slots__ = ("children", "index", "siblings", "tokens", "users")

    def __init__(self, index: int) -> None:
        self.index = index
        self.users = 0
        self.tokens: list[int] = []
        """What others may reuse of it."""
        self.siblings: Branches | None = None
        self.children: Branches = []


Branches = list[Block]
"""The blocks that continue one prefix, sorted by their tokens. The best match is thus found by bisection."""
