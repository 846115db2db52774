"""Estimates the memory that a model's weights take, from the shapes of its modules."""

from collections.abc import Callable

import torch

from ....kernels.quantized import Scheme


def held_bytes(layers: torch.nn.Module, expected: Callable[[str], Scheme | None], dtype: torch.dtype) -> int:
    """Return the bytes that a decoder's layers take in memory.

    `expected` gives each linear layer's quantization scheme, by a name that starts with `layers.`.
    """
    total = 0
    for name, parameter in layers.named_parameters("layers"):
        owner, _, attribute = name.rpartition(".")
        scheme = None
        if parameter.ndim == 3 and owner.endswith("experts"):
            scheme = expected(module_name(name, 0))
        elif attribute == "weight" and isinstance(layers.get_submodule(owner.removeprefix("layers.")), torch.nn.Linear):
            scheme = None if owner.endswith("kv_b_proj") else expected(owner)  # Latent attention keeps this one dense.
        total += matrix_bytes(parameter.shape, scheme, dtype)
    return total


def matrix_bytes(shape: torch.Size, scheme: Scheme | None, dtype: torch.dtype) -> int:
    if scheme is None:
        return shape.numel() * dtype.itemsize
    groups = shape[:-1].numel() * -(-shape[-1] // (scheme.group or shape[-1]))
    return shape.numel() * scheme.bits // 8 + groups * ((4 if scheme.bits == 8 else 2) + scheme.has_zeros)


def module_name(tensor: str, expert: int | None) -> str:
    """Return the name that quantization configs use for a tensor's linear layer. Each expert counts as a module."""
    owner, _, attribute = tensor.rpartition(".")
    return owner if expert is None else f"{owner}.{expert}.{attribute.replace('gate_up_proj', 'up_proj')}"
