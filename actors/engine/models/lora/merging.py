"""Merges a LoRA adapter that is loaded as the model into the base weights, as they are read."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from .....kernels.quantized import Quantized
from .....params.errors import InputError
from .....params.lora import Adapter, unusable
from ..step import Factors
from ..weights import HEAD, Weights
from .slots import needs_dense_base
from .tensors import AdapterTensors, Update, short_name

Place = tuple[str, int | None]
"""A tensor's name, and the expert's index if the tensor is a stack of experts."""


class AdapterMerge:
    """Matches an adapter's tensors to a model's weights, and applies them.

    `model` is a transformers model, which may be on the meta device. `stored` may name more tensors, such as single
    experts'. A tensor that matches nothing is an error, unless `only_its_own` is set, as it is for a part of a model
    such as its vision tower.
    """

    def __init__(
        self, adapter: Adapter, model: torch.nn.Module, stored: Weights | None = None, *, only_its_own: bool = False
    ) -> None:
        modules = {short_name(name): module for name, module in model.named_modules()}
        shapes = {short_name(name): tensor.shape for name, tensor in model.state_dict().items()}
        self.updates: dict[Place, Update] = {}
        try:
            tensors = AdapterTensors.read(adapter)
            for name, update in tensors.updates.items():
                if name in modules or not only_its_own:
                    self.updates.update(_placed(name, update, modules, stored))
            for name, tensor in tensors.whole.items():
                if shapes.get(name) != tensor.shape and not only_its_own:
                    raise InputError(f"it was made for another model: this one has no {name} of {list(tensor.shape)}")
        except ValueError as error:
            raise InputError(unusable(adapter.name, error)) from error
        self.whole = tensors.whole

    def changes(self, name: str, expert: int | None = None) -> bool:
        return name in self.whole or (name, expert) in self.updates

    def apply(self, name: str, weight: Tensor, expert: int | None = None) -> Tensor:
        if name in self.whole:
            weight = self.whole[name] if expert is None else self.whole[name][expert]
        return update.merged(weight) if (update := self.updates.get((name, expert))) else weight

    def into(self, model: torch.nn.Module) -> None:
        """Merge the adapter into a loaded model. Changed parameters are replaced, so tied ones keep their values."""
        for full_name, old in list(model.named_parameters(remove_duplicate=False)):
            name, (owner, _, attribute) = short_name(full_name), full_name.rpartition(".")
            if (name, 0) in self.updates:
                new = torch.stack([self.apply(name, each, expert).to(old) for expert, each in enumerate(old)])
            elif self.changes(name):
                new = self.apply(name, old).to(old)
            else:
                continue
            setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(new, requires_grad=False))


class MergedWeights:
    """The base model's weights with an adapter merged in.

    A quantized matrix cannot absorb an update. It stays unchanged, and `beside` returns its update to run separately.
    """

    def __init__(self, base: Weights, merge: AdapterMerge, tied_embedding: str | None = None) -> None:
        self._base, self._merge = base, merge
        # An adapter that changes the embedding or the head unties them. The checkpoint may store either one.
        is_untied = tied_embedding and (merge.changes(HEAD) or merge.changes(tied_embedding))
        self._twins = {HEAD: tied_embedding, tied_embedding: HEAD} if tied_embedding and is_untied else {}

    def __contains__(self, name: str) -> bool:
        return name in self._twins or name in self._base

    def read(self, name: str, shape: tuple[int, ...], expert: int | None = None) -> Tensor:
        own = short_name(name)
        if own in self._merge.whole:
            return self._merge.apply(own, self._merge.whole[own], expert)
        stored_as = name if name in self._base else self._twins.get(name, name)
        return self._merge.apply(own, self._base.read(stored_as, shape, expert), expert)

    def quantized(
        self, name: str, shape: tuple[int, int], expert: int | None = None, *, transposed: bool = False
    ) -> Quantized | None:
        if name in self._merge.whole:
            return None
        matrix = self._base.quantized(name, shape, expert, transposed=transposed)
        if matrix is not None and expert is not None and self._merge.changes(name, expert):
            raise InputError(needs_dense_base(name))
        return matrix

    def beside(self, dtype: torch.dtype) -> dict[str, Factors]:
        """Return the updates of the decoder's quantized matrices, by module, which must run unmerged."""
        factors = {}
        for (name, expert), update in self._merge.updates.items():
            if expert is None and name in self._base and self.quantized(name, update.shape) is not None:
                if update.magnitude is not None:
                    raise InputError(needs_dense_base(f"{name} with use_dora=True"))
                factors[name.removesuffix(".weight")] = update.factors(dtype)
        return factors


def _placed(
    name: str, update: Update, modules: dict[str, Any], stored: Weights | None
) -> Iterator[tuple[Place, Update]]:
    module = modules.get(owner := name.removesuffix(".base_layer"))
    if isinstance(weight := getattr(module, "weight", None), Tensor):
        update = replace(update, transposed=update.transposed or isinstance(module, Conv1D))
        update.require_shape(name, *weight.flatten(1).shape[:: -1 if update.transposed else 1])
        yield (f"{owner}.weight", None), update
    elif module is not None and owner.endswith("experts"):
        yield from _of_experts(owner, module, update, is_inner=owner != name)
    elif stored and f"{name}.weight" in stored:
        yield (f"{name}.weight", None), update
    else:
        raise InputError(f"it adapts {name}, which this model lacks")


def _of_experts(owner: str, module: Any, update: Update, *, is_inner: bool) -> Iterator[tuple[Place, Update]]:
    """Split an update of stacked experts into one for each expert.

    PEFT does not name the stack that it adapted, so the shapes decide which it is.
    """
    stacks = [(name, stack.shape) for name, stack in module.named_parameters() if stack.ndim == 3]
    fitting = [(name, shape) for name, shape in stacks if sorted(shape[1:]) == sorted(update.shape)]
    if not fitting or len(update.a) != update.rank * fitting[0][1][0]:
        raise InputError(f"it was made for another model: its update of {owner} fits none of this one's experts")
    stack, (count, rows, columns) = fitting[0 if is_inner else -1]
    transposed = getattr(module, "is_transposed", False) if rows == columns else len(update.b) != rows
    a, b = update.a.unflatten(0, (count, -1)), update.b.unflatten(1, (-1, count))
    parts = ("gate_proj", "up_proj") if stack == "gate_up_proj" else (stack,)
    for expert in range(count):
        own = replace(update, a=a[expert], b=b[..., expert], transposed=transposed)
        yield (f"{owner}.{stack}", expert), own
        # Most checkpoints store each matrix of each expert by itself.
        left, right = (own.a.T, own.b.T) if transposed else (own.b, own.a)
        for part, share in zip(parts, left.chunk(len(parts)), strict=True):
            yield (f"{owner}.{expert}.{part}.weight", None), replace(own, a=right, b=share, transposed=False)
