"""The layers that only Gemma 4 has."""

import torch
from torch import Tensor

from .....kernels.specs import Norm, Routing
from ..matrix import placed
from ..source import LayerSource
from ..step import Step
from .experts import MixtureOfExperts, load_experts
from .feed_forward import FUNCTIONS, FeedForward, activation_name
from .residual import Layer, project


class DenseBesideExperts(Layer):
    """Gemma 4's dense feed-forward layer in parallel with a mixture of experts.

    The dense layer, the router and the experts each have their own norm. `inputs` is normed for the dense layer.
    """

    is_split = False

    def __init__(self, source: LayerSource) -> None:
        router, self._ranks = source["router"], source.ranks
        routing = Routing(source.config.top_k_experts, "softmax", True, router.floats("per_expert_scale"))
        self._dense = FeedForward(source["mlp"])
        self._sparse = MixtureOfExperts(source, router.matrix("proj"), routing, load_experts(source["experts"]))
        self._before_router = Norm(router.floats("scale") * router.module.scalar_root_size, router.module.eps)
        self._before_experts = source.norm("pre_feedforward_layernorm_2")
        self._after_dense, self._after_experts = (source.norm(f"post_feedforward_layernorm_{part}") for part in (1, 2))
        self.specs = (*self._dense.specs, *self._sparse.specs)

    def __call__(self, step: Step, inputs: Tensor, out: Tensor, add: bool) -> None:
        kernels, hidden, width = step.kernels, step.carried["hidden"], inputs.shape[1]
        part, scored = step.result("part", width), step.operand("scored", width)
        self._dense(step, inputs, part, add=False)
        self._ranks.sum(part)
        (kernels.add_rms_norm if add else kernels.rms_norm)(part, self._after_dense, out)
        kernels.rms_norm(hidden, self._before_router, scored)
        kernels.rms_norm(hidden, self._before_experts, inputs)
        self._sparse.add_routed(step, scored, inputs, part.zero_())
        self._ranks.sum(part)
        kernels.add_rms_norm(part, self._after_experts, out)


class PerLayerEmbedding:
    """Gemma 4's per-layer embeddings: a small extra input to each layer, from a table and the token's embedding."""

    def __init__(self, source: LayerSource) -> None:
        config, kernels = source.config, source.kernels
        self._table = placed(source.stored("embed_tokens_per_layer.weight"), kernels)
        self._table_scale = float(torch.tensor(config.hidden_size_per_layer_input**0.5).to(kernels.dtype))
        self._projection = source.matrix("per_layer_model_projection").pack(kernels)
        norm, layers = source.norm("per_layer_projection_norm"), config.num_hidden_layers
        # The projection should be divided by the square root of the width. The norm's epsilon absorbs that.
        self._norm = Norm(norm.scale.repeat(layers), norm.epsilon * config.hidden_size, layers)

    def __call__(self, step: Step) -> None:
        kernels, hidden, width = step.kernels, step.carried["hidden"], self._projection.outputs
        inputs, projected = step.operand("normed", hidden.shape[1]), step.result("projected", width)
        total = step.carried["per layer"] = step.result("per layer", width)
        kernels.convert(hidden, inputs)
        kernels.linear(inputs, self._projection, projected)
        kernels.take_rows(self._table, step.tokens, total, self._table_scale)
        kernels.add_rms_norm(projected, self._norm, total, 0.5**0.5)


class PerLayerInput(Layer):
    is_split = False

    def __init__(self, source: LayerSource) -> None:
        self._gate = source.matrix("per_layer_input_gate").pack(source.kernels)
        self._projection = source.matrix("per_layer_projection").pack(source.kernels)
        self._function = FUNCTIONS[activation_name(source.config)]
        self._columns = slice(
            source.module.layer_idx * self._gate.outputs, (source.module.layer_idx + 1) * self._gate.outputs
        )

    def __call__(self, step: Step, inputs: Tensor, out: Tensor, add: bool) -> None:
        gates, gated = step.result("gates", self._gate.outputs), step.operand("inner", self._gate.outputs)
        step.kernels.linear(inputs, self._gate, gates)
        step.kernels.gate(step.carried["per layer"][:, self._columns], gates, self._function, gated)
        project(step, gated, self._projection, out, add)
