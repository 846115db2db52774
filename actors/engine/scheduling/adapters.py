"""Limits how many LoRA adapters run in one batch, and assigns each a slot on the device."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from .prefix_cache import PrefixNode


@dataclass(eq=False)
class LoadedAdapter:
    """A LoRA adapter in host memory, shared by all requests whose adapter has the same content."""

    key: str
    factors: dict[str, Any]
    """The LoRA matrices, by module name."""
    root: PrefixNode
    """The adapter's own prefix cache tree. An adapter changes every key and value, so it cannot share the base's."""


class Adaptable(Protocol):
    adapter: LoadedAdapter | None


S = TypeVar("S", bound=Adaptable)


class AdapterLimit(Generic[S]):
    """Lets at most `slots` LoRA adapters run at a time.

    Sequences whose adapter is already running may overtake one that waits for a slot, which keeps batches full. After
    `patience` have overtaken, no more start, so the running ones finish and free a slot. The base model needs no slot.
    """

    def __init__(self, slots: int, patience: int) -> None:
        self._count, self._patience = slots, patience
        self._blocked: S | None = None
        self._overtakers = 0
        self._slots: OrderedDict[str, int] = OrderedDict()
        """The slot of each adapter key, least recently used first."""

    def arrange(self, waiting: deque[S], running: Iterable[S]) -> bool:
        """Move the first sequence that may start to the head of `waiting`. Return False if none may."""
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
        """Give a step's adapters slots. Return the slot of each adapter key, and the adapters that must be loaded."""
        wanted = {adapter.key: adapter for adapter in adapters}
        for key in filter(self._slots.__contains__, wanted):
            self._slots.move_to_end(key)
        new = [adapter for key, adapter in wanted.items() if key not in self._slots]
        for adapter in new:
            is_full = len(self._slots) == self._count
            self._slots[adapter.key] = self._slots.popitem(last=False)[1] if is_full else len(self._slots)
        return {key: self._slots[key] for key in wanted}, new
