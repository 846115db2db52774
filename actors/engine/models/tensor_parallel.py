"""Tensor parallelism: which part of a model each rank holds.

Ranks split the attention heads, the inner width of feed-forward layers, and the experts. Each holds all of the rest:
rank 0 needs the whole embedding and head, and the others could not use the memory that omitting them would save.
"""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from ....params.errors import InputError

_HEAD_COUNTS = {
    "attention heads": ["num_attention_heads"],
    "recurrent heads": ["linear_num_value_heads", "mamba_n_heads", "mamba_num_heads"],
}
_GROUP_COUNTS = {
    "KV heads": ["num_key_value_heads"],
    "recurrent groups": ["linear_num_key_heads", "mamba_n_groups", "n_groups"],
}
_EXPERT_COUNTS = ["num_experts", "num_local_experts", "n_routed_experts"]


class TensorParallel:
    def __init__(self, size: int = 1, rank: int = 0) -> None:
        self.size, self.rank = size, rank

    def share(self, count: int, width: int = 1) -> range:
        """Return this rank's index range in `count` items of `width` values each.

        With fewer items than ranks, several ranks get the same item.
        """
        start = count * self.rank // self.size
        return range(start * width, max(count * (self.rank + 1) // self.size, start + 1) * width)

    def share_of_values(self, count: int) -> range:
        """Return this rank's range of `count` values, split in pairs if possible, as a CPU multiplies bfloat16."""
        return self.share(count) if count % 2 else self.share(count // 2, 2)

    def sum(self, values: Tensor) -> None:
        """Sum `values` over all ranks, in place (all-reduce)."""
        if self.size > 1:
            dist.all_reduce(values)


def require_divisible(config: Any, ranks: int) -> None:
    """Refuse a number of ranks among which the model's text config cannot be split."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]

    def counts(names: list[str]) -> list[int]:
        return sorted({count for layer in layers for name in names if (count := getattr(layer, name, None))})

    heads = [(count, what) for what, names in _HEAD_COUNTS.items() for count in counts(names)]
    groups = [(count, what) for what, names in _GROUP_COUNTS.items() for count in counts(names)]
    experts = min(counts(_EXPERT_COUNTS), default=0)
    fitting = [
        size
        for size in range(1, (experts or heads[0][0]) + 1)
        if all(count % size == 0 for count, _ in heads)
        and all(count % size == 0 or size % count == 0 for count, _ in groups)
    ]
    if ranks not in fitting:
        parts = " and ".join(f"{count} {what}" for count, what in [*heads, *groups])
        raise InputError(
            f"tensor_parallel_size {ranks} does not divide the model's {parts}"
            f"{f', or exceeds its {experts} experts' if 0 < experts < ranks else ''}; "
            f"set it to one of {', '.join(map(str, fitting))}"
        )
