"""Lets equal greedy requests share one computation, whether they are in flight together or far apart."""

from collections import OrderedDict

from ...params import wire
from .requests import PendingRequest

_ENTRY_BYTES = 200  # The approximate overhead of a cached output.


class Duplicates:
    """Deduplicates equal greedy requests: the first (the leader) runs, and the others wait for its output.

    Recently used outputs are also cached, up to `most_bytes`, for equal requests that come later.
    """

    def __init__(self, most_bytes: int) -> None:
        self.count = 0
        """How many requests were answered with another request's output."""
        self._most_bytes, self._nbytes = most_bytes, 0
        self._outputs: OrderedDict[bytes, bytes] = OrderedDict()
        self._followers: dict[bytes, list[PendingRequest]] = {}

    def sort(self, requests: list[PendingRequest]) -> tuple[list[PendingRequest], list[tuple[PendingRequest, bytes]]]:
        """Return the requests that must run, and those answered from the cache, with their outputs.

        Every other request waits for an equal one that is running, until `release`.
        """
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
        """Release the requests that waited for `leader`: return those that must run, and those with an output.

        `output` is the leader's encoded output. It is None after an abort, and empty after a failure.
        """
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
    """Return an encoded output for equal requests to share, or None unless it is a valid first attempt.

    A later attempt depends on its own request's seed.
    """
    output = wire.decode_output(data)
    if output.resampled or not all(sample.valid for sample in output.outputs):
        return None
    output.num_cached_tokens = output.num_prompt_tokens
    return wire.encode_output(output)
