"""Replaces operations that failed the self-check with their reference implementations."""

from types import MethodType
from typing import NamedTuple

from ..reference import Kernels
from .backend import CudaKernels


class Fallback(NamedTuple):
    """The reference methods to use when one self-check case fails."""

    methods: tuple[str, ...]
    """The names of the methods to replace. Methods that share a memory layout are replaced together."""
    recordable: bool = True
    """Whether a CUDA graph can record the replacements. It cannot if they use values that the host reads or sends."""


_ATTENTION = Fallback(("store", "store_latent", "_attend"), recordable=False)
_EXPERTS = Fallback(("pack_experts", "add_experts"), recordable=False)
FALLBACKS = {
    "norms": Fallback(("rms_norm", "add_rms_norm")),
    "rows": Fallback(("take_rows", "gate")),
    "products": Fallback(("linear", "add_linear", "head_linear")),
    "activations": Fallback(("linear",)),
    "quantized_products": Fallback(("linear", "add_linear", "masked_linear"), recordable=False),
    "fp8_products": Fallback(()),  # The weights are unpacked instead.
    "attention": _ATTENTION,
    "long_attention": _ATTENTION,
    "encoding": Fallback(("layer_norm", *_ATTENTION.methods), recordable=False),
    "copies": Fallback(("copy_blocks",)),
    "routes": Fallback(("route",)),
    "experts": _EXPERTS,
    "busy_experts": _EXPERTS,
    "quantized_experts": _EXPERTS,
    "recurrence": Fallback(("recur",), recordable=False),
    "masks": Fallback(("masked_linear", "apply_masks")),
    "penalties": Fallback(("penalize",)),
    "draws": Fallback(("sample", "draw")),
}


def fall_back(kernels: CudaKernels, case: str) -> None:
    """Switch the operations of a failed self-check case to the reference. Call it before any weight is packed."""
    methods, recordable = FALLBACKS[case]
    for name in methods:
        setattr(kernels, name, MethodType(getattr(Kernels, name), kernels))
    kernels.recordable &= recordable
    kernels.multiplies_in_fp8 &= case != "fp8_products"
