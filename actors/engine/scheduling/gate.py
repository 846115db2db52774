"""Keeps the threads that prepare requests from taking the interpreter's lock while a GPU needs its next step."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """A step gives up that lock at every call into torch, and a busy thread then keeps it for milliseconds."""

    def __init__(self) -> None:
        self._is_open = threading.Event()
        self._is_open.set()

    def pass_through(self) -> None:
        self._is_open.wait()

    @contextmanager
    def held(self, *, is_open: bool) -> Iterator[None]:
        """On the engine's thread. Afterwards the gate is as it was."""
        was_open = self._is_open.is_set()
        self._move(is_open)
        try:
            yield
        finally:
            self._move(was_open)

    def _move(self, is_open: bool) -> None:
        if is_open:
            self._is_open.set()
        else:
            self._is_open.clear()
