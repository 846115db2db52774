"""One rank's part of a model of the fused family, read straight to its device.

Ranks split the heads, the inner values of a feed-forward layer, and the experts. Each has all of the rest: rank 0
needs the embedding and the head whole, and the others could not use the room that leaving them out would save.
"""

from typing import Any

import torch
from torch import Tensor

from .tensor_parallel import TensorParallel
from .weights import Weights


class Shard:
    """`skeleton` is the whole model on the meta device."""

    def __init__(self, skeleton: Any, ranks: TensorParallel) -> None:
        self._model, self._ranks = skeleton, ranks
        config = skeleton.config
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        experts = next((len(values) for name, values in skeleton.named_parameters() if ".experts." in name), 0)
        size = skeleton.model.layers[0].self_attn.head_dim
        queries, keys, inner = (heads, size), (kv_heads, size), (config.intermediate_size, 1)
        # The axis that is split, and the (things, values in each) that lie end to end along it.
        self._splits = {
            "q_proj": (0, [queries]),
            "k_proj": (0, [keys]),
            "v_proj": (0, [keys]),
            "qkv_proj": (0, [queries, keys, keys]),
            "o_proj": (1, [queries]),
            "gate_proj": (0, [inner]),
            "up_proj": (0, [inner]),
            "gate_up_proj": (0, [inner, inner]),
            "down_proj": (1, [inner]),
            "experts": (0, [(experts, 1)]),
        }

    @property
    def parameter_count(self) -> int:
        count = 0
        for name, whole in self._model.named_parameters():
            axis, spans = self._spans(name, whole)
            count += whole.numel() // whole.shape[axis] * sum(span.stop - span.start for span in spans)
        return count

    def load(self, weights: Weights, device: torch.device) -> Any:
        """The skeleton, with this rank's part in place of each parameter."""
        model = self._model
        for name, whole in list(model.named_parameters()):
            owner, _, attribute = name.rpartition(".")
            part = self._read(weights, name, whole, device)
            if name.endswith(("o_proj.bias", "down_proj.bias")) and self._ranks.rank:
                part.zero_()  # The ranks' results are summed.
            setattr(model.get_submodule(owner), attribute, torch.nn.Parameter(part, requires_grad=False))
        if (head := model.lm_head).weight.is_meta:  # It is tied, so it was not listed. A stored one still wins.
            head.weight = model.model.embed_tokens.weight
            if "lm_head.weight" in weights:
                part = self._read(weights, "lm_head.weight", head.weight, device)
                head.weight = torch.nn.Parameter(part, requires_grad=False)
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(device)
        return model.eval()

    def _spans(self, name: str, whole: Tensor) -> tuple[int, list[slice]]:
        axis, sections = self._splits.get(name.split(".")[-2], (0, []))
        if not sections or axis >= whole.ndim:
            return 0, [slice(0, len(whole))]
        spans, offset = [], 0
        for count, size in sections:
            own = self._ranks.share(count)
            spans.append(slice(offset + own.start * size, offset + own.stop * size))
            offset += count * size
        return axis, spans

    def _read(self, weights: Weights, name: str, whole: Tensor, device: torch.device) -> Tensor:
        axis, spans = self._spans(name, whole)
        if ".experts." in name and name not in weights:
            return _stack_experts(weights, name, whole, range(len(whole))[spans[0]], device)
        stored = weights.open(name, tuple(whole.shape))
        # Joining copies even one piece, so no view keeps the whole tensor alive.
        return torch.cat([(stored[:, span] if axis else stored[span]).to(device, whole.dtype) for span in spans], axis)


def _stack_experts(weights: Weights, name: str, whole: Tensor, own: range, device: torch.device) -> Tensor:
    """Most checkpoints store each matrix of each expert by itself."""
    layer, _, kind = name.rpartition(".")
    matrices = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
    stacked = torch.empty(len(own), *whole.shape[1:], dtype=whole.dtype, device=device)
    for expert, target in zip(own, stacked, strict=True):
        for matrix, rows in zip(matrices, target.chunk(len(matrices)), strict=True):
            rows.copy_(weights.open(f"{layer}.{expert}.{matrix}.weight", tuple(rows.shape))[:])
    return stacked
