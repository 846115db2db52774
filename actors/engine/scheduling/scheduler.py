"""Which tokens of which sequences the next step computes."""

from collections import deque

from ....kernels.batch import BLOCK_SIZE
from .block_pool import BlockPool
from .sequence import Sequence

Chunk = tuple[Sequence, int]
"""A sequence, and how many of its tokens a step computes."""

WORTH_WAITING = 4
"""A sequence waits a step rather than compute this many tokens that its neighbour is computing."""


class Scheduler:
    """First come, first served. When the cache is full, the newest sequence gives way and is computed again later.

    A sequence that awaits its token has nothing to compute. So steps that overlap fall to two sets that take turns.
    """

    def __init__(self, pool: BlockPool, max_sequences: int, max_tokens: int, chunked: bool, overlapped: bool) -> None:
        self.pool = pool
        self.max_sequences = max_sequences
        """In one step. It also bounds the rows of logits."""
        self.max_running = 2 * max_sequences if overlapped else max_sequences
        self.max_tokens = max_tokens
        self.chunked = chunked
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._chunks: list[Chunk] = []
        self._tokens_left = self._logits_left = 0

    def add(self, sequences: list[Sequence], *, urgent: bool = False) -> None:
        """Queue sequences that arrive together. Sorting puts those with a common prefix side by side."""
        ordered = sorted(sequences, key=lambda sequence: sequence.tokens)
        if urgent:
            self.waiting.extendleft(reversed(ordered))
        else:
            self.waiting.extend(ordered)

    def schedule(self) -> list[Chunk]:
        self._chunks, self._tokens_left, self._logits_left = [], self.max_tokens, self.max_sequences
        preemptions = self.preemptions
        for sequence in self.running:  # Preemption shortens the list, from its far end.
            if self._make_room(sequence):
                self._take(sequence)
        if self.preemptions == preemptions:
            self._admit()
        return self._chunks

    def is_worth_its_own_step(self) -> bool:
        """Every step reads all the weights, so a small batch had better wait for the one in flight, and join it."""
        return 2 * (self.max_tokens - self._tokens_left) >= self.max_sequences

    def spare_tokens(self, step_size: int) -> int:
        """How many more tokens, with logits, the step just scheduled can take before it has `step_size`."""
        return min(step_size - (self.max_tokens - self._tokens_left), self._tokens_left, self._logits_left)

    def advance(self, chunks: list[Chunk]) -> None:
        """Record that a step has computed these chunks."""
        for sequence, count in chunks:
            sequence.computed += count
            # Decoded tokens are published a block at a time, which keeps most steps free of that work.
            filled_block = sequence.computed // BLOCK_SIZE > sequence.published // BLOCK_SIZE
            if filled_block or sequence.published == sequence.reused:
                self.pool.publish(sequence)

    def retire(self) -> None:
        """Free the blocks of the sequences that need no more steps."""
        for sequence in self.running:
            if not sequence.active:
                self.pool.release(sequence)
        self.running = [sequence for sequence in self.running if sequence.active]

    def _make_room(self, sequence: Sequence) -> bool:
        while len(sequence.tokens) > len(sequence.blocks) * BLOCK_SIZE and not self.pool.reserve(sequence):
            newest = self.running.pop()
            self.pool.release(newest)
            self.waiting.appendleft(newest)
            self.preemptions += 1
            if newest is sequence:
                return False
        return True

    def _take(self, sequence: Sequence) -> None:
        affordable = max(sequence.first_logit - sequence.computed, 0) + self._logits_left
        count = min(len(sequence.tokens) - sequence.computed, self._tokens_left, affordable)
        if count and len(self._chunks) < self.max_sequences:
            self._chunks.append((sequence, count))
            self._tokens_left -= count
            self._logits_left -= sequence.logits_in(count)

    def _admit(self) -> None:
        held_back: list[Sequence] = []
        while self.waiting and self._tokens_left and len(held_back) < self._vacancies():
            sequence = self.waiting[0]
            if sequence.active:
                path, cached = self.pool.lookup(sequence)
                if self._better_after_neighbour(sequence, cached):
                    held_back.append(sequence)
                else:
                    too_long = not self.chunked and len(sequence.tokens) - cached > self._tokens_left
                    # The spare blocks let running sequences grow without pushing this one out again.
                    if too_long or not self.pool.admit(sequence, path, cached, spare=len(self.running) // 4):
                        break
                    if sequence.reused is None:
                        sequence.reused = cached
                    self.running.append(sequence)
                    self._take(sequence)
            self.waiting.popleft()
        self.waiting.extendleft(reversed(held_back))

    def _vacancies(self) -> int:
        return min(self.max_running - len(self.running), self.max_sequences - len(self._chunks))

    def _better_after_neighbour(self, sequence: Sequence, cached: int) -> bool:
        """Whether the last admitted sequence is about to compute more of this one's prefix."""
        if not self.running:
            return False
        neighbour = self.running[-1]
        end = min(cached + WORTH_WAITING, sequence.first_logit)
        return (
            neighbour.root is sequence.root
            and neighbour.computed < end
            and cached < end
            and neighbour.tokens[:end] == sequence.tokens[:end]
        )
