"""The scheduler against a make-believe device, whose memory holds in each cell a hash of the prefix that it is for."""

import random
from array import array

import numpy as np
import pytest

from rayform.actors.engine.execution.packing import pack
from rayform.actors.engine.scheduling.cache_kinds import CacheKind, PageLayout
from rayform.actors.engine.scheduling.cache_manager import CacheManager
from rayform.actors.engine.scheduling.prefix_cache import PrefixNode
from rayform.actors.engine.scheduling.scheduler import Scheduler
from rayform.actors.engine.scheduling.sequence import Sequence
from rayform.kernels.batch import BLOCK_SIZE, NO_BLOCK, NO_STATE

FULL, WINDOW, CHUNK, STATE = CacheKind(), CacheKind(window=70), CacheKind(chunk=96), CacheKind(recurrent=True)
LAYOUTS = {
    "full": ([FULL], [1]),
    "window": ([WINDOW], [1]),
    "large windows": ([WINDOW, FULL], [1, 6]),
    "small windows": ([FULL, WINDOW], [2, 3]),
    "chunks": ([CHUNK, FULL], [1, 3]),
    "large states": ([STATE, FULL], [1, 6]),
    "small states": ([FULL, STATE], [1, 6]),
    "everything": ([FULL, WINDOW, STATE], [3, 2, 1]),
}
PAGE = 6 * BLOCK_SIZE


class Row(Sequence):
    def __init__(self, prompt, root, answer_length=1):
        super().__init__(list(prompt), root)
        self.length = len(prompt) + answer_length
        self._hashes = array("q", [0])

    def hashes(self):
        """One for each length of prefix."""
        for token in self.tokens[len(self._hashes) - 1 :]:
            self._hashes.append(hash((self._hashes[-1], token)))
        return np.array(self._hashes)

    @property
    def first_logit(self):
        return len(self.tokens) - 1


class Device:
    def __init__(self, name, pages=200, step_tokens=1000, max_sequences=64):
        self.layout = PageLayout(*LAYOUTS[name], PAGE)
        self.scheduler = Scheduler(CacheManager(self.layout, pages), max_sequences, step_tokens, True, False)
        self.memory, self.root = np.zeros(pages * PAGE, np.int64), PrefixNode()
        self.computed = self.most_running = 0

    def run(self, prompts, answer_length=1):
        rows = [Row(prompt, self.root, answer_length) for prompt in prompts]
        self.scheduler.add(rows)
        self.drain()
        return [row.reused for row in rows]

    def drain(self):
        for _ in range(20_000):
            if not self.scheduler.running and not self.scheduler.waiting:
                assert self.scheduler.pool.available == self.scheduler.pool.size
                return
            self.step()
        pytest.fail("the scheduler makes no progress")

    def step(self):
        chunks = self.scheduler.schedule()
        self.most_running = max(self.most_running, len(self.scheduler.running))
        if chunks:
            self._compute(chunks, pack(chunks, {}, self.scheduler.cache))
        self.scheduler.advance(chunks)
        for row, count in chunks:
            self.computed += count
            if row.computed == len(row.tokens):
                row.tokens.append(len(row.tokens) % 3)
                row.active = len(row.tokens) < row.length
        self.scheduler.retire()

    def _compute(self, chunks, inputs):
        for source, target, length in inputs.copies:
            self.memory[target : target + length] = self.memory[source : source + length]
        reads = []
        for (kind, batch), per_page in zip(inputs.batches.items(), self.layout.blocks_per_page, strict=True):
            blocks = self.memory.reshape(-1, PAGE // per_page)
            for index, (row, count) in enumerate(chunks):
                hashes = row.hashes()
                start, end = row.computed, row.computed + count
                if kind.recurrent:
                    source, targets = batch.sources[index], batch.targets[batch.starts[index] : batch.starts[index + 1]]
                    assert (source == NO_STATE) == (start == 0)
                    assert start == 0 or (blocks[source] == hashes[start]).all()
                    kept = np.flatnonzero(targets != NO_STATE)
                    blocks[targets[kept]] = hashes[start + 1 + kept, None]
                    if start and source not in targets:
                        reads.append((blocks, source, slice(None), hashes[start]))
                else:
                    seen = np.arange(kind.first_visible(start), end)
                    cells = batch.block_tables[index, seen // BLOCK_SIZE], seen % BLOCK_SIZE
                    assert NO_BLOCK not in cells[0]
                    blocks[cells[0][-count:], cells[1][-count:]] = hashes[start + 1 : end + 1]
                    reads.append((blocks, *cells, hashes[seen + 1]))
        for blocks, block, offset, expected in reads:  # Only now, so that a neighbour's stray write shows too.
            assert (blocks[block, offset] == expected).all()


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", LAYOUTS)
def test_every_token_sees_its_own_prefix_and_every_row_ends(name, seed):
    rng = random.Random(seed)
    step_tokens = rng.choice([7, 48, 500])
    least = PageLayout(*LAYOUTS[name], PAGE).pages_for(400, step_tokens)
    device = Device(name, least + rng.choice([0, 0, 2, 30]), step_tokens, rng.choice([2, 64]))
    stems = [rng.choices(range(3), k=300) for _ in range(2)]
    rows = []
    for _ in range(6):
        prompts = [
            rng.choice(stems)[: rng.randrange(1, 300)] + [7] * rng.randrange(3) for _ in range(rng.randrange(1, 6))
        ]
        new = [Row(prompt, device.root, rng.randrange(1, 98)) for prompt in prompts for _ in range(rng.choice([1, 2]))]
        device.scheduler.add(new, urgent=rng.random() < 0.3)
        rows += new
        for _ in range(rng.choice([0, 5, 60])):
            device.step()
    device.drain()
    assert all(len(row.tokens) == row.length for row in rows)


@pytest.mark.parametrize("name", LAYOUTS)
def test_instructions_are_computed_once_to_the_token(name):
    device, instructions = Device(name), list(range(150))
    device.run([[*instructions, 1000 + row, 5, 6] for row in range(20)])
    assert device.computed == 150 + 20 * 3
    assert device.run([[*instructions, 999]]) == [150]


@pytest.mark.parametrize("name", ["large states", "small states"])
def test_rows_that_come_one_by_one_find_a_block_first_and_then_the_very_token(name):
    device = Device(name)
    assert [device.run([[*range(170), *[1000 + row] * 90]])[0] for row in range(3)] == [0, 128, 170]


def test_the_samples_of_one_prompt_fork_before_its_last_token():
    assert Device("large states").run([range(100)] * 3) == [0, 99, 99]


def test_the_state_of_the_instructions_outlives_a_full_cache():
    device = Device("large states", pages=12)
    reused = device.run([[*range(150), 1000 + row] for row in range(60)], answer_length=20)
    assert reused == [0] + [150] * 59


def test_rows_that_trickle_in_do_not_hold_the_snapshots_that_they_have_passed():
    device = Device("large states", pages=70)
    for row in range(20):
        device.scheduler.add([Row([row] * 600, device.root, answer_length=25)])
        device.step()
    device.drain()
    assert device.most_running == 20


@pytest.mark.parametrize("name", ["small windows", "everything"])
@pytest.mark.parametrize("step_tokens", [5, 64, 300])
def test_a_long_row_ends_in_the_fewest_pages_that_are_allowed(name, step_tokens):
    device = Device(name, PageLayout(*LAYOUTS[name], PAGE).pages_for(1500, step_tokens), step_tokens)
    device.run([range(1000), range(1400)], answer_length=100)
    assert device.computed < 2 * 2600


def test_the_kinds_divide_the_memory_as_the_load_needs_it():
    """A window's block is six times as large here. Kept whole, 2,000 tokens would take 38 pages."""
    long, short = Device("large windows", pages=100, step_tokens=64), Device("large windows", pages=100)
    long.run([[row] * 2000 for row in range(12)], answer_length=300)
    short.run([[row] * 30 for row in range(100)], answer_length=10)
    assert long.most_running >= 9 and short.most_running == 64
