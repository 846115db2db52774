"""Self-attention with grouped keys and values (GQA), in all its variants."""

from dataclasses import replace

import torch
from torch import Tensor

from .....kernels.specs import Attention, Norm, Rotary
from ..cache import LayerCache
from ..joined import multiply, pack_joined
from ..matrix import Matrix
from ..source import LayerSource
from ..step import Step
from .norms import SplitNorm
from .residual import Layer, project
from .rotary import QueryScale, RotaryEmbedding, halves_from_pairs


class SelfAttention(Layer):
    """A fused self-attention layer.

    Norms, biases, attention sinks and an output gate are detected from the module. Other options are arguments.
    """

    cache: LayerCache

    def __init__(
        self,
        source: LayerSource,
        *,
        window: int | None = None,
        chunk: int | None = None,
        rotates: bool = True,
        rotates_pairs: bool = False,
        query_scale: QueryScale | None = None,
        bidirectional: bool = False,
    ) -> None:
        module, kernels, size = source.module, source.kernels, source.module.head_dim
        layer_type = getattr(module, "layer_type", None) or getattr(module, "attention_type", None)
        self._rotary = RotaryEmbedding.of(source, layer_type) if rotates else None
        self._query_scale = query_scale
        order = halves_from_pairs(size, len(self._rotary.frequencies)) if self._rotary and rotates_pairs else None

        output = source.matrix("o_proj", "out_proj")
        self.writes_cache = not getattr(module, "is_kv_shared_layer", False)
        queries, gates, keys, values = _projections(source, output.inputs // size, self.writes_cache)
        parts = [(queries, order), (keys, order), (values, None), (gates, None)]
        own = [_own_heads(source, matrix, order) for matrix, order in parts if matrix is not None]
        self._qkv = pack_joined(own, kernels)
        self._output = output.columns(source.ranks.share(len(queries) // size, size)).pack(kernels)
        self._is_gated = gates is not None

        if self.writes_cache:
            window = window or getattr(module, "sliding_window", None)
            shape = len(own[0]) // size, len(own[1]) // size, size
            self._spec = Attention(*shape, module.scaling, window, chunk=chunk, bidirectional=bidirectional)
            self.cache = LayerCache.of_attention(self._spec, kernels, source.max_model_len)
            source.shared[SelfAttention, layer_type] = self._spec, self.cache
        else:  # This layer reads the KV cache of the last layer of its type.
            self._spec, self.cache = source.shared[SelfAttention, layer_type]
        self.specs = (self._spec,)

        self._norms, self._wide_norms = _norms(source, order)
        heads = source.ranks.share(len(queries) // size)
        self._sinks = source.floats("sinks")[heads.start : heads.stop].clone() if source.find("sinks") else None

    def __call__(self, step: Step, inputs: Tensor, out: Tensor, add: bool) -> None:
        kernels, spec, cache, plan = step.kernels, self._spec, self.cache.blocks, step.plans[self.cache.kind]
        qkv, attended = step.result("qkv", self._qkv.outputs), step.operand("attended", spec.heads * spec.head_size)
        multiply(step, inputs, self._qkv, qkv)
        for norm, columns in self._wide_norms:
            norm(step, qkv[:, columns], qkv[:, columns])
        angles = step.of_positions(self._rotary) if self._rotary else None
        scales = step.of_positions(self._query_scale) if self._query_scale else None
        kernels.store(qkv, spec, Rotary(*self._norms, angles, scales), cache if self.writes_cache else None, plan)
        kernels.attend(qkv, spec, cache, plan, attended, self._sinks)
        if self._is_gated:
            kernels.gate(attended, qkv[:, -attended.shape[1] :], "sigmoid", attended)
        project(step, attended, self._output, out, add)


def _projections(
    source: LayerSource, heads: int, has_keys: bool
) -> tuple[Matrix, Matrix | None, Matrix | None, Matrix | None]:
    """Return the projection matrices of (queries, output gates, keys, values). Those that are absent are None."""
    size = source.module.head_dim
    if source.find("qkv_proj"):
        joined = source.matrix("qkv_proj")
        keys, values = joined.rows(range(heads * size, len(joined))).halves()
        return joined.rows(range(heads * size)), None, keys, values
    queries, gates = source.matrix("q_proj"), None
    if len(queries) == 2 * heads * size:  # Each head's query is followed by its gate.
        rows = torch.arange(len(queries)).view(heads, 2, size)
        queries, gates = queries.rows(rows[:, 0].flatten()), queries.rows(rows[:, 1].flatten())
    if not has_keys:
        return queries, gates, None, None
    # Some of Gemma 4's layers make their values with the projection of their keys.
    return queries, gates, source.matrix("k_proj"), source.matrix("v_proj", "k_proj")


def _own_heads(source: LayerSource, matrix: Matrix, order: Tensor | None) -> Matrix:
    size = source.module.head_dim
    own = matrix.rows(source.ranks.share(len(matrix) // size, size))
    return own if order is None else own.rows(torch.arange(len(own)).view(-1, size)[:, order].flatten())


def _norms(
    source: LayerSource, order: Tensor | None
) -> tuple[tuple[Norm | None, Norm | None, Norm | None], list[tuple[SplitNorm, slice]]]:
    """Return the per-head norms of (query, key, value), and the norms that span all heads, as in Olmo."""
    size = source.module.head_dim
    names = (
        source.find("q_norm", "q_layernorm", "qk_norm"),
        source.find("k_norm", "k_layernorm", "qk_norm"),
        source.find("v_norm"),
    )
    query, key, value = (source.norm(name, size) if name else None for name in names)
    if query and key and len(query.scale) > size:
        queries, keys = (source.ranks.share(len(norm.scale) // size, size) for norm in (query, key))
        return (None, None, None), [
            (SplitNorm(query, 1, queries, source.ranks), slice(len(queries))),
            (SplitNorm(key, 1, keys, source.ranks), slice(len(queries), len(queries) + len(keys))),
        ]
    if order is not None:
        query, key = (norm and replace(norm, scale=norm.scale[order]) for norm in (query, key))
    return (query, key, value), []
