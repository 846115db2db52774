"""GPTQ: four-bit weights with a zero point and a scale for each group, packed into int32 along the inputs."""

from typing import Any

import msgspec
import torch

from .....kernels.quantized import Quantized, Scheme
from .format import QuantizedFormat, Shape, Stored, checked_group, group_of, nibbles_of, parse, require, require_unset
from .names import Modules

_ONE_IN_EACH_NIBBLE = 0x11111111


class _Settings(msgspec.Struct):
    bits: int = 4
    group_size: int = 128
    sym: bool = True
    desc_act: bool = False
    static_groups: bool = False
    checkpoint_format: str | None = None
    format: str | None = None
    pack_dtype: str = "int32"
    is_marlin_format: bool = False
    adapter: Any = None
    rotation: Any = None
    lm_head: bool = False
    dynamic: dict[str, dict[str, Any] | None] | None = None
    """Overrides for the modules that match a pattern. A pattern that starts with `-:` leaves them dense."""


class Gptq(QuantizedFormat):
    def __init__(self, described: dict[str, Any]) -> None:
        settings = parse(described, _Settings)
        layout = (settings.checkpoint_format or settings.format or "gptq").lower()
        require("checkpoint_format", layout, "gptq", "gptq_v2")
        require("pack_dtype", settings.pack_dtype, "int32")
        require_unset(is_marlin_format=settings.is_marlin_format, adapter=settings.adapter, rotation=settings.rotation)
        self._stores_zeros_less_one, self._default = layout == "gptq", _scheme_of(settings)
        self._exceptions: list[tuple[Modules, Scheme | None]] = (
            [] if settings.lm_head else [(Modules(["lm_head"]), None)]
        )
        for pattern, changes in (settings.dynamic or {}).items():
            scheme = None if pattern.startswith("-:") else _scheme_of(parse(described | (changes or {}), _Settings))
            self._exceptions.append((Modules([f"re:{pattern.removeprefix('-:').removeprefix('+:')}"]), scheme))
        self.schemes = list(dict.fromkeys([self._default, *(scheme for _, scheme in self._exceptions if scheme)]))

    def read(self, stored: Stored, shape: Shape) -> Quantized | None:
        if stored.find(stored.sibling("qweight")) is None:
            return None
        outputs, inputs = shape
        words = stored.require(stored.sibling("qweight"), torch.int32, (inputs // 8, outputs))
        count = len(stored.require(stored.sibling("scales")))
        group = group_of(stored.sibling("scales"), count, inputs, [scheme.group for scheme in self.schemes])
        scales = stored.require(stored.sibling("scales"), shape=(count, outputs))
        stored.require_groups_in_order(stored.sibling("g_idx"), inputs, group)
        packed = stored.require(stored.sibling("qzeros"), torch.int32, (count, -(-outputs // 8)))
        # Add to whole words: a zero point of 0, stored minus one, has borrowed from its neighbour.
        zeros = nibbles_of(packed + _ONE_IN_EACH_NIBBLE * self._stores_zeros_less_one).T[:outputs]
        is_symmetric = not self._default.has_zeros and bool((zeros == 8).all())
        codes = words.T.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return Quantized("int4", codes, scales.T, group, None if is_symmetric else zeros)

    def expected(self, module: str) -> Scheme | None:
        return next((scheme for modules, scheme in self._exceptions if module in modules), self._default)


def _scheme_of(settings: _Settings) -> Scheme:
    require("bits", settings.bits, 4)
    group = checked_group("group_size", settings.group_size)
    if group and not settings.static_groups:  # Otherwise desc_act does not reorder the groups.
        require("desc_act", settings.desc_act, False)
    return Scheme("int4", group, not settings.sym)
