"""Llama and its relatives, with transformers' layers swapped for fused ones on prepacked weights."""

from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from ....kernels.batch import Masks
from ....kernels.reference import Attention, Kernels, Norm, Plan, Rotary, Weight
from .checkpoint import FAMILY
from .model import Model
from .tensor_parallel import TensorParallel


def can_fuse(model: Any) -> bool:
    own_code = type(model).__module__.startswith("transformers.models.")
    return own_code and model.config.model_type in FAMILY and model.config.hidden_act == "silu"


@dataclass(slots=True)
class Buffers:
    """A step's activations, a row for each token. They are allocated once."""

    hidden: Tensor
    normed: Tensor
    qkv: Tensor
    attended: Tensor
    inner: Tensor

    def first(self, rows: int) -> Self:
        return type(self)(*(getattr(self, field.name)[:rows] for field in fields(self)))


class DenseFeedForward:
    def __init__(self, mlp: Any, kernels: Kernels) -> None:
        self._kernels = kernels
        self._gate_up = _pack(kernels, mlp, "gate_up_proj", "gate_proj", "up_proj", gated=True)
        self._down = _pack(kernels, mlp, "down_proj")
        self.inner_size = self._gate_up.outputs

    def add_to(self, out: Tensor, buffers: Buffers) -> None:
        self._kernels.gated_linear(buffers.normed, self._gate_up, buffers.inner)
        self._kernels.add_linear(buffers.inner, self._down, out)


class ExpertFeedForward:
    inner_size = 0

    def __init__(self, mlp: Any, kernels: Kernels, ranks: TensorParallel) -> None:
        self._kernels = kernels
        self._router = kernels.pack(mlp.gate.weight)
        self._first_expert = ranks.share(self._router.outputs).start
        self._per_token: int = mlp.gate.top_k
        self._normalized: bool = getattr(mlp.gate, "norm_topk_prob", True)
        self._experts = kernels.pack_experts(mlp.experts.gate_up_proj, mlp.experts.down_proj)

    def add_to(self, out: Tensor, buffers: Buffers) -> None:
        scores = buffers.hidden.new_empty(len(buffers.hidden), self._router.outputs)
        self._kernels.linear(buffers.normed, self._router, scores)
        shares, chosen = scores.softmax(-1, dtype=torch.float32).topk(self._per_token)
        if self._normalized:
            shares /= shares.sum(-1, keepdim=True)
        if self._first_expert:
            chosen -= self._first_expert
        self._kernels.add_experts(buffers.normed, self._experts, chosen, shares, out)


class FusedLayer:
    def __init__(self, layer: Any, rotary_table: Tensor, kernels: Kernels, ranks: TensorParallel) -> None:
        self._kernels, self._ranks = kernels, ranks
        attention = layer.self_attn
        self._input_norm = _norm(layer.input_layernorm)
        self._qkv = _pack(kernels, attention, "qkv_proj", "q_proj", "k_proj", "v_proj")
        head_norms = [_norm(attention.q_norm), _norm(attention.k_norm)] if hasattr(attention, "q_norm") else []
        self._rotary = Rotary(rotary_table, *head_norms)
        self._output = _pack(kernels, attention, "o_proj")
        self._inner_norm = _norm(layer.post_attention_layernorm)
        mlp, sparse = layer.mlp, hasattr(layer.mlp, "experts")
        self.feed_forward = ExpertFeedForward(mlp, kernels, ranks) if sparse else DenseFeedForward(mlp, kernels)

        size, config = attention.head_dim, attention.config
        heads = attention.o_proj.weight.shape[1] // size
        window = None if config.model_type == "llama" else getattr(attention, "sliding_window", config.sliding_window)
        self.attention = Attention(heads, (self._qkv.outputs // size - heads) // 2, size, attention.scaling, window)

    def attend(self, buffers: Buffers, cache: Tensor, plan: Plan) -> None:
        self._kernels.rms_norm(buffers.hidden, self._input_norm, buffers.normed)
        self._kernels.linear(buffers.normed, self._qkv, buffers.qkv)
        self._kernels.store(buffers.qkv, self.attention, self._rotary, cache, plan)
        self._kernels.attend(buffers.qkv, self.attention, cache, plan, buffers.attended)

    def update(self, buffers: Buffers) -> None:
        with self._ranks.adding_to(buffers.hidden) as out:
            self._kernels.add_linear(buffers.attended, self._output, out)
        self._kernels.rms_norm(buffers.hidden, self._inner_norm, buffers.normed)
        with self._ranks.adding_to(buffers.hidden) as out:
            self.feed_forward.add_to(out, buffers)


class FusedModel(Model):
    """It takes the model apart layer by layer, so that the weights are never in memory twice."""

    def __init__(
        self, model: Any, kernels: Kernels, ranks: TensorParallel, max_model_len: int, max_tokens: int, max_logits: int
    ) -> None:
        self._kernels = kernels
        decoder = model.model
        table = _rotary_table(decoder.rotary_emb, max_model_len, kernels.device)
        self._layers = [FusedLayer(decoder.layers.pop(0), table, kernels, ranks) for _ in range(len(decoder.layers))]
        self.layers = [layer.attention for layer in self._layers]
        self._embedding = decoder.embed_tokens.weight.detach()
        if kernels.device.type == "cpu":  # As a view of the checkpoint's file, it would keep all of that in memory.
            self._embedding = self._embedding.clone()
        self._norm = _norm(decoder.norm)
        self._head = _pack(kernels, model, "lm_head")
        self._all_tokens, self._logit_tokens = self._buffers(max_tokens), self._buffers(max_logits)
        self._logits = kernels.zeros((max_logits, self._head.outputs), torch.float32)

    def forward(self, plan: Plan, caches: list[Tensor]) -> Tensor:
        kernels, last = self._kernels, self._layers[-1]
        buffers, kept = self._all_tokens.first(len(plan.tokens)), self._logit_tokens.first(len(plan.logit_rows))
        kernels.take_rows(self._embedding, plan.tokens, buffers.hidden)
        for layer, cache in zip(self._layers, caches, strict=True):
            layer.attend(buffers, cache, plan)
            if layer is not last:
                layer.update(buffers)
        # No later layer reads the other tokens, so only those with logits go on.
        if len(plan.logit_rows):
            kernels.take_rows(buffers.hidden, plan.logit_rows, kept.hidden)
            kernels.take_rows(buffers.attended, plan.logit_rows, kept.attended)
            last.update(kept)
            kernels.rms_norm(kept.hidden, self._norm, kept.normed)
        return kept.normed

    def logits(self, states: Tensor, masks: Masks | Tensor | None) -> Tensor:
        logits = self._logits[: len(states)]
        self._kernels.masked_linear(states, self._head, masks, logits)
        return logits

    def _buffers(self, rows: int) -> Buffers:
        def new(width: int, dtype: torch.dtype) -> Tensor:
            return self._kernels.zeros((rows, width), dtype)

        attention, width = self.layers[0], self._embedding.shape[1]
        narrow, wide = self._kernels.dtype, self._kernels.sum_dtype
        return Buffers(
            hidden=new(width, wide),
            normed=new(width, narrow),
            qkv=new((attention.heads + 2 * attention.kv_heads) * attention.head_size, wide),
            attended=new(attention.heads * attention.head_size, narrow),
            inner=new(max(layer.feed_forward.inner_size for layer in self._layers), narrow),
        )


def _pack(kernels: Kernels, parent: Any, *names: str, gated: bool = False) -> Weight:
    """Those of the named linear layers that `parent` has, stacked into one."""
    linears = [getattr(parent, name) for name in names if hasattr(parent, name)]
    bias = None if linears[0].bias is None else torch.cat([linear.bias for linear in linears])
    matrix = torch.cat([linear.weight for linear in linears]) if len(linears) > 1 else linears[0].weight
    return kernels.pack(matrix.detach(), bias, gated=gated)


def _norm(module: Any) -> Norm:
    return Norm(module.weight.detach().clone(), float(module.variance_epsilon))


def _rotary_table(rotary: Any, length: int, device: torch.device) -> Tensor:
    cosines, sines = rotary(torch.zeros(1, device=device), torch.arange(length, device=device)[None])
    return torch.stack([cosines[0], sines[0]], dim=1).chunk(2, dim=-1)[0].contiguous()
