"""Runs one tensor-parallel rank of a model, with its KV cache, on one device."""

import gc
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import msgspec
import numpy as np
import torch
from torch import Tensor

from ....kernels.batch import SAMPLING_ROW, mask_words
from ....params.config import EngineConfig
from ....params.errors import InputError
from ..images.processor import ImageProcessor
from ..images.tower import Tower
from ..models.cache import bind, lay_out
from ..models.checkpoint import Checkpoint
from ..models.families import two_way_tokens
from ..models.loader import Loader
from ..models.model import Model
from ..models.probe import made_up_input, overflows, probe_logits, probe_tokens
from ..models.step import ModelInput
from ..scheduling.cache_kinds import blocks_for
from . import gpu
from .advice import fallbacks
from .device import choose_kernels, step_tokens
from .memory import cache_pages, require_room
from .ranks import Ranks

if TYPE_CHECKING:
    from .cuda_graphs import CudaGraphs

REHEARSED_CONTEXT = 2**17
"""The longest context for memory profiling. One step over millions of tokens would take minutes."""


class LateTokens(NamedTuple):
    """Input tokens that the previous step sampled on the device, and that the host has not read yet."""

    drawn: Tensor
    rows: dict[int, int]
    """Maps each such token's index in the step to its index in `drawn`."""


class ModelRunner:
    def __init__(
        self, config: EngineConfig, checkpoint: Checkpoint, images: ImageProcessor, set_aside: int = 0
    ) -> None:
        """Load the model, allocate its cache and record CUDA graphs, leaving `set_aside` bytes of a GPU free."""
        self._config, self._checkpoint = config, checkpoint
        self._ranks = ranks = Ranks(config.tensor_parallel_size)
        loader, context = Loader(config, checkpoint, ranks), checkpoint.max_model_len
        self.kernels = kernels = choose_kernels(config, loader, ranks)
        self.max_tokens = step_tokens(config, kernels, context)
        self.widest = max(self.max_tokens, 0 if images.refusal else two_way_tokens(checkpoint.model_config))
        """The most tokens in a step. It is more than `max_tokens` only for an image that cannot be split."""
        self.tower = None if images.refusal or ranks.rank else Tower(config, checkpoint, images)
        try:
            if not self._load(loader):
                fallbacks.warning(
                    f"{config.model} overflows in float16, so it runs in float32, which is slower and takes twice the "
                    "memory; GPUs from the A100, A10G and L4 on run it with dtype='bfloat16'"
                )
                gc.collect()
                self.kernels = choose_kernels(msgspec.structs.replace(config, dtype="float32"), loader, ranks)
                self._load(loader)
            kernels, self.layout = self.kernels, lay_out(self.model.caches)
            graphed = kernels.recordable and self.model.recordable and not config.enforce_eager
            if kernels.recordable and kernels.device.type == "cuda" and not config.enforce_eager:
                self._tune()
            if graphed and kernels.device.type == "cuda" and config.kv_cache_memory_bytes is None:
                set_aside += gpu.peak_bytes(lambda: self._new_graphs(0, context).rehearse(self.max_tokens))
            self.pages = ranks.least(
                cache_pages(config, kernels, self.layout, context, self.widest, self._largest_step, set_aside)
            )
            self.context = self.layout.longest_sequence(self.pages, context, self.widest)
            """The longest sequence: the model's context, or what the cache can hold if that is less."""
            # Extra pages take the graphs' padding.
            self._memory = self._new_cache(self.pages + graphed * len(self.layout.kinds))
            self._graphs = self._new_graphs(self.pages, self.context) if graphed else None
            if self._graphs:
                self._graphs.record(self.max_tokens, ranks)
        except torch.OutOfMemoryError as error:
            raise InputError(
                f"{config.model} does not fit on the GPU: lower max_num_batched_tokens ({self.max_tokens}), "
                f"max_num_seqs ({config.max_num_seqs}) or kv_cache_memory_bytes, or raise tensor_parallel_size "
                f"({ranks.size}). {error}"
            ) from error

    def forward(self, inputs: ModelInput, late: LateTokens | None = None) -> Tensor:
        """Run the forward pass on all ranks, and return the states for the logits. A GPU only queues the work."""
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

    def _load(self, loader: Loader) -> bool:
        """Load and warm up the model. Return False, keeping none, if dtype="auto" chose float16 and it overflows."""
        config, kernels, tower = self._config, self.kernels, self.tower
        tower_bytes = tower.parameter_count * kernels.dtype.itemsize if tower else 0
        require_room(config, kernels, loader.weight_bytes(kernels.dtype) + tower_bytes)
        may_widen = config.dtype == "auto" and kernels.dtype == torch.float16
        model = loader.load(kernels, self.widest)
        self._ranks.barrier()  # Reading weights may take one rank longer than a collective waits.
        # Kernels compile on first use, which belongs to start-up and not to the first request.
        tokens = probe_tokens(self._checkpoint.vocab_size, self._checkpoint.max_model_len)
        if not may_widen:
            probe_logits(model, tokens)
        elif self._ranks.first_fault("overflow" if overflows(model, tokens) else None):
            return False
        self.model: Model = model
        if tower:
            tower.load(kernels)
        return True

    def _tune(self) -> None:
        from .tuning_steps import tune

        config, checkpoint = self._config, self._checkpoint
        room = self._ranks.least(gpu.spare_bytes(config) // 4)
        tune(self.model, checkpoint.vocab_size, checkpoint.max_model_len, config.max_num_seqs, self.max_tokens, room)
        torch.cuda.empty_cache()

    def _new_cache(self, pages: int) -> Tensor:
        return bind(self.model.caches, self.layout, pages, self.kernels)

    def _largest_step(self) -> None:
        """Run a dummy step with the most tokens and logits, at a context of up to REHEARSED_CONTEXT tokens."""
        if self.tower:
            self.tower.rehearse()
        context, tokens = min(self._checkpoint.max_model_len, REHEARSED_CONTEXT), np.arange(self.widest)
        length, rows = min(context, len(tokens)), tokens[: self._config.max_num_seqs]
        starts = np.append(tokens[::length], len(tokens))
        # These blocks are in the probe's cache, which is still bound.
        blocks = {kind: np.full(len(starts) - 1, block) for kind, block in self.layout.blocks_in_pages(0).items()}
        inputs = made_up_input(np.zeros_like(tokens), context - length + tokens % length, starts, blocks)
        inputs.logit_rows = rows
        states = self.model.forward(self.model.prepare(inputs))
        logits = self.model.logits(states, np.ones((len(rows), mask_words(self._checkpoint.vocab_size)), np.uint32))
        logprobs = logits.clone().log_softmax(-1)
        (logprobs >= logprobs[:, :1]).sum(1, dtype=torch.int32)  # The rank of a token.
        self.kernels.draw(logprobs, np.ones(len(rows), SAMPLING_ROW))

    def _new_graphs(self, pages: int, context: int) -> "CudaGraphs":
        from ....kernels.cuda.backend import CudaKernels
        from .cuda_graphs import CudaGraphs

        assert isinstance(self.kernels, CudaKernels)
        return CudaGraphs(self.model, self.kernels, self.layout, pages, self._config.max_num_seqs, blocks_for(context))
