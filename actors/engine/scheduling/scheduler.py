"""The continuous-batching scheduler: chooses which tokens of which sequences the next step computes."""

from collections import deque
from itertools import islice

from .adapters import AdapterLimit
from .cache_manager import CacheManager
from .prefix_cache import Hit
from .sequence import Sequence

Chunk = tuple[Sequence, int]
"""A sequence, and how many of its tokens a step computes."""

WORTH_WAITING = 4
"""A sequence waits one step if that lets it reuse this many prefix tokens that another is computing."""
WIDE_BATCH = 64
"""Beyond this many running sequences, one more gains less than its preemption would cost."""


class Scheduler:
    """Schedules sequences first come, first served. A full cache preempts the newest, which is recomputed later.

    A sequence that awaits its sampled token has nothing to compute, so overlapped steps alternate between two sets of
    sequences.
    """

    def __init__(
        self,
        cache: CacheManager,
        max_sequences: int,
        max_tokens: int,
        chunked: bool,
        overlapped: bool,
        max_adapters: int = 0,
    ) -> None:
        self.cache, self.pool = cache, cache.pool
        self.max_sequences = max_sequences
        """The most sequences in one step. It also limits the rows of logits."""
        self.max_running = 2 * max_sequences if overlapped else max_sequences
        self.max_tokens = max_tokens
        self.chunked = chunked
        self.adapters = AdapterLimit[Sequence](max_adapters, self.max_running) if max_adapters else None
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._chunks: list[Chunk] = []
        self._tokens_left = self._logits_left = 0

    def add(self, sequences: list[Sequence], *, urgent: bool = False) -> None:
        """Queue sequences, sorted so that those with a common prefix are adjacent. `urgent` ones go to the front."""
        ordered = sorted(sequences, key=lambda sequence: sequence.tokens)
        if self.adapters:
            ordered.sort(key=lambda sequence: sequence.adapter.key if sequence.adapter else "")
        if urgent:
            self.waiting.extendleft(reversed(ordered))
        else:
            self.waiting.extend(ordered)

    def schedule(self) -> list[Chunk]:
        self._chunks, self._tokens_left, self._logits_left = [], self.max_tokens, self.max_sequences
        preemptions = self.preemptions
        for sequence in self.running:  # Preemption removes sequences from the end of this list.
            count = self._affordable(sequence, sequence.computed)
            if len(sequence.tokens) <= sequence.allocation.capacity or self._make_room(sequence, count):
                self._take(sequence, count)
        if self.preemptions == preemptions:
            self._admit()
        return self._chunks

    def spare_tokens(self, step_size: int) -> int:
        """Return how many speculative tokens the step just scheduled can take without exceeding `step_size`."""
        if self.cache.has_states:  # A recurrent state cannot undo rejected draft tokens.
            return 0
        return min(step_size - (self.max_tokens - self._tokens_left), self._tokens_left, self._logits_left)

    def advance(self, chunks: list[Chunk]) -> None:
        """Record that a step has computed these chunks."""
        for sequence, count in chunks:
            self.cache.advance(sequence, count)

    def retire(self) -> None:
        """Free the blocks of the sequences that need no more steps."""
        for sequence in self.running:
            if not sequence.active:
                self.cache.release(sequence)
        self.running = [sequence for sequence in self.running if sequence.active]

    def _affordable(self, sequence: Sequence, start: int) -> int:
        """Return how many of the sequence's tokens from `start` on still fit in this step."""
        with_logits = max(sequence.first_logit - start, 0) + self._logits_left
        count = min(len(sequence.tokens) - start, self._tokens_left, with_logits)
        if sequence.images and (image := sequence.images.unbroken(start + count)):
            # An image that is too large for any step gets an oversized step to itself.
            return len(image) if image.start == start and not self._chunks else image.start - start
        return count

    def _make_room(self, sequence: Sequence, count: int) -> bool:
        while not self.cache.reserve(sequence, sequence.computed + count):
            newest = self.running.pop()
            self.cache.release(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _take(self, sequence: Sequence, count: int) -> None:
        if count and len(self._chunks) < self.max_sequences:
            self._chunks.append((sequence, count))
            self._tokens_left -= count
            self._logits_left -= sequence.logits_in(count)
            if self._tokens_left < 0 or self._logits_left < 0:
                self._tokens_left = self._logits_left = 0

    def _admit(self) -> None:
        held_back: list[Sequence] = []
        while self.waiting and self._tokens_left and len(held_back) < self._vacancies():
            if self.adapters and not self.adapters.arrange(self.waiting, self.running):
                break
            sequence = self.waiting[0]
            if sequence.active:
                hit = self.cache.lookup(sequence)
                if self._better_after_neighbour(sequence, hit.length):
                    held_back.append(sequence)
                elif not self._start(sequence, hit):
                    if self.running or not hit.length:
                        break
                    # A lone sequence always fits, unless its cached prefix is scattered over the pages it needs.
                    self.pool.evict_all()
                    continue
            self.waiting.popleft()
        self.waiting.extendleft(reversed(held_back))

    def _start(self, sequence: Sequence, hit: Hit) -> bool:
        if not self.chunked and len(sequence.tokens) - hit.length > self._tokens_left:
            return False
        count = self._affordable(sequence, hit.length)
        # Spare blocks let running sequences grow without preempting this one. A wide batch keeps more.
        spare, queue = max(len(self.running) // 4, len(self.running) - WIDE_BATCH), islice(self.waiting, 1, None)
        if (sequence.images and not count) or not self.cache.admit(sequence, hit, hit.length + count, spare, queue):
            return False
        if sequence.reused is None:
            sequence.reused = hit.length
        self.running.append(sequence)
        self._take(sequence, count)
        return True

    def _vacancies(self) -> int:
        return min(self.max_running - len(self.running), self.max_sequences - len(self._chunks))

    def _better_after_neighbour(self, sequence: Sequence, cached: int) -> bool:
        """Return whether to wait, because the last admitted sequence is about to cache more of this prefix."""
        if not self.running or (neighbour := self.running[-1]).root is not sequence.root:
            return False
        ends = (
            neighbour.allocation.snapshots
            if self.cache.has_states
            else [min(cached + WORTH_WAITING, sequence.first_logit)]
        )
        return any(
            max(neighbour.computed, cached) < end <= sequence.first_logit
            and neighbour.tokens[:end] == sequence.tokens[:end]
            for end in ends
        )
