"""A model of the table of families, on fused layers and prepacked weights."""

from collections.abc import Hashable
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ....kernels.batch import Masks
from ....kernels.specs import Norm
from .families import Family
from .matrix import Matrix, placed
from .model import Model
from .source import Source
from .step import Step
from .weights import HEAD


def embedding_name(decoder: torch.nn.Module) -> str:
    return "embed_tokens" if hasattr(decoder, "embed_tokens") else "embeddings"


def _shapes(spec: Any) -> Hashable:
    """What tells one spec from another, apart from the values of its tensors."""
    if is_dataclass(spec):
        return tuple(_shapes(getattr(spec, field.name)) for field in fields(spec))
    return spec.shape if isinstance(spec, Tensor) else spec


class Decoder(Model):
    """It reads and packs one layer at a time, so that the weights are never in memory twice."""

    recordable = True

    def __init__(self, family: Family, source: Source, is_tied: bool, max_tokens: int, max_logits: int) -> None:
        super().__init__(kernels := source.kernels, max_tokens)
        scales = family.scales(source.config)
        self._embedding = placed(source.stored(f"{embedding_name(source.module)}.weight"), kernels)
        self._prologue = family.prologue(source)
        layers = (source[f"layers.{index}"] for index in range(len(source.module.layers)))
        self._branches = [branch for layer in layers for branch in family.branches(layer)]
        norm = source.norm(source.find("norm", "norm_f", "embedding_norm") or "norm")
        if is_tied and HEAD not in source.weights:
            self._head = kernels.pack(self._embedding)
        else:
            self._head = Matrix(source.weights.read(HEAD, tuple(self._embedding.shape))).pack(kernels)
        self._logits, self._logit_cap = kernels.zeros((max_logits, self._head.outputs), torch.float32), scales.logit_cap

        # The residual stream is held divided by the branches' scale, which a norm notices only in its epsilon.
        self._embedding_scale = float(torch.tensor(scales.embedding).to(kernels.dtype)) / scales.branches
        self._norm = Norm(norm.scale * scales.logits, norm.epsilon / scales.branches**2)
        for branch in self._branches:
            if before := branch.norm_before:
                branch.norm_before = replace(before, epsilon=before.epsilon / scales.branches**2)

        parts = [branch.layer for branch in self._branches]
        self.caches = list(dict.fromkeys(part.cache for part in parts if part.cache))
        self.specs = list({_shapes(spec): spec for part in parts for spec in part.specs}.values())
        self._writers = 1 + max(index for index, part in enumerate(parts) if part.writes_cache)
        self._readers = 1 + max(index for index, part in enumerate(parts) if part.cache)

    def forward(self, step: Step) -> Tensor:
        width = self._embedding.shape[1]
        hidden = step.carried["hidden"] = step.result("hidden", width)
        self.kernels.take_rows(self._embedding, step.tokens, hidden, self._embedding_scale)
        if self._prologue:
            self._prologue(step)
        # Past the last layer that writes a cache, only tokens with logits matter. A graph cannot plan for just those.
        wide = self._readers if step.inputs is None else self._writers
        for branch in self._branches[:wide]:
            branch(step)
        if not len(step.logit_rows):
            return hidden[:0]
        step = step.narrowed({branch.layer.cache.kind for branch in self._branches[wide:] if branch.layer.cache})
        for branch in self._branches[wide:]:
            branch(step)
        states = step.operand("states", width)
        self.kernels.rms_norm(step.carried["hidden"], self._norm, states)
        return states

    def logits(self, states: Tensor, masks: Masks | Tensor | None) -> Tensor:
        logits = self._logits[: len(states)]
        self.kernels.masked_linear(states, self._head, masks, logits, self._logit_cap)
        return logits
