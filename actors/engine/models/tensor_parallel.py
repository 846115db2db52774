"""One rank's place among those that share a copy of a model.

Ranks split the heads, the inner values of a feed-forward layer, and the experts. Each has all of the rest: rank 0
needs the embedding and the head whole, and the others could not use the room that leaving them out would save.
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
        """This rank's part of so many things, each `width` long. Fewer things than ranks go to several each."""
        start = count * self.rank // self.size
        return range(start * width, max(count * (self.rank + 1) // self.size, start + 1) * width)

    def share_of_values(self, count: int) -> range:
        """In pairs, which is how a CPU multiplies bfloat16."""
        return self.share(count) if count % 2 else self.share(count // 2, 2)

    def sum(self, values: Tensor) -> None:
        """In place, over all ranks."""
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
