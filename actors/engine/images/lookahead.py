"""Prepares requests with images in background threads, a bounded number of bytes ahead of the engine's steps."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from .cache import ImageCache


class Lookahead:
    """A thread pool that prepares requests with images while their decoded pixels fit the cache's capacity.

    Other requests wait as encoded bytes, since pixels take hundreds of times as much memory.
    """

    def __init__(self, cache: ImageCache, threads: int) -> None:
        self._cache, self._idle_threads = cache, threads
        self._pool = ThreadPoolExecutor(threads, "rayform-images")
        self._lock = threading.Lock()
        self._waiting: deque[Callable[[], None]] = deque()

    def submit(self, prepare: Callable[[], None]) -> None:
        self._waiting.append(prepare)
        self.advance()

    def advance(self) -> None:
        """Start as many waiting requests as threads and memory allow. Call this when pixels may have been freed."""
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
