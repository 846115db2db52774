"""Keeps the threads that prepare requests from taking the GIL while the GPU waits for its next step."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Gate:
    """Pauses the threads that prepare requests, in `pass_through`, while the engine holds the gate closed.

    A step releases the GIL at every call into torch, and a busy thread would then keep it for milliseconds.
    """

    def __init__(self) -> None:
        self._is_open = threading.Event()
        self._is_open.set()

    def pass_through(self) -> None:
        self._is_open.wait()

    @contextmanager
    def held(self, *, is_open: bool) -> Iterator[None]:
        """Open or close the gate for a `with` block, then restore its state. Only the engine's thread calls this."""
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
