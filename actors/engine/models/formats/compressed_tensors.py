"""The compressed-tensors format that llm-compressor writes: W8A8, FP8 and W4A16, or several in one model."""

from typing import Any

import msgspec
import torch

from .....kernels.quantized import Kind, Quantized, Scheme
from .eight_bits import ROW, WHOLE, Block, read_eight_bits
from .format import QuantizedFormat, Shape, Stored, checked_group, group_of, nibbles_of, parse, require, require_unset
from .names import Modules

_EIGHT_BITS = ("int-quantized", "float-quantized", "naive-quantized")
_PACKED = "pack-quantized"


class _Numbers(msgspec.Struct):
    type: str = "int"
    num_bits: int = 8
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, int] | None = None
    actorder: str | bool | None = None


class _Group(msgspec.Struct):
    targets: list[str] = []
    format: str | None = None
    weights: _Numbers | None = None
    input_activations: _Numbers | None = None
    output_activations: Any = None


class _Settings(msgspec.Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] | None = None
    ignore: list[str] | None = None
    kv_cache_scheme: Any = None
    transform_config: Any = None
    sparsity_config: dict[str, Any] | None = None


class CompressedTensors(QuantizedFormat):
    def __init__(self, described: dict[str, Any]) -> None:
        settings = parse(described, _Settings)
        require_unset(kv_cache_scheme=settings.kv_cache_scheme, transform_config=settings.transform_config)
        require("sparsity_config.format", (settings.sparsity_config or {}).get("format", "dense"), "dense")
        require("format", settings.format, *_EIGHT_BITS, _PACKED, "mixed-precision")
        self._dense, self._blocks = Modules(settings.ignore), list[Block]()
        self._targets: list[tuple[Modules | None, Scheme]] = []
        for group in (settings.config_groups or {}).values():
            require_unset(output_activations=group.output_activations)
            if group.input_activations:
                require("input_activations.num_bits", group.input_activations.num_bits, 8, 16)
            if group.weights:
                scheme, block = _scheme_of(group.weights, group.format or settings.format)
                self._targets.append((None if "Linear" in group.targets else Modules(group.targets), scheme))
                self._blocks += [block] * (scheme.bits == 8)
        self._targets.sort(key=lambda target: target[0] is None)  # Targets by name win over "Linear".
        self.schemes = list(dict.fromkeys(scheme for _, scheme in self._targets))

    def read(self, stored: Stored, shape: Shape) -> Quantized | None:
        if stored.find(f"{stored.name}_packed") is None:
            return read_eight_bits(stored, shape, self._blocks)
        (outputs, inputs), schemes = shape, [scheme for scheme in self.schemes if scheme.bits == 4]
        words = stored.require(f"{stored.name}_packed", torch.int32, (outputs, -(-inputs // 8)))
        scales = stored.require(name := f"{stored.name}_scale")
        count = scales.shape[-1] if scales.ndim else 1
        group = group_of(name, count, inputs, [scheme.group for scheme in schemes])
        stored.require_groups_in_order(f"{stored.name}_g_idx", inputs, group)
        zeros, name = None, f"{stored.name}_zero_point"
        if all(scheme.has_zeros for scheme in schemes) or _is_packed(stored.find(name)):
            zeros = nibbles_of(stored.require(name, torch.int32, (-(-outputs // 8), count)).T).T[:outputs]
        codes = words.view(torch.uint8)[:, : inputs // 2]
        return Quantized("int4", codes, stored.require(f"{stored.name}_scale", shape=(outputs, count)), group, zeros)

    def expected(self, module: str) -> Scheme | None:
        found = (scheme for targets, scheme in self._targets if targets is None or module in targets)
        return None if module in self._dense else next(found, None)


def _is_packed(zeros: torch.Tensor | None) -> bool:
    """Return whether these are real, packed zero points. Early symmetric checkpoints store int8 ones, all 0."""
    return zeros is not None and zeros.dtype == torch.int32


def _scheme_of(weights: _Numbers, layout: str) -> tuple[Scheme, Block]:
    require("format", layout, *_EIGHT_BITS, _PACKED, "mixed-precision")
    is_packed = layout == _PACKED or (layout == "mixed-precision" and weights.num_bits == 4)
    require(f"num_bits of {layout} weights", weights.num_bits, 4 if is_packed else 8)
    require(f"type of {layout} weights", weights.type, *(["int"] if is_packed else ["int", "float"]))
    require("actorder", weights.actorder or None, None, "weight", "static")  # These leave the groups in order.
    if not is_packed:
        require("symmetric of 8-bit weights", weights.symmetric, True)
    group = checked_group("group_size", weights.group_size)
    blocks: dict[str, Block] = {"channel": ROW, "group": (1, group)}
    if not is_packed:
        height, width = weights.block_structure or (1, None)
        blocks |= {"tensor": WHOLE, "block": (max(height, 1), checked_group("block_structure", width))}
    strategy = weights.strategy or ("tensor" if weights.group_size is None else "group")
    require("strategy", strategy, *blocks)
    kind: Kind = "int4" if is_packed else "int8" if weights.type == "int" else "fp8"
    return Scheme(kind, blocks[strategy][1], not weights.symmetric), blocks[strategy]
