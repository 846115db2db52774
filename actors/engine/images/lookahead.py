"""Prepares the requests that have images in threads, a bounded number of bytes ahead of the steps."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from .cache import ImageCache


class Lookahead:
    """The others wait as encoded bytes, since pixels take hundreds of times as much."""

    def __init__(self, cache: ImageCache, threads: int) -> None:
        self._cache, self._idle_threads = cache, threads
        self._pool = ThreadPoolExecutor(threads, "rayform-images")
        self._lock = threading.Lock()
        self._waiting: deque[Callable[[], None]] = deque()

    def submit(self, prepare: Callable[[], None]) -> None:
        self._waiting.append(prepare)
        self.advance()

    def advance(self) -> None:
        """Start as many as there is room for. Call it when pixels may have been freed."""
        with self._lock:
            while self._waiting and self._idle_threads and self._cache.pixel_bytes() < self._cache.capacity:
                self._idle_threads -= 1
                self._pool.submit(self._run, self._waiting.popleft())

    def _run(self, prepare: Callable[[], None]) -> None:
        try:
            prepare()
        finally:
            with self._lock:
                self._idle_threads += 1
            self.advance()
