"""Request data that is too large to pass through the driver: images, LoRA adapters and long prompts."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

T = TypeVar("T")


class Attachment(NamedTuple):
    key: bytes
    """The hash of the attachment's bytes."""
    nbytes: int
    """The size that counts toward the limits on bytes in flight."""
    reference: Any
    """A reference to the bytes in Ray's object store, from which a worker fetches them."""


class Holdings(Generic[T]):
    """A reference-counted value for each attachment of the open requests. A shared one is made and counted once."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._values: dict[bytes, tuple[T, int]] = {}
        self._holders: Counter[bytes] = Counter()
        self._keys: dict[int, list[bytes]] = {}

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, key: bytes) -> bool:
        return key in self._values

    def __getitem__(self, key: bytes) -> T:
        return self._values[key][0]

    def hold(self, request_id: int, attachments: Sequence[Attachment], make: Callable[[Attachment], T]) -> list[T]:
        keys = self._keys.setdefault(request_id, [])
        for attachment in attachments:
            if attachment.key not in self._values:
                self._values[attachment.key] = make(attachment), attachment.nbytes
                self.nbytes += attachment.nbytes
            self._holders[attachment.key] += 1
            keys.append(attachment.key)
        return [self[attachment.key] for attachment in attachments]

    def release(self, request_id: int) -> None:
        for key in self._keys.pop(request_id, ()):
            self._holders[key] -= 1
            if not self._holders[key]:
                del self._holders[key]
                self.nbytes -= self._values.pop(key)[1]
