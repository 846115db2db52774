"""What runs in place of the operations whose case of the self-check has failed."""

from types import MethodType
from typing import NamedTuple

from ..reference import Kernels
from .backend import CudaKernels


class Fallback(NamedTuple):
    methods: tuple[str, ...]
    """The reference's methods, which replace the backend's. Those that share a layout go together."""
    recordable: bool = True
    """Whether a CUDA graph can hold them. It cannot if they depend on values that the host reads or sends."""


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
    """Replace the operations that a case covers, and keep all others. Call it before any weight is packed."""
    methods, recordable = FALLBACKS[case]
    for name in methods:
        setattr(kernels, name, MethodType(getattr(Kernels, name), kernels))
    kernels.recordable &= recordable
    kernels.multiplies_in_fp8 &= case != "fp8_products"
