"""The driver's cache of compiled grammars. Each is compiled once, and large ones are kept in Ray's object store."""

import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import ray

from ...params import wire

ENTRY_BYTES = 1024  # The overhead of an entry, here and in Ray, so that tiny grammars and errors count too.
INLINE_BYTES = 16 * 1024  # For a smaller grammar, the object store costs more than a copy in the message.
FREE_RETRIES = 2
BACKOFF_SECONDS = 60


class TransientFailure(wire.Compiled):
    """A compilation that timed out or crashed its compilers.

    A busy machine may be the cause, so it is retried later.
    """


@dataclass(slots=True, eq=False)
class Mask:
    key: str
    grammar: "bytes | ray.ObjectRef[bytes] | None" = None
    error: str | None = None
    nbytes: int = 0
    users: int = 0
    transient_failures: int = 0
    retry_at: float | None = None
    """The monotonic time at which a transient error expires, and the constraint may be compiled again."""

    @property
    def is_compiling(self) -> bool:
        return self.grammar is None and self.error is None


class MaskCache:
    """Caches compiled grammars: all that open requests use, and recently used ones up to `limit` bytes."""

    def __init__(self, limit: int, notify: Callable[[wire.Notice], None]) -> None:
        self._limit = limit
        self._notify = notify
        self._masks: dict[str, Mask] = {}
        self._unused: OrderedDict[str, Mask] = OrderedDict()
        self.nbytes = 0
        self.compiled = 0

    def __len__(self) -> int:
        return len(self._masks)

    def should_compile(self, key: str) -> bool:
        """Tell whether the constraint is new or its error has expired.

        If so, the caller must have it compiled. An expired error is cleared by this call.
        """
        if (mask := self._masks.get(key)) is None:
            return True
        if mask.retry_at is None or time.monotonic() < mask.retry_at:
            return False
        self.nbytes -= mask.nbytes
        self._unused.pop(key, None)
        mask.error, mask.retry_at, mask.nbytes = None, None, 0
        return True

    def acquire(self, key: str) -> Mask:
        mask = self._masks.get(key) or self._masks.setdefault(key, Mask(key))
        mask.users += 1
        self._unused.pop(key, None)
        return mask

    def release(self, mask: Mask) -> None:
        mask.users -= 1
        self._retire_if_unused(mask)

    def forget_if_unused(self, key: str) -> bool:
        """Drop the entry of a queued compilation if no request needs it any more, and tell whether it was dropped."""
        if self._masks[key].users:
            return False
        del self._masks[key]
        return True

    def store(self, key: str, compiled: wire.Compiled) -> None:
        mask = self._masks[key]
        mask.error = compiled.error
        if isinstance(compiled, TransientFailure):
            # Back off exponentially, or a schema that never compiles would cost each batch a full deadline.
            repeats = mask.transient_failures - FREE_RETRIES
            mask.retry_at = time.monotonic() + (BACKOFF_SECONDS * 2**repeats if repeats >= 0 else 0)
            mask.transient_failures += 1
        if compiled.error is None:
            # The driver owns the stored object, so that it outlives the compiler actor.
            mask.grammar = compiled.grammar if len(compiled.grammar) < INLINE_BYTES else ray.put(compiled.grammar)
            self.compiled += 1
        for warning in compiled.warnings:
            self._notify((logging.WARNING, warning))
        if compiled.unenforced:
            message = f"masks cannot enforce {compiled.unenforced}; finished answers are checked instead"
            self._notify((logging.WARNING, message))
        mask.nbytes = ENTRY_BYTES + len(compiled.grammar) + len(compiled.error or "")
        self.nbytes += mask.nbytes
        self._retire_if_unused(mask)

    def _retire_if_unused(self, mask: Mask) -> None:
        if not mask.users and not mask.is_compiling:
            self._unused[mask.key] = mask
        while self.nbytes > self._limit and self._unused:
            key, oldest = self._unused.popitem(last=False)
            del self._masks[key]
            self.nbytes -= oldest.nbytes
