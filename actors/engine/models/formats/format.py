"""The interface of a quantization format, and the checks that all formats share."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
import torch
from torch import Tensor

from .....kernels.quantized import SMALLEST_GROUP, Quantized, Scheme
from .....params.errors import InputError

Settings = TypeVar("Settings")
Shape = tuple[int, int]


@dataclass(frozen=True)
class Stored:
    """Access to the stored tensors of one matrix. Most are named by a suffix, such as `weight_scale` for `weight`."""

    name: str
    """The dense matrix's name, such as `layers.0.mlp.up_proj.weight` or `layers.0.mlp.experts.down_proj`."""
    find: Callable[[str], Tensor | None]
    """Returns a tensor by name, or None. For stacked experts it returns one expert's slice."""
    transposed: bool = False
    """Whether the dense matrix would be stored as [inputs, outputs]."""

    def sibling(self, name: str) -> str:
        return f"{self.name.rpartition('.')[0]}.{name}"

    def require(self, name: str, dtype: torch.dtype | None = None, shape: Sequence[int] | None = None) -> Tensor:
        tensor = self.find(name)
        if tensor is None:
            raise InputError(f"the files lack the tensor {name}")
        if dtype not in (None, tensor.dtype):
            raise InputError(f"{name} is {tensor.dtype}, and the config implies {dtype}".replace("torch.", ""))
        if shape is not None and tensor.shape != tuple(shape):
            raise InputError(f"{name} has the shape {list(tensor.shape)}, and the config implies {list(shape)}")
        return tensor

    def require_groups_in_order(self, name: str, inputs: int, group: int) -> None:
        """Raise InputError if the group index tensor `name` (g_idx) exists and reorders the inputs' groups."""
        order = self.find(name)
        if order is not None and len(order) and not torch.equal(order.long(), torch.arange(inputs) // group):
            raise InputError(f"{name} shuffles the groups, as desc_act and actorder do, which is not implemented")


class QuantizedFormat(ABC):
    """A quantization format. It is built from a `quantization_config`, and refuses options that it cannot run."""

    schemes: list[Scheme]
    """Every quantization scheme that the config allows."""

    @abstractmethod
    def __init__(self, described: dict[str, Any]) -> None: ...

    @abstractmethod
    def read(self, stored: Stored, shape: Shape) -> Quantized | None:
        """Read a quantized matrix, or return None if it was left dense.

        The stored tensors decide which it is, since configs' lists of modules are often wrong.
        """

    @abstractmethod
    def expected(self, module: str) -> Scheme | None:
        """Return the scheme that the config gives a linear layer, such as `layers.0.mlp.up_proj`, or None if dense."""


def parse(described: dict[str, Any], settings: type[Settings]) -> Settings:
    try:
        return msgspec.convert(described, settings)
    except msgspec.ValidationError as error:
        raise InputError(f"a quantization_config that cannot be read ({error})") from error


def require(option: str, value: object, *implemented: object) -> None:
    if value not in implemented:
        only = " or ".join(map(json.dumps, implemented))
        raise InputError(f"{option} set to {json.dumps(value)}, and only {only} is implemented")


def require_unset(**options: object) -> None:
    for option, value in options.items():
        if value:
            raise InputError(f"{option} set, which is not implemented")


def checked_group(option: str, size: int | None) -> int | None:
    """Validate a quantization group size. Return None for one group per row, which configs also write as -1."""
    if size is None or size == -1:
        return None
    if size <= 0 or size % SMALLEST_GROUP:
        raise InputError(f"{option} set to {size}, and only multiples of {SMALLEST_GROUP} are implemented")
    return size


def group_of(name: str, count: int, inputs: int, groups: Sequence[int | None]) -> int:
    """Return the size in `groups` that gives `count` scales for a row of `inputs` values, or raise InputError."""
    for group in groups:
        if -(-inputs // (group or inputs)) == count:
            return min(group or inputs, inputs)
    sizes = " or ".join(str(group or inputs) for group in groups)
    raise InputError(f"{name} has {count} scales for {inputs} inputs, and the config implies groups of {sizes}")


def nibbles_of(words: Tensor) -> Tensor:
    """Unpack each int32 into its eight 4-bit values, lowest first, along the last axis."""
    pairs = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
