"""Caches the images of running and recently finished requests, so that each is decoded and encoded once."""

import threading
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

from ..scheduling.images import Image
from .processor import Read

MAX_IDLE_FILES = 4096


@dataclass(eq=False, slots=True)
class _File:
    pages: list[Image] = field(default_factory=list)
    users: int = 0
    reading: threading.Lock = field(default_factory=threading.Lock)


class ImageCache:
    """A thread-safe LRU cache of decoded images. Those that no request holds take at most `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._lock = threading.Lock()
        self._files: dict[bytes, _File] = {}
        self._held: dict[int, list[bytes]] = defaultdict(list)
        self._idle: OrderedDict[bytes, int] = OrderedDict()
        """The size of each file that no request holds, least recently used first."""
        self._idle_bytes = 0
        self._unencoded: set[Image] = set()

    def pixel_bytes(self) -> int:
        """Return the size of the images that requests hold and that the vision tower has not encoded yet."""
        with self._lock:
            self._unencoded = {image for image in self._unencoded if image.features is None}
            return sum(image.nbytes for image in self._unencoded)

    def hold(self, request_id: int, key: bytes, read: Read) -> list[Image]:
        """Return a file's pages, calling `read` on a miss, and keep them until the request is released.

        The caller must `release` the request even if this raises.
        """
        with self._lock:
            file = self._files.setdefault(key, _File())
            file.users += 1
            self._held[request_id].append(key)
            self._idle_bytes -= self._idle.pop(key, 0)
        with file.reading:
            file.pages = file.pages or read()
        with self._lock:
            self._unencoded.update(file.pages)
        return file.pages

    def release(self, request_id: int) -> None:
        with self._lock:
            for key in self._held.pop(request_id, ()):
                file = self._files[key]
                file.users -= 1
                if not file.users:
                    self._unencoded.difference_update(file.pages)
                    self._idle[key] = sum(image.nbytes for image in file.pages)
                    self._idle_bytes += self._idle[key]
            while self._idle_bytes > self.capacity or len(self._idle) > MAX_IDLE_FILES:
                key, size = self._idle.popitem(last=False)
                self._idle_bytes -= size
                del self._files[key]
