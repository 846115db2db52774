"""Runs a model type without fused layers: transformers' own layers on packed tokens, with rayform's attention."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from ....kernels.batch import Masks
from ....kernels.reference import Kernels
from ....kernels.specs import Attention, Rotary
from ....params.errors import InputError
from .cache import LayerCache
from .model import Model
from .probe import probe_logits, probe_tokens
from .step import Step

_WINDOW_NAMES = ("sliding_window", "window_size", "attention_window_size")
_SHORTEST_WINDOW = 4


class TransformersModel(Model):
    """A transformers model that runs on packed tokens and the paged KV cache.

    An architecture that does not suit this usually gives wrong logits without an error, so the constructor compares its
    logits with those of the unmodified model.
    """

    def __init__(self, model: Any, kernels: Kernels, max_model_len: int, max_tokens: int) -> None:
        super().__init__(kernels, max_tokens)
        self._model, self._max_model_len = model, max_model_len
        tokens = probe_tokens(model.config.get_text_config().vocab_size, max_model_len)
        with _short_windows(model) as real_windows:
            expected = model(input_ids=kernels.upload(tokens), use_cache=False).logits[:, -1].float()
            self._use(self._discover(kernels.upload(tokens[0])))
            actual = probe_logits(self, tokens)
        tolerance = 1e-3 if kernels.dtype == torch.float32 else 0.25
        if actual.shape != expected.shape or not (actual - expected).norm() <= tolerance * expected.norm():
            raise InputError("on packed tokens and a paged cache, its logits differ from its own")
        self._use([replace(layer, window=real_windows.get(layer.window, layer.window)) for layer in self.specs])

    def forward(self, step: Step) -> Tensor:
        remaining = zip(self.specs, self.caches, strict=True)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: None, options: dict[str, Any]) -> Tensor:
            layer, cache = next(remaining)
            qkv = torch.cat([heads[0].transpose(0, 1) for heads in (queries, keys, values)], dim=1)
            qkv = qkv.flatten(1).to(self.kernels.sum_dtype).contiguous()
            out = qkv.new_empty(len(qkv), layer.heads * layer.head_size, dtype=self.kernels.dtype)
            sinks = None if options.get("s_aux") is None else options["s_aux"].float()
            self.kernels.store(qkv, layer, Rotary(), cache.blocks, step.plans[cache.kind])
            self.kernels.attend(qkv, layer, cache.blocks, step.plans[cache.kind], out, sinks)
            return out.view(1, -1, layer.heads, layer.head_size).to(queries.dtype)

        return self._run(step.tokens, step.positions, step.logit_rows, attend)

    def logits(self, states: Tensor, masks: Masks | Tensor | None) -> Tensor:
        logits = states.float().contiguous()
        if masks is not None:
            self.kernels.apply_masks(logits, masks)
        return logits

    def _use(self, layers: list[Attention]) -> None:
        self.specs = layers
        self.caches = [LayerCache.of_attention(layer, self.kernels, self._max_model_len) for layer in layers]

    def _run(self, tokens: Tensor, positions: Tensor, rows: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "logits_to_keep": rows}
        logits: Tensor = self._model(**inputs, use_cache=False, rayform_attend=attend).logits[0]
        return logits

    def _discover(self, tokens: Tensor) -> list[Attention]:
        """Return each layer's attention settings, found by running the model and watching its attention calls.

        A config does not always tell them, and some models show their sliding window only in a mask.
        """
        layers = []

        def note(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
            if values.shape != keys.shape:
                raise InputError("its keys and values differ in size")
            seen = len(tokens) if mask is None else int((mask[0, 0, -1] == 0).sum())
            window = seen if seen < len(tokens) else options.get("sliding_window")
            _, heads, _, size = queries.shape
            scale = options.get("scaling") or size**-0.5
            layers.append(Attention(heads, keys.shape[1], size, scale, window, options.get("softcap")))
            return torch.zeros_like(queries).transpose(1, 2).contiguous()

        positions = torch.arange(len(tokens), device=tokens.device)
        self._model.set_attn_implementation("rayform_masked")
        self._run(tokens, positions, positions[:1], note)
        self._model.set_attn_implementation("rayform")
        if not layers:
            raise InputError("it does not use transformers' attention interface")
        return layers


@contextmanager
def _short_windows(model: Any) -> Iterator[dict[int | None, int]]:
    """Shorten the model's sliding windows for a `with` block. Yield a map from short to real lengths.

    A probe must cross every window, which would take minutes for a window of thousands of tokens.
    """
    owners = [model.config.get_text_config(), *model.modules()]
    settings = [(owner, name, vars(owner).get(name)) for owner in owners for name in _WINDOW_NAMES]
    windows = [(owner, name, window) for owner, name, window in settings if type(window) is int and window > 0]
    short = {window: length for length, window in enumerate(sorted({each[2] for each in windows}), _SHORTEST_WINDOW)}
    for owner, name, window in windows:
        setattr(owner, name, short[window])
    yield {length: window for window, length in short.items()}
    for owner, name, window in windows:
        setattr(owner, name, window)


def _attention(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, *, rayform_attend: Any, **options: Any
) -> tuple[Tensor, None]:
    return rayform_attend(queries, keys, values, mask, options), None


# transformers makes no mask for a name that has no mask function.
AttentionInterface.register("rayform", _attention)
AttentionInterface.register("rayform_masked", _attention)
AttentionMaskInterface.register("rayform_masked", eager_mask)
