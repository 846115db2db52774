"""Adds LoRA slots, through forward hooks, to a model that runs on transformers' own layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from .....kernels.specs import Weight
from .slots import Adapted, AdapterSlots
from .tensors import short_name

_PROBE_TOKENS = 3


def hook_slots(model: Any, slots: AdapterSlots) -> None:
    for name, module in _seeing_every_token(model).items():
        outputs, inputs = module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
        origin = slots.origin(short_name(name), outputs, inputs)
        weight = slots.adapt(Weight(module.weight, None, outputs), origin, None)
        module.register_forward_hook(partial(_add_adapters, slots, weight))


def _add_adapters(slots: AdapterSlots, weight: Adapted, _: Any, arguments: tuple[Tensor], result: Tensor) -> Tensor:
    if not slots.adapts(weight):
        return result
    sums = result.flatten(0, -2).to(slots.kernels.sum_dtype).contiguous()
    slots.add_products(arguments[0].flatten(0, -2).to(slots.kernels.dtype).contiguous(), weight, sums)
    return sums.to(result.dtype).view(result.shape)


def _seeing_every_token(model: Any) -> dict[str, Any]:
    """Return the linear modules that process every token of a step, by name. Experts and the head see only some."""
    found = {}

    def note(name: str, module: Any, arguments: tuple[Tensor, ...]) -> None:
        if arguments and arguments[0].shape[:-1].numel() == _PROBE_TOKENS:
            found[name] = module

    hooks = [
        module.register_forward_pre_hook(partial(note, name))
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and ".experts." not in name
    ]
    model(input_ids=torch.arange(_PROBE_TOKENS, device=model.device)[None], use_cache=False, logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    return found
