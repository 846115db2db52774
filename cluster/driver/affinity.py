"""The queue for requests with images or long prompts, which sends those that share them to the same replica."""

from collections import OrderedDict, deque

from .replica import Replica
from .requests import PendingRequest

MAX_TRACKED_GROUPS = 2**16
# A replica may take this many requests beyond its window, to keep those that share images together.
GROUP_SLACK = 16


class AffinityQueue:
    """Queues requests in groups that share attachments, and assigns each group to one replica if it can.

    A replica starts a new group only while it is well below `window` requests and below `window_bytes`, which leaves
    room for the rest of the group.
    """

    def __init__(self, window: int, window_bytes: int) -> None:
        self._window = window
        self._window_bytes = window_bytes
        self._groups: OrderedDict[int, deque[PendingRequest]] = OrderedDict()
        self._owners: dict[int, Replica] = {}

    @property
    def first(self) -> PendingRequest | None:
        return next(iter(self._groups.values()))[0] if self._groups else None

    def append(self, request: PendingRequest) -> None:
        self._groups.setdefault(request.prefixes[-1], deque()).append(request)

    def appendleft(self, request: PendingRequest) -> None:
        self._groups.setdefault(request.prefixes[-1], deque()).appendleft(request)
        self._groups.move_to_end(request.prefixes[-1], last=False)

    def drop_done(self) -> None:
        groups, self._groups = self._groups, OrderedDict()
        for group in groups.values():
            for request in group:
                if not request.done:
                    self.append(request)

    def dispatch(self, replicas: list[Replica]) -> None:
        if len(self._owners) > MAX_TRACKED_GROUPS:
            self._owners.clear()
        while self._groups:
            key, group = next(iter(self._groups.items()))
            if (replica := self._choose(self._owners.get(key), replicas)) is None:
                return
            self._owners[key] = replica
            replica.assign([group.popleft()])
            while group and self._has_room(replica):
                replica.assign([group.popleft()])
            if not group:
                del self._groups[key]

    def _choose(self, owner: Replica | None, replicas: list[Replica]) -> Replica | None:
        if owner is not None and owner in replicas and self._has_room(owner):
            return owner
        return min(filter(self._wants_more, replicas), key=lambda replica: len(replica.requests), default=None)

    def _wants_more(self, replica: Replica) -> bool:
        return len(replica.requests) <= self._window * 3 // 4 and replica.attached.nbytes < self._window_bytes

    def _has_room(self, replica: Replica) -> bool:
        # One large attachment may exceed the byte limit alone, and more requests that share it add no bytes.
        has_bytes = replica.attached.nbytes < 2 * self._window_bytes or len(replica.attached) == 1
        return len(replica.requests) < self._window + GROUP_SLACK and has_bytes
