"""A worker's copies of the attachments (images, long prompts, adapters) of its unfinished requests."""

import threading
from collections.abc import Iterable

import ray

from ..params.attachments import Attachment, Holdings


class WorkerAttachments:
    """Fetches attachments from Ray's object store, and keeps one copy of each while any request uses it.

    Fetching happens outside the lock, so the engine's thread never waits for a transfer.
    """

    def __init__(self) -> None:
        self._holdings: Holdings[bytes] = Holdings()
        self._lock = threading.Lock()

    def load(self, request_id: int, attachments: list[Attachment]) -> list[bytes]:
        with self._lock:
            files = {each.key: self._holdings[each.key] for each in attachments if each.key in self._holdings}
        missing = {each.key: each.reference for each in attachments if each.key not in files}
        files.update(zip(missing, ray.get(list(missing.values())), strict=True))
        with self._lock:
            return self._holdings.hold(request_id, attachments, lambda attachment: files[attachment.key])

    def end(self, request_ids: Iterable[int]) -> None:
        if self._holdings:  # Requests without attachments skip the lock.
            with self._lock:
                for request_id in request_ids:
                    self._holdings.release(request_id)
