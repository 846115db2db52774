"""Lets equal greedy requests share one computation, whether they are in flight together or far apart."""

from collections import OrderedDict

from ...params import wire
from .requests import PendingRequest

_ENTRY_BYTES = 200  # Python's own share of a remembered output.


class Duplicates:
    """The first request with a key leads, and the others wait for it. The most recently used outputs are kept."""

    def __init__(self, most_bytes: int) -> None:
        self.count = 0
        """The requests that got another's output."""
        self._most_bytes, self._nbytes = most_bytes, 0
        self._outputs: OrderedDict[bytes, bytes] = OrderedDict()
        self._followers: dict[bytes, list[PendingRequest]] = {}

    def sort(self, requests: list[PendingRequest]) -> tuple[list[PendingRequest], list[tuple[PendingRequest, bytes]]]:
        """Return the requests that must run, and those whose output is known. The rest wait for their leaders."""
        to_run, answered = [], []
        for request in requests:
            if (key := request.shared_key) is None:
                to_run.append(request)
            elif (output := self._outputs.get(key)) is not None:
                self._outputs.move_to_end(key)
                request.shared_key = None
                if shared := _shared(output):
                    answered.append((request, shared))
                else:
                    to_run.append(request)
            elif key in self._followers:
                request.shared_key = None
                self._followers[key].append(request)
            else:
                self._followers[key] = []
                to_run.append(request)
        self.count += len(answered)
        return to_run, answered

    def release(
        self, leader: PendingRequest, output: bytes | None
    ) -> tuple[list[PendingRequest], list[tuple[PendingRequest, bytes]]]:
        """Sort the followers of a request that has ended. `output` is None after an abort, and empty after a fault."""
        key, leader.shared_key = leader.shared_key, None
        assert key is not None
        followers = [each for each in self._followers.pop(key) if not (each.done or each.run.is_over)]
        if output is None:
            for follower in followers:
                follower.shared_key = key
            return self.sort(followers)
        if not output:
            return followers, []
        self._remember(key, output)
        if not followers or not (shared := _shared(output)):
            return followers, []
        self.count += len(followers)
        return [], [(follower, shared) for follower in followers]

    def forget(self) -> None:
        self._outputs.clear()
        self._nbytes = 0

    def _remember(self, key: bytes, output: bytes) -> None:
        self._outputs[key] = output
        self._nbytes += len(output) + _ENTRY_BYTES
        while self._nbytes > self._most_bytes:
            self._nbytes -= len(self._outputs.popitem(last=False)[1]) + _ENTRY_BYTES


def _shared(data: bytes) -> bytes | None:
    """Return an output as equal requests get it. Only a valid first attempt is shared: a later one has its own seed."""
    output = wire.decode_output(data)
    if output.resampled or not all(sample.valid for sample in output.outputs):
        return None
    output.num_cached_tokens = len(output.prompt_token_ids)
    return wire.encode_output(output)
