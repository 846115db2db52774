"""Loads a checkpoint into a model: on fused layers if its family is supported, else on transformers' own."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from safetensors import SafetensorError
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from ....kernels.reference import Kernels
from ....kernels.specs import Attention
from ....params.config import EngineConfig
from ....params.errors import InputError, first_line
from .checkpoint import Checkpoint
from .decoder import Decoder, embedding_name
from .fallback import TransformersModel
from .families import VISION_TYPES, Family, family_of
from .footprint import held_bytes, matrix_bytes
from .formats.registry import Quantization
from .lora.hooks import hook_slots
from .lora.merging import AdapterMerge, MergedWeights
from .lora.slots import AdapterSlots
from .lora.tensors import short_name
from .model import Model
from .probe import PROBE_LENGTH
from .source import LayerSource
from .tensor_parallel import TensorParallel
from .weights import HEAD, RandomWeights, StoredWeights, Weights


class Loader:
    """Plans and loads one rank's share of a model. No weights are read until `load` is called."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, ranks: TensorParallel) -> None:
        self._config, self._checkpoint, self._ranks = config, checkpoint, ranks
        self.text_config = checkpoint.text_config
        self.own_dtype: torch.dtype = checkpoint.model_config.dtype or self.text_config.dtype or torch.float32
        self.family = family_of(checkpoint.model_config)
        self.quantization = Quantization.of(checkpoint.quantization_config, config.quantization)
        sees = self.family and checkpoint.model_config.model_type in VISION_TYPES
        if not (sees or checkpoint.runs_own_code or type(checkpoint.model_config) in MODEL_FOR_CAUSAL_LM_MAPPING):
            raise InputError(
                f"{config.model} ({checkpoint.model_config.model_type}) is not supported: it is neither a causal "
                f"language model nor of the vision types {', '.join(VISION_TYPES)}"
            )
        self._auto_class = cast(Any, AutoModelForImageTextToText if sees else AutoModelForCausalLM)
        self._options = {"attn_implementation": "eager", "trust_remote_code": checkpoint.runs_own_code}
        with self._reading(), torch.device("meta"):
            self._skeleton = self._auto_class.from_config(copy.deepcopy(checkpoint.model_config), **self._options)
        if not type(self._skeleton).__module__.startswith("transformers.models."):
            self.family = None
        if self.family is None and ranks.size > 1:
            raise InputError(f"{config.model} has its own code, so tensor_parallel_size must be 1")
        if self.family is None and self.quantization.schemes:
            raise InputError(
                f"{config.model} runs on transformers' own layers, where quantized weights are not supported"
            )

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """Estimate the bytes of weights that one rank holds."""
        if self.family is None:
            return int(self._skeleton.num_parameters()) * dtype.itemsize
        decoder, expected = self._decoder, self.quantization.expected
        outside = int(decoder.num_parameters()) - sum(parameter.numel() for parameter in decoder.layers.parameters())
        scheme = None if self._is_tied and self.quantization.quantize_to is None else expected("lm_head")
        head = matrix_bytes(self._skeleton.get_output_embeddings().weight.shape, scheme, dtype)
        in_layers = held_bytes(decoder.layers, expected, dtype)
        return outside * dtype.itemsize + in_layers // self._ranks.size + (0 if self._is_tied and not scheme else head)

    def outline(self, kernels: Kernels) -> Decoder | None:
        """Build the fused model without weights, on meta-device `kernels`. Return None if it has no fused layers."""
        return self._fuse(self.family, RandomWeights(0, kernels.device), kernels, 1) if self.family else None

    def specs(self, dtype: torch.dtype) -> list[Any]:
        """List the operations that the model needs from the kernels, for their self-check.

        For a model without fused layers this is a guess, and the probe after loading checks the rest.
        """
        if outline := self.outline(Kernels(torch.device("meta"), dtype)):
            return [*outline.specs, *self.quantization.schemes]
        return list(dict.fromkeys(self.guessed_attention()))

    def guessed_attention(self) -> list[Attention]:
        """Return each layer's attention as the config describes it, for a model without a family."""
        layers = []
        for index, config in enumerate(self.text_config.per_layer_config):  # Gemma 4's layers differ in their heads.
            heads = getattr(config, "num_attention_heads", None)
            if not heads:
                raise InputError(f"{self._config.model} ({config.model_type}) is not supported: it has no attention")
            kv_heads = getattr(config, "num_key_value_heads", None) or heads
            size = getattr(config, "head_dim", None) or config.hidden_size // heads
            layer_types = getattr(config, "layer_types", None)
            is_full = layer_types and layer_types[index] == "full_attention"
            window = None if is_full else getattr(config, "sliding_window", None)
            softcap = getattr(config, "attn_logit_softcapping", None)
            layers.append(Attention(heads, kv_heads, size, size**-0.5, window, softcap))
        return layers

    def load(self, kernels: Kernels, max_tokens: int) -> Model:
        max_tokens = max(max_tokens, 2 * PROBE_LENGTH)
        if self.family is None:
            return self._fall_back(kernels, max_tokens)
        with self._reading():
            weights = self._open_weights(kernels.device)
            fixed = weights.beside(kernels.dtype) if isinstance(weights, MergedWeights) else {}
            if adapters := AdapterSlots.of(self._config, kernels, max_tokens, fixed):
                adapters.base_tensor = self._stored_embedding
            return self._fuse(self.family, weights, kernels, max_tokens, adapters)

    def _open_weights(self, device: torch.device) -> Weights:
        weights: Weights
        if self._config.load_format == "dummy":
            deviation = getattr(self._checkpoint.text_config, "initializer_range", 0.02)
            weights = RandomWeights(deviation, device, self.quantization.format)
        else:
            weights = StoredWeights(self._checkpoint.base, embedding_name(self._decoder), self.quantization.format)
        if adapter := self._checkpoint.adapter:
            tied = f"{embedding_name(self._decoder)}.weight" if self._is_tied else None
            weights = MergedWeights(weights, AdapterMerge(adapter.read(), self._skeleton, weights), tied)
        return weights

    def _stored_embedding(self, name: str) -> torch.Tensor | None:
        """Reread the embedding or the head from the files, since the model holds them split, packed or quantized."""
        embedding = f"{embedding_name(self._decoder)}.weight"
        if name not in (embedding, HEAD):
            return None
        with self._reading():
            weights = self._open_weights(torch.device("cpu"))
            twins = [name, embedding, HEAD] if self._is_tied else [name]
            stored_as = next((each for each in twins if each in weights), name)
            return weights.read(stored_as, tuple(self._skeleton.get_input_embeddings().weight.shape))

    @property
    def _decoder(self) -> Any:
        decoder = self._skeleton.get_decoder()
        return decoder if hasattr(decoder, "layers") else decoder.model

    @property
    def _is_tied(self) -> bool:
        return self._skeleton.get_output_embeddings().weight is self._skeleton.get_input_embeddings().weight

    def _fuse(
        self, family: Family, weights: Weights, kernels: Kernels, max_tokens: int, adapters: AdapterSlots | None = None
    ) -> Decoder:
        decoder, context = self._decoder, self._checkpoint.max_model_len
        quantize_to = None if kernels.device.type == "meta" else self.quantization.quantize_to
        source = LayerSource(
            decoder, decoder, weights, kernels, self._ranks, context, family.norm_offset, quantize_to, adapters
        )
        model = Decoder(family, source, self._is_tied, max_tokens, max(self._config.max_num_seqs, 2))
        if adapters:
            adapters.require_fixed_in_place()
        model.adapters = adapters
        # An unused tensor means a feature that the family's entry does not implement.
        if unused := sorted(decoder.state_dict().keys() - source.used):
            raise InputError(f"rayform's layers for {decoder.config.model_type} have no place for {unused[0]}")
        return model

    def _fall_back(self, kernels: Kernels, max_tokens: int) -> Model:
        config, checkpoint, options = self._config, self._checkpoint, self._options | {"dtype": kernels.dtype}
        with self._reading():
            if config.load_format == "dummy":
                with torch.random.fork_rng(), kernels.device:
                    torch.manual_seed(0)  # Every replica must have the same weights.
                    model = self._auto_class.from_config(checkpoint.model_config, **options)
            else:
                model, report = self._auto_class.from_pretrained(
                    checkpoint.base.model,
                    config=checkpoint.model_config,
                    revision=checkpoint.base.revision,
                    cache_dir=config.download_dir,
                    use_safetensors=True if config.load_format == "safetensors" else None,
                    output_loading_info=True,
                    **options,
                )
                if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers.
                    raise InputError(f"the files lack {len(missing)} tensors, such as {missing[0]}")
            if checkpoint.adapter:
                AdapterMerge(checkpoint.adapter.read(), model).into(model)
        model, adapters = model.to(kernels.device).eval(), AdapterSlots.of(config, kernels, max_tokens)
        try:
            if adapters:
                adapters.base_tensor = {short_name(name): each for name, each in model.state_dict().items()}.get
                hook_slots(model, adapters)
            wrapped = TransformersModel(model, kernels, checkpoint.max_model_len, max_tokens)
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            misfit = f"{config.model} ({checkpoint.text_config.model_type}) is not supported"
            raise InputError(f"{misfit}: {first_line(error)}") from error
        wrapped.adapters = adapters
        return wrapped

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ImportError as error:  # Gemma 3n's vision tower is timm's.
            cause = first_line(error).partition(". ")[0]
            raise InputError(f"{self._config.model} needs a package that is missing: {cause}") from error
        except (OSError, ValueError, SafetensorError) as error:
            raise InputError(f"cannot load the weights of {self._config.model}: {first_line(error)}") from error
