"""What the kernels are told about a layer. Their tensors are float32 unless they are a `Weight`."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from .quantized import Quantized

Function = Literal["silu", "gelu", "gelu_tanh", "relu2", "sigmoid", "swiglu_oai"]


@dataclass(frozen=True, slots=True)
class Activation:
    """What follows the first product of a feed-forward layer."""

    function: Function = "silu"
    gated: bool = True
    """The matrix has the rows of the gate, then those that it gates."""
    alpha: float = 1.0
    limit: float = math.inf
    """For swiglu_oai, which is gate * sigmoid(alpha * gate) * (value + 1), with both clamped to the limit."""


@dataclass(slots=True)
class Weight:
    """A linear layer, in the layout that its backend likes."""

    matrix: Tensor | Quantized
    bias: Tensor | None
    outputs: int
    """After the activation, if it has one."""
    activation: Activation | None = None


@dataclass(slots=True)
class Norm:
    """An RMS norm."""

    scale: Tensor
    epsilon: float
    groups: int = 1
    """A row is so many equal parts, each of which is normed by itself."""


@dataclass(slots=True)
class LayerNorm:
    """A norm that subtracts each row's mean first, and adds a bias last."""

    scale: Tensor
    bias: Tensor
    epsilon: float


@dataclass(slots=True)
class Rotary:
    """What happens to each head between its projection and the cache, in this order."""

    query_norm: Norm | None = None
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    """The three have one epsilon. Queries and keys have a norm together or not at all, where a layer has both."""
    angles: Tensor | None = None
    """[tokens, 2, angles]: the cosines, then the sines. They turn the two halves of a head's first 2 * angles."""
    query_scales: Tensor | None = None
    """[tokens]"""


@dataclass(frozen=True, slots=True)
class Attention:
    """The shape and the rules of one attention layer."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int | None = None
    """A token sees itself and the window - 1 tokens before it."""
    softcap: float | None = None
    chunk: int | None = None
    """A token sees only those with the same position // chunk."""
    latent: int = 0
    """If set, there is one key and no value: a key's last `latent` values serve as its value."""
    bidirectional: bool = False
    """A token sees forward too, up to its entry in the batch's `last_visible`."""
    cached: bool = True
    """False for an encoder, whose texts are whole in one step."""
    biased: bool = False
    """In an encoder, each score gets a bias for its head and for the distance from the query to the key."""

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size


@dataclass(slots=True)
class Routing:
    """How each token's experts, and their shares of its result, follow from the router's scores."""

    per_token: int
    function: Literal["softmax", "sigmoid"]
    normalized: bool
    """The shares of the chosen experts add up to one, before they are scaled."""
    scales: Tensor
    """[experts], which multiply the shares."""
    bias: Tensor | None = None
    """[experts], added to the shares only to choose among them."""
    groups: int = 1
    kept_groups: int = 1
    """Experts come only from the groups whose two best add up to the most."""


@dataclass(slots=True)
class Experts:
    """One rank's experts, in the layout that its backend likes."""

    up: Any
    down: Any
    first: int
    """The router's number for the first of them. Those of other ranks add nothing."""
    count: int
    scales_inputs: bool = False
    """A share multiplies what goes into its expert, and not what comes out."""
    activation: Activation = Activation()
    """The one that `up` was packed with."""


@dataclass(slots=True)
class Convolution:
    """A causal convolution of each channel by itself. Its state is its last inputs."""

    weight: Tensor
    """[taps, channels]. The last tap meets the token itself."""
    bias: Tensor
    """[channels]"""


@dataclass(slots=True)
class ShortConvolution:
    """LFM2's. A row is [b, c, x], and the result is c * convolution(b * x)."""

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
    """Of one head's result, which SiLU of z then gates."""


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
    """The step is softplus(dt + step_bias), clamped to these."""
    skip: Tensor
    """[heads]: how much of x goes straight into the result, which SiLU of z then gates."""


Recurrence = ShortConvolution | DeltaNet | Mamba
