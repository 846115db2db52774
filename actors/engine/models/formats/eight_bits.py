"""Reads an int8 or FP8 (e4m3) matrix with its scales, as compressed-tensors and FP8 checkpoints store it."""

from collections.abc import Sequence

import torch

from .....kernels.quantized import Kind, Quantized
from .....params.errors import InputError
from .format import Shape, Stored

Block = tuple[int | None, int | None]
"""How many outputs and how many inputs share one scale. None means all of them."""

WHOLE: Block = None, None
ROW: Block = 1, None
_KINDS: dict[torch.dtype, Kind] = {torch.int8: "int8", torch.float8_e4m3fn: "fp8"}


def read_eight_bits(stored: Stored, shape: Shape, blocks: Sequence[Block]) -> Quantized | None:
    """Read an 8-bit matrix, or return None if it is dense. Its scales' shape tells which of `blocks` it uses."""
    codes = stored.find(stored.name)
    if codes is None or codes.dtype not in _KINDS:
        return None
    name = f"{stored.name}_scale_inv"  # Despite the name, these scales also multiply.
    name = name if stored.find(name) is not None else f"{stored.name}_scale"
    scales = stored.require(name)
    if scales.dtype.itemsize == 1:  # The scales are stored as exponents (e8m0).
        scales = powers_of_two(scales.view(torch.uint8))
    if stored.transposed or (codes.shape != shape and not stored.name.endswith(".weight")):
        codes, scales = stored.require(stored.name, shape=shape[::-1]).t(), scales.t()
    else:
        stored.require(stored.name, shape=shape)
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    outputs, inputs = shape
    for height, width in ((height or outputs, width or inputs) for height, width in blocks):
        if scales.shape == (-(-outputs // height), -(-inputs // width)):
            return Quantized(_KINDS[codes.dtype], codes, scales[torch.arange(outputs) // height], min(width, inputs))
    raise InputError(f"{name} has the shape {list(scales.shape)}, which the config does not imply for {list(shape)}")


def powers_of_two(exponents: torch.Tensor) -> torch.Tensor:
    """Convert biased 8-bit exponents to 2 ** (exponent - 127) in bfloat16, which has the same exponent field."""
    return (exponents.to(torch.int16) << 7).view(torch.bfloat16)
