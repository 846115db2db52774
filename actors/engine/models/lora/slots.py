"""Holds LoRA adapters on the device, in a fixed number of slots beside each of the base model's matrices.

The kernels treat a slot as an expert: A is its first matrix, B its second, and the request selects it. Every backend
groups tokens by expert on the device, so a step with adapters can be recorded as a CUDA graph.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from .....kernels.reference import Kernels, activated
from .....kernels.specs import Activation, Experts, Weight
from .....params.config import EngineConfig
from .....params.errors import InputError
from ..step import NO_SLOT, AdapterInput, Factors, Step, Workspace

RANK_STEP = 8


@dataclass(frozen=True)
class Origin:
    """Maps a matrix that was split, reordered or stacked back to the transformers modules that it came from."""

    slots: "AdapterSlots"
    shapes: dict[str, tuple[int, int]]
    """The (outputs, inputs) of each linear module that the matrix draws on, by name."""
    row_numbers: Tensor
    """For each row of the matrix, its index in the concatenated rows of those modules."""
    column_range: slice

    def rows(self, index: slice | Tensor) -> "Origin":
        return replace(self, row_numbers=self.row_numbers[index])

    def columns(self, start: int, stop: int) -> "Origin":
        return replace(self, column_range=slice(self.column_range.start + start, self.column_range.start + stop))

    @staticmethod
    def stack(parts: Sequence[Any]) -> "Origin":
        shapes = {name: shape for part in parts for name, shape in part.shapes.items()}
        whole = replace(parts[0], shapes=shapes)
        numbers = dict(zip(shapes, torch.arange(sum(whole.heights)).split(whole.heights), strict=True))
        rows = [torch.cat([numbers[name] for name in part.shapes])[part.row_numbers] for part in parts]
        return cast(Origin, replace(whole, row_numbers=torch.cat(rows)))

    @property
    def heights(self) -> list[int]:
        return [outputs for outputs, _ in self.shapes.values()]

    def fuse(self, factors: Mapping[str, Factors], rank: int, dtype: torch.dtype) -> Factors:
        """Combine the modules' LoRA matrices into one pair for this matrix: the As stacked, the Bs block-diagonal."""
        columns = self.column_range
        a = torch.zeros(len(self.shapes), rank, columns.stop - columns.start, dtype=dtype)
        b = torch.zeros(sum(self.heights), len(self.shapes), rank, dtype=dtype)
        for index, (name, rows) in enumerate(zip(self.shapes, b.split(self.heights), strict=True)):
            if own := factors.get(name):
                a[index, : len(own.a)], rows[:, index, : len(own.a)] = own.a[:, columns], own.b
        return Factors(a.flatten(0, 1), b.flatten(1)[self.row_numbers])


@dataclass(slots=True, kw_only=True)
class Adapted(Weight):
    """A packed weight with LoRA slots. `base` has no activation, since the adapters' products are added first."""

    base: Weight
    origin: Origin
    experts: Experts
    filled: set[int] = field(default_factory=set)
    """The slots that are not all zeros."""


class AdapterSlots:
    """The LoRA slots of a model: `count` for requests' adapters, and one for a `fixed` adapter on every token."""

    def __init__(
        self, kernels: Kernels, count: int, max_rank: int, max_tokens: int, fixed: Mapping[str, Factors] | None = None
    ) -> None:
        self.kernels, self.count, self.max_rank, self._fixed = kernels, count, max_rank, fixed or {}
        largest = max([max_rank if count else 1, *(len(each.a) for each in self._fixed.values())])
        self._rank = -(-largest // RANK_STEP) * RANK_STEP
        self._always = {count} if self._fixed else set()
        choices = [*([NO_SLOT] if count else []), *self._always]
        self._chosen = torch.tensor(choices, device=kernels.device).repeat(max_tokens, 1)
        self._shares = torch.ones(self._chosen.shape, device=kernels.device)
        self._weights: list[Adapted] = []
        self._active: set[int] = set()
        self.base_tensor: Callable[[str], Tensor | None] = lambda name: None
        """Finds the model's own tensor by its short name, to compare it with an adapter's copy."""

    @staticmethod
    def of(
        config: EngineConfig, kernels: Kernels, max_tokens: int, fixed: Mapping[str, Factors] | None = None
    ) -> "AdapterSlots | None":
        count = config.max_loras if config.enable_lora else 0
        return AdapterSlots(kernels, count, config.max_lora_rank, max_tokens, fixed) if count or fixed else None

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The (outputs, inputs) of each module that has slots, by name."""
        return {name: shape for weight in self._weights for name, shape in weight.origin.shapes.items()}

    def require_fixed_in_place(self) -> None:
        """Raise InputError if the fixed adapter changes a module without slots: a router, an expert or the head.

        Call this once the model is built.
        """
        if left_over := self._fixed.keys() - self.shapes.keys():
            raise InputError(needs_dense_base(min(left_over)))

    def origin(self, module: str, outputs: int, inputs: int) -> Origin:
        return Origin(self, {module: (outputs, inputs)}, torch.arange(outputs), slice(0, inputs))

    def adapt(self, base: Weight, origin: Origin, activation: Activation | None) -> Adapted:
        kernels, count = self.kernels, self.count + len(self._always)
        up, down = (
            kernels.pack_experts(torch.zeros(count, *factor.shape, dtype=kernels.dtype, device=kernels.device))
            for factor in origin.fuse({}, self._rank, kernels.dtype)
        )
        outputs, experts = base.outputs // (2 if activation and activation.gated else 1), Experts(up, down, 0, count)
        self._weights.append(Adapted(base.matrix, None, outputs, activation, base=base, origin=origin, experts=experts))
        self._fill(self._weights[-1], self.count, self._fixed)
        return self._weights[-1]

    def select(self, inputs: AdapterInput) -> None:
        """Load new adapters into their slots and set each token's slot. Call it before every step or graph replay."""
        for slot, factors in inputs.loads.items():
            for weight in self._weights:
                self._fill(weight, slot, factors)
        self._chosen[: len(inputs.slots), 0].copy_(self.kernels.upload(inputs.slots))
        self._active = inputs.active

    def adapts(self, weight: Adapted) -> bool:
        """Return whether any adapter of the current step changes `weight`."""
        return not weight.filled.isdisjoint(self._active | self._always)

    def add_products(self, inputs: Tensor, weight: Adapted, out: Tensor, chosen: Tensor | None = None) -> None:
        """Add the adapters' products to `out`. `chosen` gives each row's slot, if the rows are not the whole step."""
        chosen = self._chosen[: len(out)] if chosen is None else chosen
        self.kernels.add_experts(inputs, weight.experts, chosen, self._shares[: len(out)], out)

    def attach(self, step: Step, rows: Tensor | None = None) -> None:
        """Make the step's linear layers apply the adapters. `rows` are the tokens that a narrowed step has kept."""
        chosen = self._chosen[: len(step.tokens)] if rows is None else self._chosen.index_select(0, rows)
        may_skip = step.inputs is not None and step.inputs.adapters is not None
        step.kernels = cast(Kernels, AdaptingKernels(self, step.workspace, chosen, may_skip))

    def _fill(self, weight: Adapted, slot: int, factors: Mapping[str, Factors]) -> None:
        """Write an adapter's matrices into a slot of `weight`, in place, since CUDA graphs hold the addresses."""
        is_adapted = any(name in factors for name in weight.origin.shapes)
        if is_adapted or slot in weight.filled:
            kernels, fused = self.kernels, weight.origin.fuse(factors, self._rank, self.kernels.dtype)
            for packed, factor in zip((weight.experts.up, weight.experts.down), fused, strict=True):
                as_bytes = factor[None].contiguous().view(torch.uint8).numpy()  # numpy has no bfloat16.
                new = kernels.pack_experts(kernels.upload(as_bytes).view(factor.dtype))
                _matrix_of(packed, slot).copy_(_matrix_of(new, 0))
        (weight.filled.add if is_adapted else weight.filled.discard)(slot)


def needs_dense_base(name: str) -> str:
    return f"an adapter can change {name} only where that is not quantized"


def _matrix_of(experts: Any, index: int) -> Tensor:
    matrix: Tensor = experts[index].matrix if isinstance(experts, list) else experts.matrix[index]
    return matrix


@dataclass(slots=True)
class AdaptingKernels:
    """Wraps the kernels for one step, so that `linear` and `add_linear` also add the adapters' products."""

    slots: AdapterSlots
    workspace: Workspace
    chosen: Tensor
    may_skip: bool
    """Whether to skip weights that no active adapter changes. False for CUDA graphs and for memory profiling."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.slots.kernels, name)

    def linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        kernels = self.slots.kernels
        if not isinstance(weight, Adapted):
            kernels.linear(inputs, weight, out)
            return
        activation, sums = weight.activation, out
        if activation or out.dtype != kernels.sum_dtype:
            sums = self.workspace.rows(len(out), "adapted", weight.base.outputs, kernels.sum_dtype)
        kernels.linear(inputs, weight.base, sums)
        self.add_adapters(inputs, weight, sums)
        if activation and activation.gated:
            kernels.gate(sums[:, weight.outputs :], sums[:, : weight.outputs], activation.function, out)
        elif sums is not out:
            out.copy_(activated(sums, activation))

    def add_linear(self, inputs: Tensor, weight: Weight, out: Tensor) -> None:
        self.slots.kernels.add_linear(inputs, weight.base if isinstance(weight, Adapted) else weight, out)
        if isinstance(weight, Adapted):
            self.add_adapters(inputs, weight, out)

    def add_adapters(self, inputs: Tensor, weight: Adapted, out: Tensor) -> None:
        if not self.may_skip or self.slots.adapts(weight):
            self.slots.add_products(inputs, weight, out, self.chosen)
