"""Any transformers model whose attention goes through its attention interface, run on packed tokens."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from ....kernels.batch import Masks
from ....kernels.reference import Attention, Kernels, Plan


class Model(ABC):
    """The forward pass comes in two halves, since only the second needs the masks."""

    layers: list[Attention]
    """One for each KV cache."""

    @abstractmethod
    def forward(self, plan: Plan, caches: list[Tensor]) -> Tensor:
        """Fill the caches, and return what `logits` needs for the plan's logit rows."""

    @abstractmethod
    def logits(self, states: Tensor, masks: Masks | Tensor | None) -> Tensor:
        """[rows, vocabulary] in float32, with -inf where masked. The next step may overwrite them."""


class StockModel(Model):
    """The model's own code, with our attention in place of its own."""

    def __init__(self, model: Any, kernels: Kernels) -> None:
        self._model, self._kernels = model, kernels
        model.set_attn_implementation("rayform")
        self.layers = []
        # Shapes come from what the layers really pass, which a config does not always tell.
        nothing = torch.zeros(2, dtype=torch.int64, device=kernels.device)
        self._run(nothing, nothing, nothing[:1], self._discover)
        if not self.layers:
            raise ValueError("it does not use transformers' attention interface")

    def forward(self, plan: Plan, caches: list[Tensor]) -> Tensor:
        remaining = zip(self.layers, caches, strict=True)

        def attend(module: Any, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
            layer, cache = next(remaining)
            qkv = torch.cat([heads[0].transpose(0, 1) for heads in (queries, keys, values)], dim=1)
            qkv = qkv.flatten(1).to(self._kernels.sum_dtype).contiguous()
            out = qkv.new_empty(len(qkv), layer.heads * layer.head_size, dtype=self._kernels.dtype)
            self._kernels.store(qkv, layer, None, cache, plan)
            self._kernels.attend(qkv, layer, cache, plan, out)
            return out.view(1, -1, layer.heads, layer.head_size).to(queries.dtype)

        return self._run(plan.tokens, plan.positions, plan.logit_rows, attend)

    def logits(self, states: Tensor, masks: Masks | Tensor | None) -> Tensor:
        logits = states.float().contiguous()
        if masks is not None:
            self._kernels.apply_masks(logits, masks)
        return logits

    def _run(self, tokens: Tensor, positions: Tensor, rows: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "logits_to_keep": rows}
        logits: Tensor = self._model(**inputs, use_cache=False, rayform_attend=attend).logits[0]
        return logits

    def _discover(self, module: Any, queries: Tensor, keys: Tensor, values: Tensor, options: dict[str, Any]) -> Tensor:
        if options.get("s_aux") is not None:
            raise ValueError("it has attention sinks")
        if values.shape != keys.shape:
            raise ValueError("its keys and values differ in size")
        config = self._model.config.get_text_config()
        window = options.get("sliding_window")
        if "sliding_window" not in options and getattr(config, "layer_types", None):  # Qwen2-MoE tells only its mask.
            window = config.sliding_window if config.layer_types[module.layer_idx] == "sliding_attention" else None
        _, heads, _, size = queries.shape
        scale = options.get("scaling") or size**-0.5
        self.layers.append(Attention(heads, keys.shape[1], size, scale, window, options.get("softcap")))
        return torch.zeros_like(queries).transpose(1, 2).contiguous()


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, *, rayform_attend: Any, **options: Any
) -> tuple[Tensor, None]:
    return rayform_attend(module, queries, keys, values, options), None


AttentionInterface.register("rayform", _attention)
