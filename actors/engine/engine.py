"""The loop: schedule, run the model, sample, report."""

from collections import deque
from typing import NoReturn

import torch

from ...kernels.batch import BLOCK_SIZE
from ...params.config import EngineConfig
from ...params.outputs import RequestOutput, TokenCounts
from ...params.requests import Request
from ..grammar.constraint import Constraint
from .blocks import BlockPool
from .checkpoint import Checkpoint, first_line
from .generation import Generation
from .guessing import Guess, confirm, propose
from .reading import Reading
from .runner import Runner, pack
from .sample import Sample
from .sampler import Rows, Sampler
from .scheduler import Chunk, Scheduler
from .sequence import Sequence
from .task import TaskBuilder


class Engine:
    """One copy of a model. Build it and step it on one thread; any thread may add and abort requests."""

    @torch.inference_mode()
    def __init__(self, config: EngineConfig) -> None:
        checkpoint = Checkpoint(config)
        self._tasks = TaskBuilder(config, checkpoint)
        self._runner = runner = Runner(config, checkpoint)
        self._tasks.context = min(checkpoint.max_model_len, runner.blocks * BLOCK_SIZE)
        self._sampler = Sampler(runner.kernels, checkpoint.vocab_size, config.max_num_seqs)
        pool = BlockPool(runner.blocks)
        self.scheduler = Scheduler(pool, config.max_num_seqs, runner.max_tokens, config.enable_chunked_prefill)
        self.vocabulary = self._tasks.vocabulary
        self.counts = TokenCounts()
        self._generations: dict[int, Generation] = {}
        self._inbox: deque[Generation | RequestOutput | int] = deque()
        """From other threads: requests to start, failures to report, and the ids of requests to abort."""

    @property
    def busy(self) -> bool:
        return bool(self._generations or self._inbox)

    def add(self, request_id: int, request: Request, seed: int = 0, constraint: Constraint | None = None) -> None:
        """Tokenize a request and queue it. One that cannot run comes back from `step` as a failed output."""
        try:
            task = self._tasks.build(request_id, request, seed, constraint)
            self._inbox.append(Generation(task, self._runner.kernels, self.counts))
        except Exception as error:  # Whatever is wrong with one request must cost the others nothing.
            samples = request.params.n if request.params else 1
            self._inbox.append(RequestOutput.failed(request_id, first_line(error), samples))

    def abort(self, request_id: int) -> None:
        self._inbox.append(request_id)

    @torch.inference_mode()
    def step(self) -> list[RequestOutput]:
        """Run one batch. Returns the requests that finished, and the progress of those that are streamed."""
        outputs = self._read_inbox()
        if chunks := self.scheduler.schedule():
            self._run(chunks)
            outputs += self._settle(chunks)
        return outputs

    @torch.inference_mode()
    def follow(self) -> NoReturn:
        """In place of `step`, on every rank but 0: run this rank's part of the steps that rank 0 takes."""
        self._runner.follow()

    def _read_inbox(self) -> list[RequestOutput]:
        outputs: list[RequestOutput] = []
        arrived: list[Sequence] = []
        for _ in range(len(self._inbox)):
            match self._inbox.popleft():
                case Generation() as generation:
                    self._generations[generation.task.id] = generation
                    arrived += generation.start()
                    outputs += self._report(generation)
                case RequestOutput() as failure:
                    outputs.append(failure)
                case request_id if request_id in self._generations:
                    self._generations.pop(request_id).abort()
                    self.scheduler.retire()
        self.scheduler.add(arrived)
        return outputs

    def _run(self, chunks: list[Chunk]) -> None:
        guessed = propose(chunks, self.scheduler.spare_tokens(self._runner.kernels.free_tokens))
        states = self._runner.forward(pack(chunks, guessed, self.scheduler.pool.take_copies()))
        rows: Rows = []
        unsampled: list[tuple[Sequence, slice]] = []
        for sequence, count in chunks:
            wanted = sequence.logits_in(count)
            if wanted and isinstance(sequence, Sample):
                rows.append(sequence)
                wanted = len(guessed.get(sequence, ()))
            if wanted:
                unsampled.append((sequence, slice(len(rows), len(rows) + wanted)))
                rows += [None] * wanted
        self.scheduler.advance(chunks)  # A GPU is still on the forward pass during this, and while masks are filled.
        if not rows:
            return
        logits = self._runner.model.logits(states, self._sampler.masks(rows))
        guesses = []
        for sequence, span in unsampled:
            if isinstance(sequence, Reading):
                sequence.read(logits[span])
            elif isinstance(sequence, Sample):
                guesses.append(Guess(sequence, len(sequence.tokens), guessed[sequence], logits[span].clone()))
        self._sampler.sample(logits, rows)
        confirm(guesses, self._sampler)

    def _settle(self, chunks: list[Chunk]) -> list[RequestOutput]:
        changed: dict[int, Generation] = {}
        for sequence, _ in chunks:
            assert isinstance(sequence, Sample | Reading)
            generation = self._generations[sequence.task.id]
            generation.note_reuse(sequence)
            if not sequence.active or sequence.task.streamed:
                changed[sequence.task.id] = generation
        self.scheduler.retire()
        outputs = []
        for generation in changed.values():
            self.scheduler.add(generation.settle(), urgent=True)
            outputs += self._report(generation)
        return outputs

    def _report(self, generation: Generation) -> list[RequestOutput]:
        if generation.finished:
            del self._generations[generation.task.id]
        output = generation.output()
        return [output] if output else []
