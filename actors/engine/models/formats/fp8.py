"""FP8 with a scale for each block, as DeepSeek and Qwen publish it, or for each matrix, as Mistral does."""

from typing import Any

import msgspec

from .....kernels.quantized import Quantized, Scheme
from .eight_bits import ROW, WHOLE, read_eight_bits
from .format import QuantizedFormat, Shape, Stored, checked_group, parse, require
from .names import Modules


class _Settings(msgspec.Struct):
    fmt: str = "e4m3"
    expert_dtype: str = "fp8"
    activation_scheme: str = "dynamic"
    weight_block_size: tuple[int, int] | None = None
    modules_to_not_convert: list[str] | None = None
    ignored_layers: list[str] | None = None


class Fp8(QuantizedFormat):
    def __init__(self, described: dict[str, Any]) -> None:
        settings = parse(described, _Settings)
        require("fmt", settings.fmt, "e4m3", "float8_e4m3fn")
        require("expert_dtype", settings.expert_dtype, "fp8")
        require("activation_scheme", settings.activation_scheme, "dynamic", "static")
        height, width = settings.weight_block_size or (128, 128)
        self._blocks = [(max(height, 1), checked_group("weight_block_size", width)), WHOLE, ROW]
        self.schemes = [Scheme("fp8", self._blocks[0][1] if settings.weight_block_size else None)]
        self._dense = Modules(["lm_head", *(settings.modules_to_not_convert or settings.ignored_layers or ())])

    def read(self, stored: Stored, shape: Shape) -> Quantized | None:
        return read_eight_bits(stored, shape, self._blocks)

    def expected(self, module: str) -> Scheme | None:
        return None if module in self._dense else self.schemes[0]
