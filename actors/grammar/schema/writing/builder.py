"""What the writers of scalars, arrays and objects share while one schema is translated."""

from collections.abc import Iterable
from typing import Protocol

from ...language.derivatives import Derivatives
from ...language.expressions import Expression
from ...limits import Fuel
from ..logic.branches import Brancher
from ..reading.nodes import Node
from .separators import Separators
from .slots import Slot


class Builder(Protocol):
    separators: Separators
    close_objects: bool | None
    brancher: Brancher
    derivatives: Derivatives
    fuel: Fuel

    def value(self, nodes: Iterable[Node], *, needed: bool = False) -> Expression:
        """The JSON texts that meet all of `nodes`. If a `needed` value has none, it takes the blame for its parent."""

    def quote(self, slot: Slot) -> Expression:
        """The text that stands for the slot's quotes."""

    def leave_unenforced(self, keyword: str, place: str) -> None: ...

    def is_empty(self, strings: Expression, place: str) -> bool:
        """Whether a search shows that a filter lets nothing through."""
