"""The engine's main loop: schedule a batch, run the model, sample tokens and report outputs."""

import os
import threading
from collections import deque
from functools import partial
from typing import NamedTuple, NoReturn

import torch

from ...params.config import EngineConfig
from ...params.errors import first_line
from ...params.outputs import RequestOutput, TokenCounts
from ...params.pooling import wrong_task
from ...params.requests import Request
from ..grammar.constraint import Constraint
from .execution.model_runner import LateTokens, ModelRunner
from .execution.packing import pack, shown_images
from .images.cache import ImageCache
from .images.lookahead import Lookahead
from .images.processor import ImageProcessor
from .images.tower import Tower
from .models.checkpoint import Checkpoint
from .pooling.engine import PoolingEngine
from .pooling.recipe import read_recipe
from .requests.input_processor import InputProcessor
from .requests.sample import Sample
from .requests.scoring import ScoredSequence
from .requests.sequence_group import SequenceGroup
from .sampling.logprobs import score
from .sampling.masks import store_bytes
from .sampling.readback import Readback
from .sampling.sampler import Draws, Rows, Sampler
from .scheduling.cache_manager import CacheManager
from .scheduling.gate import Gate
from .scheduling.run_ahead import RunAhead, is_nearly_full
from .scheduling.scheduler import Chunk, Scheduler
from .scheduling.sequence import Sequence
from .scheduling.speculation import Draft, propose, verify

IMAGE_BYTES_PER_TOKEN = 2**16
"""Bytes per token of a step's limit. This sizes two budgets: pixels decoded ahead, and cached image features."""
LEAST_IMAGE_BYTES = 2**26
IMAGE_THREADS = 8
IMAGE_WAIT_SECONDS = 0.1


class LaunchedStep(NamedTuple):
    """A batch that has been launched on the device."""

    chunks: list[Chunk]
    drafts: list[Draft[Sample]]
    readback: Readback
    draws: Draws | None = None


class Decoded(NamedTuple):
    """A request whose images have been decoded. It may have been aborted in the meantime."""

    request_id: int
    prepared: SequenceGroup | RequestOutput


class Engine:
    """Generates text with one replica of a model. Build and step it on one thread; any thread may add or abort."""

    @torch.inference_mode()
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint | None = None) -> None:
        checkpoint = checkpoint or Checkpoint(config)
        self._name = config.model
        self._inputs = InputProcessor(config, checkpoint)
        self._image_processor = ImageProcessor(config, checkpoint)
        mask_bytes = store_bytes(checkpoint.vocab_size, config.max_num_seqs)
        self._runner = runner = ModelRunner(config, checkpoint, self._image_processor, mask_bytes)
        self._images = ImageCache(max(IMAGE_BYTES_PER_TOKEN * runner.max_tokens, LEAST_IMAGE_BYTES))
        self._lookahead = Lookahead(self._images, min(IMAGE_THREADS, config.cpus_per_replica or os.cpu_count() or 1))
        self._decoding: set[int] = set()
        """The ids of requests with images that have not been read from the inbox yet."""
        self._decoded = threading.Event()
        self.context = self._inputs.context = runner.context
        self._inputs.take_adapters(runner.model.adapters)
        self._sampler = Sampler(runner.kernels, checkpoint.vocab_size, config.max_num_seqs)
        cache = CacheManager(runner.layout, runner.pages)
        self._overlapped = runner.kernels.asynchronous
        max_adapters = config.max_loras if config.enable_lora else 0
        self.scheduler = Scheduler(
            cache, config.max_num_seqs, runner.max_tokens, config.enable_chunked_prefill, self._overlapped, max_adapters
        )
        self._gate = Gate()
        self._in_flight: LaunchedStep | None = None
        self._ahead: RunAhead | None = None
        self.vocabulary = self._inputs.vocabulary
        self.counts = TokenCounts()
        self._groups: dict[int, SequenceGroup] = {}
        self._inbox: deque[SequenceGroup | RequestOutput | Decoded | int] = deque()
        """From other threads: requests to start, failures to report, and the ids of requests to abort."""

    @property
    def busy(self) -> bool:
        return bool(self._groups or self._decoding or self._inbox or self._in_flight)

    def add(self, request_id: int, request: Request, seed: int = 0, constraint: Constraint | None = None) -> None:
        """Tokenize a request and queue it. One that cannot run comes back from `step` as a failed output."""
        if request.prompt.images:
            self._decoding.add(request_id)
            self._lookahead.submit(partial(self._prepare_with_images, request_id, request, seed, constraint))
        else:
            self._gate.pass_through()
            self._inbox.append(self._prepare(request_id, request, seed, constraint))

    def reset_prefix_cache(self) -> None:
        self._inputs.forget_prefixes()

    def abort(self, request_id: int) -> None:
        self._inbox.append(request_id)

    @torch.inference_mode()
    def step(self) -> list[RequestOutput]:
        """Run one batch. Return the requests that finished, and the progress of those that are streamed.

        A GPU gets its next batch before the last batch's tokens are read, so that it never waits for the host. While
        enough requests are queued, new ones are tokenized only when the host is waiting for the GPU.
        """
        is_stocked = self._overlapped and 4 * len(self.scheduler.waiting) >= self.scheduler.max_sequences
        with self._gate.held(is_open=not is_stocked):
            return self._step()

    @torch.inference_mode()
    def follow(self) -> NoReturn:
        """Run this tensor-parallel rank's share of rank 0's steps, forever.

        Other ranks call this in place of `step`.
        """
        self._runner.follow()

    def _step(self) -> list[RequestOutput]:
        if self._decoding:
            self._await_images()
        outputs = self._read_inbox()
        chunks, step = self._schedule(), None
        if self._runner.tower and (failures := self._encode_images(self._runner.tower, chunks)):
            outputs += failures
        elif chunks:
            step = self._launch(chunks)
        self._remove_placeholders()
        if self._overlapped:
            step, self._in_flight = self._in_flight, step
        return outputs + self._finish(step) if step else outputs

    def _prepare(
        self, request_id: int, request: Request, seed: int, constraint: Constraint | None
    ) -> SequenceGroup | RequestOutput:
        if request.pooling:
            return RequestOutput.failed(request_id, wrong_task(self._name, "generate", request.pooling.task))
        try:
            files = self._image_processor.read(request.prompt, partial(self._images.hold, request_id))
            prepared = self._inputs.build(request_id, request, seed, constraint, files)
            return SequenceGroup(prepared, self._sampler.host_kernels, self.counts)
        except Exception as error:  # Whatever is wrong with one request must cost the others nothing.
            return RequestOutput.failed(request_id, first_line(error), request.params.n if request.params else 1)

    def _prepare_with_images(self, request_id: int, request: Request, seed: int, constraint: Constraint | None) -> None:
        if request_id in self._decoding:
            self._inbox.append(Decoded(request_id, self._prepare(request_id, request, seed, constraint)))
            self._decoded.set()

    def _await_images(self) -> None:
        self._decoded.clear()
        self._lookahead.advance()
        if not (self._groups or self._inbox or self._in_flight):
            self._decoded.wait(IMAGE_WAIT_SECONDS)

    def _encode_images(self, tower: Tower, chunks: list[Chunk]) -> list[RequestOutput]:
        """Encode the step's new images. Return the requests whose image failed; the caller then drops the step."""
        shown = [(sequence, image) for sequence, count in chunks for image in shown_images(sequence, count)]
        causes = tower.encode(dict.fromkeys(image for _, image in shown if image.features is None))
        failures = []
        for sequence, image in shown:
            assert isinstance(sequence, Sample | ScoredSequence)
            if image in causes and sequence.active:
                failures.append(self._remove(sequence.request.id).fail(causes[image]))
        if failures:
            self.scheduler.retire()
        return failures

    def _remove(self, request_id: int) -> SequenceGroup:
        self._images.release(request_id)
        return self._groups.pop(request_id)

    def _read_inbox(self) -> list[RequestOutput]:
        outputs: list[RequestOutput] = []
        arrived: list[Sequence] = []
        for _ in range(len(self._inbox)):
            if isinstance(news := self._inbox.popleft(), Decoded):
                request_id, news = news
                is_wanted = request_id in self._decoding
                self._decoding.discard(request_id)
                if not is_wanted or isinstance(news, RequestOutput):
                    self._images.release(request_id)
                if not is_wanted:
                    continue
            match news:
                case SequenceGroup() as group:
                    self._groups[group.request.id] = group
                    arrived += group.start()
                    outputs += self._report(group)
                case RequestOutput() as failure:
                    outputs.append(failure)
                case request_id if request_id in self._groups:
                    self._remove(request_id).abort()
                    self.scheduler.retire()
                case request_id:
                    self._decoding.discard(request_id)
        self.scheduler.add(arrived)
        return outputs

    def _schedule(self) -> list[Chunk]:
        """Schedule the sequences that are not in flight. If that leaves the step small, add those in flight too."""
        scheduler, preemptions = self.scheduler, self.scheduler.preemptions
        chunks, draws = scheduler.schedule(), self._in_flight and self._in_flight.draws
        # A sequence that was just preempted must not be readmitted before its sampled token arrives.
        if draws and not is_nearly_full(scheduler, chunks) and scheduler.preemptions == preemptions:
            self._ahead = RunAhead(scheduler, draws.rows)
            return scheduler.schedule()
        return chunks

    def _remove_placeholders(self) -> None:
        if self._ahead:
            self._ahead.remove_placeholders()
            self._ahead = None

    def _launch(self, chunks: list[Chunk]) -> LaunchedStep:
        drafted = propose(chunks, self.scheduler.spare_tokens(self._runner.kernels.free_tokens))
        inputs = pack(chunks, drafted, self.scheduler.cache, self.scheduler.adapters)
        rows, unsampled = _rows_of_logits(chunks, drafted)
        ahead, previous = self._ahead, self._in_flight
        self._remove_placeholders()
        if ahead and previous and previous.draws and (late := ahead.places(chunks)):
            states = self._runner.forward(inputs, LateTokens(previous.draws.tokens, late))
            previous.readback.deliver()
            chunks = ahead.confirm(chunks, previous.draws.values)
            drawing = {each for each, count in chunks if each.active and each.computed + count == len(each.tokens)}
            rows = [sample if sample in drawing else None for sample in rows]
        else:
            states = self._runner.forward(inputs)
        self.scheduler.advance(chunks)  # On a GPU this, and filling the masks, overlaps the forward pass.
        readback = Readback(self._runner.kernels, partial(self._gate.held, is_open=True))
        if not rows:
            return LaunchedStep(chunks, [], readback)
        logits = self._runner.model.logits(states, self._sampler.masks(rows))
        scored = [(sequence, span) for sequence, span in unsampled if isinstance(sequence, ScoredSequence)]
        score(scored, logits, self._runner.kernels, readback)
        drafts = [
            Draft(sequence, len(sequence.tokens), drafted[sequence], logits[span].clone())
            for sequence, span in unsampled
            if isinstance(sequence, Sample)
        ]
        draws = self._sampler.launch(logits, rows, readback)
        readback.start()
        return LaunchedStep(chunks, drafts, readback, draws)

    def _finish(self, step: LaunchedStep) -> list[RequestOutput]:
        step.readback.deliver()
        verify(step.drafts, self._sampler.sample_unmasked)
        changed: dict[int, SequenceGroup] = {}
        for sequence, _ in step.chunks:
            assert isinstance(sequence, Sample | ScoredSequence)
            if group := self._groups.get(sequence.request.id):  # The request may have ended while the step ran.
                group.note_reuse(sequence)
                if not sequence.active or sequence.request.streamed:
                    changed[sequence.request.id] = group
        self.scheduler.retire()
        outputs = []
        for group in changed.values():
            self.scheduler.add(group.settle(), urgent=True)
            outputs += self._report(group)
        return outputs

    def _report(self, group: SequenceGroup) -> list[RequestOutput]:
        if group.finished:
            self._remove(group.request.id)
        output = group.output()
        return [output] if output else []


AnyEngine = Engine | PoolingEngine


def new_engine(config: EngineConfig) -> AnyEngine:
    """Build the kind of engine that the model needs."""
    checkpoint = Checkpoint(config)
    recipe = read_recipe(checkpoint.base)
    return PoolingEngine(config, checkpoint, recipe) if recipe else Engine(config, checkpoint)


def _rows_of_logits(
    chunks: list[Chunk], drafted: dict[Sequence, list[int]]
) -> tuple[Rows, list[tuple[Sequence, slice]]]:
    """Return the sample for each row of logits (or None), and the rows that belong to drafts and to scoring."""
    rows: Rows = []
    unsampled: list[tuple[Sequence, slice]] = []
    for sequence, count in chunks:
        wanted = sequence.logits_in(count)
        if wanted and isinstance(sequence, Sample):
            rows.append(sequence)
            wanted = len(drafted.get(sequence, ()))
        if wanted:
            unsampled.append((sequence, slice(len(rows), len(rows) + wanted)))
            rows += [None] * wanted
    return rows, unsampled
