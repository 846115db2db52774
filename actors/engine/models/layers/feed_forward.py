"""The dense feed-forward layer."""

from typing import Any

from torch import Tensor

from .....kernels.specs import Activation, Function
from ..joined import multiply, pack_joined
from ..matrix import Matrix
from ..source import LayerSource
from ..step import Step
from .residual import Layer, project

FUNCTIONS: dict[str, Function] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "relu2": "relu2",
}
"""The kernels' activation function for each of transformers' names."""


def activation_name(config: Any) -> str:
    keys = ("hidden_activation", "mlp_hidden_act", "hidden_act")
    # A file may have keys that its type does not know, and that transformers ignores.
    return next((getattr(config, key) for key in keys if hasattr(type(config), key)), "silu")


class FeedForward(Layer):
    def __init__(self, source: LayerSource, gate: Matrix | None = None) -> None:
        """Load this rank's share of the layer. The sigmoid of `gate`, which has one output, scales the result."""
        if joined := source.find("gate_up_proj", "input_linear"):
            parts = list(source.matrix(joined).halves())
        else:
            parts = [
                source.matrix(name) for name in (source.find("gate_proj", "w1"), source.find("up_proj", "w3")) if name
            ]
        down = source.matrix("down_proj", "w2", "output_linear")
        own = down.share_of_inputs(source.ranks)
        activation = Activation(FUNCTIONS[activation_name(source.config)], gated=len(parts) == 2)
        self._up = pack_joined([part.rows(own) for part in parts], source.kernels, activation)
        self._down = down.columns(own).pack(source.kernels)
        self._gate = None if gate is None else gate.pack(source.kernels)
        self.specs = (activation,)

    def __call__(self, step: Step, inputs: Tensor, out: Tensor, add: bool) -> None:
        inner = step.operand("inner", self._up.outputs)
        multiply(step, inputs, self._up, inner)
        if self._gate is not None:
            gates = step.result("gates", 1)
            step.kernels.linear(inputs, self._gate, gates)
            step.kernels.gate(inner, gates, "sigmoid", inner)
        project(step, inner, self._down, out, add)
