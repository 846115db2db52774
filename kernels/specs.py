"""Descriptions of layers for the kernels. Their tensors are float32, except those in a `Weight`."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from .quantized import Quantized

Function = Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid", "swiglu_oai"]


@dataclass(frozen=True, slots=True)
class Activation:
    """The activation function after a feed-forward layer's first matrix product."""

    function: Function = "silu"
    gated: bool = True
    """Whether the activation is gated. The matrix then has the gate's rows first, and the value's rows after them."""
    alpha: float = 1.0
    limit: float = math.inf
    """The clamp of swiglu_oai, which is gate * sigmoid(alpha * gate) * (value + 1), for both gate and value."""


@dataclass(slots=True)
class Weight:
    """A linear layer's matrix, bias and activation, packed in its backend's layout."""

    matrix: Tensor | Quantized
    bias: Tensor | None
    outputs: int
    """The number of outputs after the activation. A gated activation halves the matrix's rows."""
    activation: Activation | None = None


@dataclass(slots=True)
class Norm:
    """An RMS norm."""

    scale: Tensor
    epsilon: float
    groups: int = 1
    """The number of equal parts of a row, each of which is normalized separately."""


@dataclass(slots=True)
class LayerNorm:
    """A norm that subtracts each row's mean first, and adds a bias last."""

    scale: Tensor
    bias: Tensor
    epsilon: float


@dataclass(slots=True)
class Rotary:
    """The norms, rotary embedding and scaling applied to attention heads after their projection, in that order."""

    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    """The norm of each value head. All three norms share one epsilon, and queries and keys both have one or neither."""
    angles: Tensor | None = None
    """The rotary cosines and sines, as [tokens, 2, n]. They rotate the two halves of a head's first 2 * n values."""
    query_scales: Tensor | None = None
    """A factor for each token's queries, as [tokens]."""


@dataclass(frozen=True, slots=True)
class Attention:
    """The shape and the rules of one attention layer."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    """The sliding window's size: a token attends to itself and the window - 1 tokens before it."""
    softcap: float | None = None
    chunk: int | None = None
    """The chunk size of chunked attention: a token attends only to tokens with the same position // chunk."""
    latent: int = 0
    """The latent size in multi-head latent attention, or 0. The one key's last `latent` entries serve as the value."""
    bidirectional: bool = False
    """Whether a token also attends forward, up to its entry in the batch's `last_visible`."""
    cached: bool = True
    """Whether the layer uses the KV cache. An encoder does not, since it processes whole texts in one step."""
    biased: bool = False
    """Whether an encoder adds a relative position bias, by head and query-key distance, to each attention score."""

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size


@dataclass(slots=True)
class Routing:
    """How an MoE router's scores determine each token's experts and their weights."""

    per_token: int
    function: Literal["softmax", "sigmoid"]
    normalized: bool
    """Whether the chosen experts' weights are normalized to sum to one, before `scales` is applied."""
    scales: Tensor
    """A factor for each expert's weight, as [experts]."""
    bias: Tensor | None = None
    """A bias for each expert, as [experts], which affects which experts are chosen but not their weights."""
    groups: int = 1
    kept_groups: int = 1
    """How many groups experts may be chosen from. Groups are ranked by the sum of their two best scores."""


@dataclass(slots=True)
class Experts:
    """The experts of an MoE layer that one rank holds, packed in its backend's layout."""

    up: Any
    down: Any
    first: int
    """The router's index of this rank's first expert. Experts of other ranks are skipped."""
    count: int
    scales_inputs: bool = False
    """Whether a routing weight multiplies its expert's input instead of its output."""
    activation: Activation = Activation()
    """The activation that `up` was packed with."""


@dataclass(slots=True)
class Convolution:
    """A depthwise causal convolution. Its state is its last inputs."""

    weight: Tensor
    """The filter, as [taps, channels]. The last tap applies to the current token."""
    bias: Tensor
    """The bias, as [channels]."""


@dataclass(slots=True)
class ShortConvolution:
    """LFM2's gated short convolution. An input row is [b, c, x], and the result is c * convolution(b * x)."""

    convolution: Convolution


@dataclass(slots=True)
class DeltaNet:
    """A gated delta net. A row is [q, k, v, z, b, a], of which q, k and v go through the convolution and SiLU."""

    convolution: Convolution
    key_heads: int
    heads: int
    key_size: int
    head_size: int
    decay: Tensor
    """[heads], negative. At each token the state shrinks by exp(decay * softplus(a + step_bias))."""
    step_bias: Tensor
    norm: Norm
    """The RMS norm of each head's result, which is then gated by SiLU(z)."""


@dataclass(slots=True)
class Mamba:
    """Mamba 2, up to its norm. A row is [x, b, c, z, dt], of which x, b and c go through the convolution and SiLU."""

    convolution: Convolution
    groups: int
    heads: int
    state_size: int
    head_size: int
    decay: Tensor
    """[heads], negative. At each token the state shrinks by exp(decay * step)."""
    step_bias: Tensor
    step_limits: tuple[float, float]
    """The lower and upper clamp of the step size, softplus(dt + step_bias)."""
    skip: Tensor
    """[heads]: how much of x goes straight into the result, which SiLU of z then gates."""


Recurrence = ShortConvolution | DeltaNet | Mamba
