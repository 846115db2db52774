"""One shard of the model and its cache, on one device."""

from typing import TYPE_CHECKING, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from ....kernels.batch import SAMPLING_ROW, mask_words
from ....params.config import EngineConfig
from ..images.processor import ImageProcessor
from ..images.tower import Tower
from ..models.cache import bind, lay_out
from ..models.checkpoint import Checkpoint
from ..models.families import two_way_tokens
from ..models.loader import Loader
from ..models.probe import made_up_input, probe_logits, probe_tokens
from ..models.step import ModelInput
from ..scheduling.cache_kinds import blocks_for
from .device import choose_kernels, step_tokens
from .memory import cache_pages, require_room
from .ranks import Ranks

if TYPE_CHECKING:
    from .cuda_graphs import CudaGraphs

REHEARSED_CONTEXT = 2**17
"""Some models have millions of tokens, over which one step would take minutes."""


class LateTokens(NamedTuple):
    """Those of a step that the step before it draws. The host has not seen them."""

    drawn: Tensor
    rows: dict[int, int]
    """By its place in the step, where each is among the drawn."""


class ModelRunner:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, images: ImageProcessor) -> None:
        self._config, self._checkpoint = config, checkpoint
        self._ranks = ranks = Ranks(config.tensor_parallel_size)
        loader, context = Loader(config, checkpoint, ranks), checkpoint.max_model_len
        self.kernels = kernels = choose_kernels(config, loader, ranks)
        self.max_tokens = step_tokens(config, kernels, context)
        self.widest = max(self.max_tokens, 0 if images.refusal else two_way_tokens(checkpoint.model_config))
        """The most tokens in a step. It is more than `max_tokens` only for an image that cannot be split."""
        self.tower = tower = None if images.refusal or ranks.rank else Tower(config, checkpoint, images)
        require_room(config, kernels, loader.parameter_count + (tower.parameter_count if tower else 0))
        try:
            self.model = loader.load(kernels, self.widest)
            if tower:
                tower.load(kernels)
            # Kernels compile on first use, which belongs to start-up and not to the first request.
            probe_logits(self.model, probe_tokens(checkpoint.vocab_size, context))
            self.layout = lay_out(self.model.caches)
            self.pages = ranks.least(
                cache_pages(config, kernels, self.layout, context, self.widest, self._largest_step)
            )
            self.context = self.layout.longest_sequence(self.pages, context, self.widest)
            """The model's, or what the cache can hold."""
            graphed = kernels.recordable and self.model.recordable and not config.enforce_eager
            self._memory = self._new_cache(self.pages + graphed * len(self.layout.kinds))  # Graphs pad into pages.
            self._graphs = self._record_graphs() if graphed else None
        except torch.OutOfMemoryError as error:
            raise ValueError(
                f"{config.model} does not fit on the GPU: lower max_num_batched_tokens ({self.max_tokens}), "
                f"max_num_seqs ({config.max_num_seqs}) or kv_cache_memory_bytes, or raise tensor_parallel_size "
                f"({ranks.size}). {error}"
            ) from error

    def forward(self, inputs: ModelInput, late: LateTokens | None = None) -> Tensor:
        """On a GPU this returns once the work is queued."""
        self._ranks.announce((inputs, late is not None))
        return self._run(inputs, late, shares_tokens=late is not None)

    def follow(self) -> NoReturn:
        while True:
            inputs, has_late_tokens = self._ranks.next_announcement()
            self._run(inputs, None, shares_tokens=has_late_tokens)

    def _run(self, inputs: ModelInput, late: LateTokens | None, *, shares_tokens: bool) -> Tensor:
        if inputs.copies:
            self.kernels.copy_blocks(self._memory, inputs.copies)
        if inputs.adapters and self.model.adapters:
            self.model.adapters.select(inputs.adapters)
        graphs = self._graphs if self._graphs and self._graphs.fits(inputs) else None
        step = graphs.load(inputs) if graphs else self.model.prepare(inputs)
        if late:
            places, rows = self.kernels.upload(np.array([list(late.rows), list(late.rows.values())]))
            step.tokens.index_copy_(0, places, late.drawn.index_select(0, rows).clamp(min=0).long())
        if shares_tokens:
            self._ranks.broadcast(step.tokens)
        return graphs.replay(inputs) if graphs else self.model.forward(step)

    def _new_cache(self, pages: int) -> Tensor:
        return bind(self.model.caches, self.layout, pages, self.kernels)

    def _largest_step(self) -> None:
        """The most tokens, at the end of the longest context, with the most logits. Only its memory matters."""
        if self.tower:
            self.tower.rehearse()
        context, tokens = min(self._checkpoint.max_model_len, REHEARSED_CONTEXT), np.arange(self.widest)
        length, rows = min(context, len(tokens)), tokens[: self._config.max_num_seqs]
        starts = np.append(tokens[::length], len(tokens))
        # They are in the probe's cache, which is still bound.
        blocks = {kind: np.full(len(starts) - 1, block) for kind, block in self.layout.blocks_in_pages(0).items()}
        inputs = made_up_input(np.zeros_like(tokens), context - length + tokens % length, starts, blocks)
        inputs.logit_rows = rows
        states = self.model.forward(self.model.prepare(inputs))
        logits = self.model.logits(states, np.ones((len(rows), mask_words(self._checkpoint.vocab_size)), np.uint32))
        logprobs = logits.clone().log_softmax(-1)
        self.kernels.sample(logprobs, np.ones(len(rows), SAMPLING_ROW))

    def _record_graphs(self) -> "CudaGraphs":
        from ....kernels.cuda.backend import CudaKernels
        from .cuda_graphs import CudaGraphs

        assert isinstance(self.kernels, CudaKernels)
        max_blocks = blocks_for(self.context)
        graphs = CudaGraphs(self.model, self.kernels, self.layout, self.pages, self._config.max_num_seqs, max_blocks)
        graphs.record(self.max_tokens, self._ranks)
        return graphs
