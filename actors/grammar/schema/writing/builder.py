"""The interface through which the builders of scalars, arrays and objects call back into the schema's translator."""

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
        """Return the expression for the JSON values that satisfy all of `nodes`.

        If a `needed` value is unsatisfiable, the error names its location instead of its parent's.
        """

    def quote(self, slot: Slot) -> Expression:
        """Return the placeholder that stands in the grammar for a quote with the requirements of `slot`."""

    def leave_unenforced(self, keyword: str, place: str) -> None: ...

    def is_empty(self, strings: Expression, place: str) -> bool:
        """Tell whether `strings` provably matches no text. A search that gives up counts as False."""
