"""The inputs for building a fused layer: transformers' module for its settings, and the checkpoint's tensors."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ....kernels.quantized import Kind, Quantized
from ....kernels.reference import Kernels
from ....kernels.specs import Norm
from .lora.slots import AdapterSlots
from .matrix import Matrix, placed
from .tensor_parallel import TensorParallel
from .weights import Weights


@dataclass(frozen=True)
class LayerSource:
    """A transformers module paired with the checkpoint's weights, from which a fused layer is built.

    `module` is on the meta device, so it has shapes and no values. Indexing by name gives a submodule's Source.
    """

    module: Any
    decoder: Any
    """The module that holds all the layers."""
    weights: Weights
    kernels: Kernels
    ranks: TensorParallel
    max_model_len: int
    norm_offset: float = 0
    """Added to each norm's stored scale, since some families store the scale minus one."""
    quantization: Kind | None = None
    """The type to which dense matrices are quantized as they load, if any."""
    adapters: AdapterSlots | None = None
    prefix: str = ""
    shared: dict[Any, Any] = field(default_factory=dict)
    """Objects that a layer leaves for later layers to share, such as a rotary embedding or a KV cache."""
    used: set[str] = field(default_factory=set)

    def __getitem__(self, name: str) -> "LayerSource":
        return replace(self, module=self.module.get_submodule(name), prefix=f"{self.prefix}{name}.")

    @property
    def config(self) -> Any:
        return self.decoder.config

    def find(self, *names: str) -> str | None:
        """Return the first of `names` that the module has, or None. Families name the same part differently."""
        return next((name for name in names if getattr(self.module, name, None) is not None), None)

    def stored(self, name: str, expert: int | None = None) -> Tensor:
        owner, _, attribute = name.rpartition(".")
        shape = tuple(getattr(self.module.get_submodule(owner), attribute).shape)
        self.used.add(self.prefix + name)
        return self.weights.read(self.prefix + name, shape if expert is None else shape[1:], expert)

    def weight(
        self, name: str, shape: tuple[int, int], expert: int | None = None, *, transposed: bool = False
    ) -> Tensor | Quantized:
        """Read an [outputs, inputs] matrix, dense or quantized. transformers stores a `transposed` one the
        other way.
        """
        self.used.add(name := self.prefix + name)
        if quantized := self.weights.quantized(name, shape, expert, transposed=transposed):
            return quantized
        return self.weights.read(name, shape[::-1], expert).T if transposed else self.weights.read(name, shape, expert)

    def floats(self, name: str) -> Tensor:
        return placed(self.stored(name), self.kernels, torch.float32)

    def matrix(self, *names: str) -> Matrix:
        """Read the linear layer that has the first of these names to exist."""
        linear = self[self.find(*names) or names[0]]
        bias = linear.stored("bias") if linear.find("bias") else None
        origin = self.adapters.origin(linear.prefix[:-1], *linear.module.weight.shape) if self.adapters else None
        return Matrix(linear.weight("weight", tuple(linear.module.weight.shape)), bias, self.quantization, origin)

    def norm(self, name: str, size: int = 0, *, offset: float | None = None) -> Norm:
        """Read the RMS norm `name`. `size` is its width, needed only if it has no learned scale."""
        norm = self[name]
        epsilon = float(getattr(norm.module, norm.find("variance_epsilon") or "eps"))
        if not norm.find("weight"):
            return Norm(torch.ones(size, device=self.kernels.device), epsilon)
        return Norm(norm.floats("weight") + (self.norm_offset if offset is None else offset), epsilon)
