"""DeepSeek's multi-head latent attention (MLA). The cache holds each token's latent, never its expanded heads."""

import torch
from torch import Tensor

from .....kernels.specs import Attention, Rotary
from ..cache import LayerCache
from ..matrix import placed
from ..source import LayerSource
from ..step import Step
from .residual import Layer, project
from .rotary import RotaryEmbedding, halves_from_pairs


class LatentAttention(Layer):
    """Latent attention with absorbed weights: the key expansion applies to the queries, the value one to the output."""

    cache: LayerCache
    writes_cache = True

    def __init__(self, source: LayerSource) -> None:
        module, kernels = source.module, source.kernels
        plain, turned, latent = module.qk_nope_head_dim, module.qk_rope_head_dim, module.kv_lora_rank
        heads = source.ranks.share(module.num_heads)
        order = halves_from_pairs(turned, turned // 2) if source.config.rope_interleave else torch.arange(turned)
        self._rotary = RotaryEmbedding.of(source)

        self._compress_queries = None
        if source.find("q_a_proj"):
            self._compress_queries = source.matrix("q_a_proj").pack(kernels), source.norm("q_a_layernorm")
        queries = source.matrix("q_b_proj", "q_proj")
        self._queries = queries.rows(source.ranks.share(module.num_heads, plain + turned)).pack(kernels)
        keys = source.matrix("kv_a_proj_with_mqa").rows(torch.cat([latent + order, torch.arange(latent)]))
        self._keys, self._key_norm = keys.pack(kernels), source.norm("kv_a_layernorm")

        expansion = source.matrix("kv_b_proj").dense().unflatten(0, (module.num_heads, -1))[heads.start : heads.stop]
        absorb = expansion.new_zeros(len(heads), turned + latent, plain + turned)
        absorb[:, torch.arange(turned), plain + order] = 1
        absorb[:, turned:, :plain] = expansion[:, :plain].mT
        self._absorb = kernels.pack_heads(placed(absorb, kernels))
        self._expand = kernels.pack_heads(placed(expansion[:, plain:], kernels))
        self._values_width = len(heads) * module.v_head_dim
        output = source.matrix("o_proj").columns(source.ranks.share(module.num_heads, module.v_head_dim))
        self._output = output.pack(kernels)

        self._spec = Attention(len(heads), 1, turned + latent, module.scaling, latent=latent)
        self.cache = LayerCache.of_attention(self._spec, kernels, source.max_model_len)
        self.specs = (self._spec,)

    def __call__(self, step: Step, inputs: Tensor, out: Tensor, add: bool) -> None:
        kernels, spec, cache, plan = step.kernels, self._spec, self.cache.blocks, step.plans[self.cache.kind]
        keys, queries = step.result("keys", spec.head_size), step.result("qkv", spec.heads * spec.head_size)
        kernels.linear(inputs, self._keys, keys)
        kernels.head_linear(self._project_queries(step, inputs), self._absorb, queries)
        rotary = Rotary(key_norm=self._key_norm, angles=step.of_positions(self._rotary))
        kernels.store_latent(queries, keys, spec, rotary, cache, plan)
        attended, values = (
            step.operand("attended", spec.heads * spec.latent),
            step.operand("values", self._values_width),
        )
        kernels.attend(queries, spec, cache, plan, attended)
        kernels.head_linear(attended, self._expand, values)
        project(step, values, self._output, out, add)

    def _project_queries(self, step: Step, inputs: Tensor) -> Tensor:
        if self._compress_queries is not None:
            weight, norm = self._compress_queries
            compressed = step.result("compressed", weight.outputs)
            step.kernels.linear(inputs, weight, compressed)
            inputs = step.operand("normed compressed", weight.outputs)
            step.kernels.rms_norm(compressed, norm, inputs)
        queries = step.operand("queries", self._queries.outputs)
        step.kernels.linear(inputs, self._queries, queries)
        return queries
