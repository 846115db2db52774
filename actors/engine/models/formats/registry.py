"""Combines a checkpoint's quantization format with the `quantization` engine argument."""

import json
from dataclasses import dataclass
from typing import Any, cast

from .....kernels.quantized import Kind, Scheme
from .....params.config import CHECKPOINT_METHODS, QUANTIZED_ON_LOAD
from .....params.errors import InputError
from .awq import Awq
from .compressed_tensors import CompressedTensors
from .format import QuantizedFormat, require
from .fp8 import Fp8
from .gptq import Gptq
from .modelopt import ModelOpt
from .mxfp4 import Mxfp4

FORMATS: dict[str, type[QuantizedFormat]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}
"""The format for each `quant_method`."""


@dataclass(frozen=True)
class Quantization:
    method: str | None = None
    format: QuantizedFormat | None = None
    quantize_to: Kind | None = None
    """The type to which the checkpoint's dense matrices are quantized as they load, if any."""

    @classmethod
    def of(cls, described: Any, argument: str | None) -> "Quantization":
        """Combine a checkpoint's `quantization_config`, or None, with the `quantization` argument.

        The message of an InputError completes the sentence "the model is not supported: it has ...".
        """
        method, found = None, None
        if described is not None:
            method = described.get("quant_method") if isinstance(described, dict) else None
            require("quant_method", method, *FORMATS)
            try:
                found = FORMATS[str(method)](described)
            except ValueError as error:
                raise InputError(f"{method} weights with {error}") from error
        if argument is None or method in CHECKPOINT_METHODS.get(argument, ()):
            return cls(method, found)
        if argument not in QUANTIZED_ON_LOAD:
            raise InputError(
                f"{method or 'dense'} weights, but quantization is {json.dumps(argument)}; "
                "leave that out, or set it to int8 or fp8, which quantize dense weights as they load"
            )
        return cls(method, found, cast(Kind, argument))

    @property
    def schemes(self) -> list[Scheme]:
        stored = self.format.schemes if self.format else []
        return list(dict.fromkeys([*stored, *([Scheme(self.quantize_to)] if self.quantize_to else [])]))

    def expected(self, module: str) -> Scheme | None:
        """Predict from the config alone a linear layer's scheme in memory. None means dense."""
        quantize_to = head_quantization(self.quantize_to) if module == "lm_head" else self.quantize_to
        return (self.format.expected(module) if self.format else None) or (Scheme(quantize_to) if quantize_to else None)

    def __str__(self) -> str:
        stored = f"{self.method} ({', '.join(map(str, self.format.schemes))})" if self.format else ""
        rounded = f"quantized to {self.quantize_to} as they load" if self.quantize_to else ""
        return "; the dense ones are ".join(filter(None, (stored, rounded))) or "dense"


def head_quantization(quantize_to: Kind | None) -> Kind | None:
    """Return the LM head's quantization on load: int8 or none. The head is costly, but fp8 is too coarse for it."""
    return quantize_to if quantize_to == "int8" else None
