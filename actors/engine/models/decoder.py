"""The decoder of a supported model family, built from fused layers and prepacked weights."""

from collections.abc import Hashable
from dataclasses import fields, is_dataclass, replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from ....kernels.batch import Masks
from ....kernels.quantized import Quantized
from ....kernels.specs import Norm, Weight
from .families import Family
from .formats.registry import head_quantization
from .matrix import Matrix, placed
from .model import Model
from .source import LayerSource
from .step import ImageInput, Step
from .weights import HEAD


def embedding_name(decoder: torch.nn.Module) -> str:
    return "embed_tokens" if hasattr(decoder, "embed_tokens") else "embeddings"


def _shapes(spec: Any) -> Hashable:
    """Return a hashable summary of a kernel spec in which each tensor is replaced by its shape."""
    if is_dataclass(spec):
        return tuple(_shapes(getattr(spec, field.name)) for field in fields(spec))
    return spec.shape if isinstance(spec, Tensor) else spec


def _embedding_and_head(source: LayerSource, is_tied: bool) -> tuple[Tensor, Tensor | Quantized | None]:
    """Read the embedding and the LM head. The head is None if it is the embedding itself.

    Of a tied pair, a checkpoint may store either tensor, or both, and then they may differ.
    """
    name = f"{embedding_name(source.module)}.weight"
    if is_tied and HEAD not in source.weights:
        return source.stored(name), None
    shape = tuple(source.module.get_parameter(name).shape)
    if quantized := source.weights.quantized(HEAD, shape):
        return source.stored(name), quantized
    head = source.weights.read(HEAD, shape)
    if is_tied and (name not in source.weights or torch.equal(source.stored(name), head)):
        source.used.add(name)
        return head, None
    return source.stored(name), head


def _pack_ends(source: LayerSource, embedding: Tensor, head: Tensor | Quantized | None) -> tuple[Any, Weight]:
    """Pack the embedding and the LM head for the kernels.

    They stay in bfloat16 where the kernels allow, since in float32 they would outweigh a small quantized model.
    """
    kernels, quantize_to = source.kernels, head_quantization(source.quantization)
    if head is None and quantize_to is None:
        return kernels.pack_tied(embedding)
    stays = embedding.dtype == torch.bfloat16 and kernels.dtype == torch.float32
    table = placed(embedding, kernels, embedding.dtype if stays else None)
    if isinstance(head, Tensor) and quantize_to is None:
        return table, kernels.pack_tied(head)[1]
    return table, Matrix(embedding if head is None else head, None, quantize_to).pack(kernels)


class Decoder(Model):
    """A decoder-only model on fused layers. It loads one layer at a time, so weights are never in memory twice."""

    recordable = True

    def __init__(self, family: Family, source: LayerSource, is_tied: bool, max_tokens: int, max_logits: int) -> None:
        super().__init__(kernels := source.kernels, max_tokens)
        scales = family.scales(source.config)
        embedding, head = _embedding_and_head(source, is_tied)
        self._embedding, self._head = _pack_ends(source, embedding, head)
        self._width = embedding.shape[1]
        self._prologue = family.prologue(source) or (lambda step: None)
        layers = (source[f"layers.{index}"] for index in range(len(source.module.layers)))
        by_layer = [family.branches(layer) for layer in layers]
        self._branches = [branch for branches in by_layer for branch in branches]
        self._layer_starts = list(accumulate(map(len, by_layer), initial=0))
        self._filler = getattr(source.config, "pad_token_id", None) or 0
        norm = source.norm(source.find("norm", "norm_f", "embedding_norm") or "norm")
        self._logits, self._logit_cap = kernels.zeros((max_logits, self._head.outputs), torch.float32), scales.logit_cap

        # The residual stream is stored divided by the branches' scale. A norm only needs its epsilon adjusted for that.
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
        width = self._width
        if self.adapters:
            self.adapters.attach(step)
        hidden = step.carried["hidden"] = step.result("hidden", width)
        if step.inputs and step.inputs.images:
            done = self._start_with_images(step, step.inputs.images)
        else:
            self.kernels.take_rows(self._embedding, step.tokens, hidden, self._embedding_scale)
            self._prologue(step)
            done = 0
        # After the last layer that writes a cache, only tokens with logits matter. A CUDA graph cannot plan attention
        # for just those.
        wide = self._readers if step.inputs is None else self._writers
        for branch in self._branches[done:wide]:
            branch(step)
        if not len(step.logit_rows):
            return hidden[:0]
        step = step.narrowed({branch.layer.cache.kind for branch in self._branches[wide:] if branch.layer.cache})
        if self.adapters:
            self.adapters.attach(step, step.logit_rows)
        for branch in self._branches[wide:]:
            branch(step)
        states = step.operand("states", width)
        self.kernels.rms_norm(step.carried["hidden"], self._norm, states)
        return states

    def logits(self, states: Tensor, masks: Masks | Tensor | None) -> Tensor:
        logits = self._logits[: len(states)]
        if len(logits) < len(states):  # The prompt's logprobs, over an image that cannot be split across steps.
            logits = logits.new_empty(len(states), logits.shape[1])
        self.kernels.masked_linear(states, self._head, masks, logits, self._logit_cap)
        return logits

    def _start_with_images(self, step: Step, images: ImageInput) -> int:
        """Embed a step with images, and run the layers after which image features are added again (DeepStack).

        Return how many branches ran.
        """
        hidden, rows = step.carried["hidden"], self.kernels.upload(images.rows)
        embeddings, *deepstack = images.features.to(hidden.device).to(hidden.dtype).unbind(1)
        step.tokens = step.tokens.index_fill(0, rows, self._filler)  # Gemma 4 looks these up for each layer.
        self.kernels.take_rows(self._embedding, step.tokens, hidden, self._embedding_scale)
        hidden[rows] = embeddings
        self._prologue(step)
        for features, (start, end) in zip(deepstack, pairwise(self._layer_starts), strict=False):
            for branch in self._branches[start:end]:
                branch(step)
            hidden[rows] += features
        return self._layer_starts[len(deepstack)]
