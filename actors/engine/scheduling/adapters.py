"""Which adapters run together, and which of the device's slots each one has."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from .prefix_cache import PrefixNode


@dataclass(eq=False)
class LoadedAdapter:
    """One adapter on the host, which all the requests that name its content share."""

    key: str
    factors: dict[str, Any]
    """By module."""
    root: PrefixNode
    """It changes every key and value, so it has a tree of prefixes to itself."""


class Adaptable(Protocol):
    adapter: LoadedAdapter | None


S = TypeVar("S", bound=Adaptable)


class AdapterLimit(Generic[S]):
    """At most `slots` adapters run at a time.

    Sequences whose adapter is running overtake one that waits for a slot, which keeps batches full. Once `patience`
    of them have, no more start, so the running ones end and a slot comes free. The base needs no slot.
    """

    def __init__(self, slots: int, patience: int) -> None:
        self._count, self._patience = slots, patience
        self._blocked: S | None = None
        self._overtakers = 0
        self._slots: OrderedDict[str, int] = OrderedDict()
        """By the adapter's key, with the one that ran last at the end."""

    def arrange(self, waiting: deque[S], running: Iterable[S]) -> bool:
        """Bring a sequence that may start to the head of the queue, if there is one."""
        if waiting[0].adapter is None:
            return True
        in_use = {sequence.adapter for sequence in running} - {None}
        if waiting[0].adapter in in_use or len(in_use) < self._count:
            return True
        if waiting[0] is not self._blocked:
            self._blocked, self._overtakers = waiting[0], 0
        allowed = {None, *in_use} if self._overtakers < self._patience else {None}
        for place, sequence in enumerate(waiting):
            if sequence.adapter in allowed:
                self._overtakers += sequence.adapter is not None
                del waiting[place]
                waiting.appendleft(sequence)
                return True
        return False

    def assign(self, adapters: Iterable[LoadedAdapter]) -> tuple[dict[str, int], list[LoadedAdapter]]:
        """The slots of a step's adapters by their keys, and the adapters that are not in their slots yet."""
        wanted = {adapter.key: adapter for adapter in adapters}
        for key in filter(self._slots.__contains__, wanted):
            self._slots.move_to_end(key)
        new = [adapter for key, adapter in wanted.items() if key not in self._slots]
        for adapter in new:
            is_full = len(self._slots) == self._count
            self._slots[adapter.key] = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
        return {key: self._slots[key] for key in wanted}, new
