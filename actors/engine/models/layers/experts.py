"""A mixture of experts, with the shared expert that some families put beside it."""

from dataclasses import replace
from typing import Literal

import torch
from torch import Tensor

from .....kernels.specs import Activation, Experts, Routing
from ..matrix import Matrix, pack_experts
from ..source import LayerSource
from ..step import Step
from .feed_forward import FUNCTIONS, FeedForward, activation_name
from .residual import Layer


class MixtureOfExperts(Layer):
    def __init__(
        self, source: LayerSource, router: Matrix, routing: Routing, experts: Experts, shared: FeedForward | None = None
    ) -> None:
        self._router, self._routing, self._experts = router.pack_router(source.kernels), routing, experts
        self._shared = shared
        self._latent = None
        if hasattr(source.module, "fc1_latent_proj") and source["fc1_latent_proj"].find("weight"):
            # Nemotron's experts may work on narrower rows. The ranks' results are summed, so one has the bias.
            down, up = source.matrix("fc1_latent_proj"), source.matrix("fc2_latent_proj")
            self._latent = (
                down.pack(source.kernels),
                (replace(up, bias=None) if source.ranks.rank else up).pack(source.kernels),
            )
        self.specs = (routing, experts.activation, *(shared.specs if shared else ()))

    def __call__(self, step: Step, inputs: Tensor, out: Tensor, add: bool) -> None:
        if self._shared is not None:
            self._shared(step, inputs, out, add)
        elif not add:
            out.zero_()
        self.add_routed(step, inputs, inputs, out)

    def add_routed(self, step: Step, scored: Tensor, inputs: Tensor, out: Tensor) -> None:
        kernels = step.kernels
        chosen, shares = kernels.route(scored, self._router, self._routing)
        if self._latent is None:
            kernels.add_experts(inputs, self._experts, chosen, shares, out)
            return
        down, up = self._latent
        narrow, total = step.operand("latent", down.outputs), step.result("latent total", down.outputs).zero_()
        kernels.linear(inputs, down, narrow)
        kernels.add_experts(narrow, self._experts, chosen, shares, total)
        kernels.convert(total, narrow)
        kernels.add_linear(narrow, up, out)


def feed_forward(source: LayerSource, function: Literal["softmax", "sigmoid"] = "softmax") -> Layer:
    """Build a feed-forward layer: a mixture of experts if the module has experts, and otherwise dense."""
    if not source.find("experts"):
        return FeedForward(source)
    return mixture(source, function, load_experts(source["experts"]), shared_expert(source))


def mixture(
    source: LayerSource,
    function: Literal["softmax", "sigmoid"],
    experts: Experts,
    shared: FeedForward | None,
    *,
    normalized: bool = True,
) -> MixtureOfExperts:
    name = source.find("gate", "router") or "gate"
    router, matrix = source[name], source.matrix(name)
    scale = getattr(router.module, "routed_scaling_factor", 1.0)
    routing = Routing(
        per_token=router.module.top_k,
        function=function,
        normalized=getattr(router.module, "norm_topk_prob", normalized),
        scales=torch.full((len(matrix),), float(scale), device=source.kernels.device),
        bias=router.floats("e_score_correction_bias") if router.find("e_score_correction_bias") else None,
        groups=getattr(router.module, "num_group", 1),
        kept_groups=getattr(router.module, "topk_group", 1),
    )
    return MixtureOfExperts(source, matrix, routing, experts, shared)


def shared_expert(source: LayerSource) -> FeedForward | None:
    name = source.find("shared_expert", "shared_experts")
    gate = source.matrix("shared_expert_gate") if source.find("shared_expert_gate") else None
    return FeedForward(source[name], gate and replace(gate, quantize_to=None)) if name else None


def load_experts(source: LayerSource, activation: Activation | None = None, *, transposed: bool = False) -> Experts:
    """Load and pack this rank's experts.

    `transposed` experts are stored as [experts, inputs, outputs]. With swiglu_oai, gate and value rows alternate.
    """
    first = source.find("gate_up_proj") or "up_proj"
    activation = activation or Activation(FUNCTIONS[activation_name(source.config)], gated=first == "gate_up_proj")
    own = source.ranks.share(len(source.module.down_proj))
    ups, downs = ([_expert(source, name, index, transposed) for index in own] for name in (first, "down_proj"))
    if activation.function == "swiglu_oai":
        ups = [up.rows(torch.arange(len(up)).view(-1, 2).T.flatten()) for up in ups]
    return Experts(
        pack_experts(ups, source.kernels, activation),
        pack_experts(downs, source.kernels),
        own.start,
        len(own),
        activation=activation,
    )


def _expert(source: LayerSource, name: str, index: int, transposed: bool) -> Matrix:
    """Read one expert's matrix, from a stacked tensor or, as most checkpoints have it, from tensors of its own."""
    outputs, inputs = getattr(source.module, name).shape[1:][:: -1 if transposed else 1]
    if source.prefix + name in source.weights:
        weight = source.weight(name, (outputs, inputs), index, transposed=transposed)
        bias = source.stored(f"{name}_bias", index) if source.find(f"{name}_bias") else None
        return Matrix(weight, bias, source.quantization)
    source.used.add(source.prefix + name)
    parts = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
    shape = outputs // len(parts), inputs
    weights = (source.weight(f"{index}.{part}.weight", shape) for part in parts)
    return Matrix.stack([Matrix(weight, None, source.quantization) for weight in weights])
