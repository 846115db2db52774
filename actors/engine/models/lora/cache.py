"""Caches the LoRA adapters of an engine's requests on the host, validated against the model."""

import threading
from collections import OrderedDict
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from .....params.errors import InputError
from .....params.lora import Adapter, unusable
from ...scheduling.adapters import LoadedAdapter
from ...scheduling.prefix_cache import PrefixNode
from ..step import Factors
from .slots import AdapterSlots
from .tensors import AdapterTensors

KEPT_PER_SLOT = 4
"""For each slot, this many adapters stay on the host after their last request, with their cached prefixes."""
_MERGE_INSTEAD = "which works only when the adapter's folder is loaded as the model"


class AdapterCache:
    """A thread-safe LRU cache of validated LoRA adapters, keyed by their content."""

    def __init__(self, slots: AdapterSlots) -> None:
        self._slots, self._shapes = slots, slots.shapes
        self._alive: WeakValueDictionary[str, LoadedAdapter] = WeakValueDictionary()
        self._recent: OrderedDict[str, LoadedAdapter] = OrderedDict()
        self._faults: dict[str, str] = {}
        self._lock = threading.Lock()

    def get(self, adapter: Adapter) -> LoadedAdapter:
        """Return the adapter, parsed and validated. Raise InputError if it does not fit the model."""
        key = adapter.key
        with self._lock:
            if (loaded := self._alive.get(key)) is None and key not in self._faults:
                try:
                    loaded = self._alive[key] = LoadedAdapter(key, self._factors(adapter), PrefixNode())
                except ValueError as error:
                    self._faults[key] = str(error)
            if loaded is None:
                raise InputError(unusable(adapter.name, self._faults[key]))
            self._recent[key] = loaded
            self._recent.move_to_end(key)
            if len(self._recent) > KEPT_PER_SLOT * self._slots.count:
                self._recent.popitem(last=False)
            return loaded

    def forget_prefixes(self) -> None:
        with self._lock:
            for loaded in self._alive.values():
                loaded.root = PrefixNode()

    def _factors(self, adapter: Adapter) -> dict[str, Factors]:
        tensors = AdapterTensors.read(adapter)
        for name, update in tensors.updates.items():
            if update.magnitude is not None:
                raise InputError(f"it has use_dora=True, {_MERGE_INSTEAD}")
            if name not in self._shapes:
                raise InputError(f"it adapts {name}, which this model lacks or {_MERGE_INSTEAD}")
            update.require_shape(name, *self._shapes[name])
        for name, tensor in sorted(tensors.whole.items()):
            if not _is_copy(tensor, self._slots.base_tensor(name)):
                raise InputError(f"it replaces {name} with other values, {_MERGE_INSTEAD}")
        if (rank := max((len(each.a) for each in tensors.updates.values()), default=0)) > self._slots.max_rank:
            raise InputError(f"its rank is {rank}, and max_lora_rank is {self._slots.max_rank}")
        return {name: update.factors(self._slots.kernels.dtype) for name, update in tensors.updates.items()}


def _is_copy(saved: Tensor, base: Tensor | None) -> bool:
    """Return whether an adapter's tensor is only a copy of the base's, as PEFT saves for resized embeddings.

    Resizing to the tokenizer drops rows of padding, and training may have rounded the values to 16 bits.
    """
    if base is None or saved.shape[1:] != base.shape[1:] or not saved.ndim:
        return False
    kept = base[: len(saved)].cpu()
    dtypes = (saved.dtype, torch.bfloat16, torch.float16)
    return torch.equal(saved.to(kept.dtype), kept) or any(
        torch.equal(kept.to(each).to(saved), saved) for each in dtypes
    )
