"""What a fused layer is built from: transformers' module for its settings, and the checkpoint for its tensors."""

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
class Source:
    """`module` is on the meta device, so it has shapes and no values."""

    module: Any
    decoder: Any
    """The module that holds all the layers."""
    weights: Weights
    kernels: Kernels
    ranks: TensorParallel
    max_model_len: int
    norm_offset: float = 0
    """Some families store a norm's scale less one."""
    quantization: Kind | None = None
    """What dense matrices are rounded to."""
    adapters: AdapterSlots | None = None
    prefix: str = ""
    shared: dict[Any, Any] = field(default_factory=dict)
    """What a layer leaves for later ones."""
    used: set[str] = field(default_factory=set)

    def __getitem__(self, name: str) -> "Source":
        return replace(self, module=self.module.get_submodule(name), prefix=f"{self.prefix}{name}.")

    @property
    def config(self) -> Any:
        return self.decoder.config

    def find(self, *names: str) -> str | None:
        """The first of these that the module has. Families differ in what they call the same thing."""
        return next((name for name in names if getattr(self.module, name, None) is not None), None)

    def stored(self, name: str, expert: int | None = None) -> Tensor:
        owner, _, attribute = name.rpartition(".")
        shape = tuple(getattr(self.module.get_submodule(owner), attribute).shape)
        self.used.add(self.prefix + name)
        return self.weights.read(self.prefix + name, shape if expert is None else shape[1:], expert)

    def weight(
        self, name: str, shape: tuple[int, int], expert: int | None = None, *, transposed: bool = False
    ) -> Tensor | Quantized:
        """An [outputs, inputs] matrix, dense or not. A `transposed` one is [inputs, outputs] to transformers."""
        self.used.add(name := self.prefix + name)
        if quantized := self.weights.quantized(name, shape, expert, transposed=transposed):
            return quantized
        return self.weights.read(name, shape[::-1], expert).T if transposed else self.weights.read(name, shape, expert)

    def floats(self, name: str) -> Tensor:
        return placed(self.stored(name), self.kernels, torch.float32)

    def matrix(self, *names: str) -> Matrix:
        """The linear layer that has one of these names."""
        linear = self[self.find(*names) or names[0]]
        bias = linear.stored("bias") if linear.find("bias") else None
        origin = self.adapters.origin(linear.prefix[:-1], *linear.module.weight.shape) if self.adapters else None
        return Matrix(linear.weight("weight", tuple(linear.module.weight.shape)), bias, self.quantization, origin)

    def norm(self, name: str, size: int = 0, *, offset: float | None = None) -> Norm:
        """`size` is for one that has no scale."""
        norm = self[name]
        epsilon = float(getattr(norm.module, norm.find("variance_epsilon") or "eps"))
        if not norm.find("weight"):
            return Norm(torch.ones(size, device=self.kernels.device), epsilon)
        return Norm(norm.floats("weight") + (self.norm_offset if offset is None else offset), epsilon)
