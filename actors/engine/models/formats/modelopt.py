"""FP8 as NVIDIA's ModelOpt publishes it, with a scale for each matrix or for each row."""

from typing import Any

import msgspec

from .....kernels.quantized import Quantized, Scheme
from .eight_bits import ROW, WHOLE, read_eight_bits
from .format import QuantizedFormat, Shape, Stored, parse, require
from .names import Modules


class _Settings(msgspec.Struct):
    quant_algo: str | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None


class ModelOpt(QuantizedFormat):
    """ModelOpt's FP8 weights. Its static scales for activations and the KV cache are unneeded, and ignored."""

    def __init__(self, described: dict[str, Any]) -> None:
        settings = parse(described, _Settings)
        require("quant_algo", settings.quant_algo, "FP8", "FP8_PER_CHANNEL_PER_TOKEN")
        self.schemes = [Scheme("fp8")]
        self._dense = Modules(["lm_head", *(settings.exclude_modules or settings.ignore or ())])

    def read(self, stored: Stored, shape: Shape) -> Quantized | None:
        return read_eight_bits(stored, shape, [WHOLE, ROW])

    def expected(self, module: str) -> Scheme | None:
        return None if module in self._dense else self.schemes[0]
