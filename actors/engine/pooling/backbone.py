"""The layers of a pooling model, which run whole texts that are packed end to end without padding."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
from torch import Tensor

from ....kernels.batch import Batch, Integers
from ....kernels.reference import Kernels
from ..models.decoder import Decoder
from ..models.step import ModelInput, Workspace
from .texts import EncodedText


@dataclass
class Packed:
    tokens: Integers
    types: Integers
    batch: Batch

    @classmethod
    def of(cls, texts: list[EncodedText]) -> "Packed":
        tokens = np.fromiter(chain.from_iterable(text.tokens for text in texts), np.int64)
        types = np.fromiter(chain.from_iterable(text.types for text in texts), np.int64)
        return cls(tokens, types, Batch.of_texts(np.array([len(text.tokens) for text in texts])))


class Backbone(ABC):
    """The layers of a pooling model, before the pooling.

    Buffers grow on demand, since the model's context may be far longer than any text that it gets.
    """

    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels
        self._tokens = 0

    def states(self, packed: Packed) -> Tensor:
        """Return the last layer's [tokens, width] states, which the next step overwrites."""
        if len(packed.tokens) > self._tokens:
            self._tokens = _next_power_of_two(len(packed.tokens))
            self._workspace = Workspace(self.kernels, self._tokens)
        return self._forward(packed, self._workspace)

    @abstractmethod
    def _forward(self, packed: Packed, workspace: Workspace) -> Tensor: ...


class CausalBackbone(Backbone):
    """A fused decoder as a backbone, as in Qwen3-Embedding. Texts finish in one step, so layers reuse one cache."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder.kernels)
        self._decoder = decoder
        self._blocks = 0

    def _forward(self, packed: Packed, workspace: Workspace) -> Tensor:
        decoder, batch = self._decoder, replace(packed.batch, last_visible=None)
        decoder.workspace = workspace
        self._reserve(int(batch.block_tables.max()) + 1)
        rows = np.arange(len(packed.tokens))
        inputs = ModelInput(packed.tokens, batch.positions, rows, {cache.kind: batch for cache in decoder.caches})
        return decoder.forward(decoder.prepare(inputs))

    def _reserve(self, blocks: int) -> None:
        if blocks > self._blocks:
            self._blocks, kernels, caches = _next_power_of_two(blocks), self.kernels, self._decoder.caches
            shapes = {cache.shape for cache in caches}
            memory = {shape: kernels.zeros((self._blocks, *shape), kernels.dtype) for shape in shapes}
            for cache in caches:
                cache.blocks = memory[cache.shape]


def _next_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
