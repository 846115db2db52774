"""Loads a pooling model's backbone and head from its checkpoint."""

import copy
from functools import partial
from typing import Any, cast

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional
from transformers import AutoModel, AutoModelForSequenceClassification

from ....kernels.reference import Kernels
from ....params.config import EngineConfig
from ....params.errors import InputError, first_line
from ..execution.device import choose_kernels
from ..execution.memory import require_room
from ..execution.ranks import Ranks
from ..models.checkpoint import Checkpoint
from ..models.decoder import Decoder
from ..models.formats.registry import Quantization
from ..models.hub import optional_file, required_file
from ..models.loader import Loader
from ..models.matrix import placed
from ..models.source import LayerSource
from ..models.weights import RandomWeights, StoredWeights, Weights
from .backbone import Backbone, CausalBackbone
from .encoder import NAMES, Encoder, activation_of, attention_of, layer_norm, padding_position
from .pooler import Head
from .recipe import Dense, Recipe

_DENSE_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")


class PoolingWeights(StoredWeights):
    """A backbone's tensors under their names within it, and a classifier's under their whole names."""

    def __init__(self, config: EngineConfig, embedding: str) -> None:
        super().__init__(config, embedding)
        self._keys = {  # The first BERT checkpoints have TensorFlow's names.
            key.removeprefix(self._prefix).replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): key
            for key in self._stored
        }


class PoolingLoader:
    """Loads a pooling model. The constructor reads no weights, and raises InputError for what is not supported."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, recipe: Recipe) -> None:
        self._config, self._checkpoint, self._recipe, self._ranks = config, checkpoint, recipe, Ranks()
        self.text_config = described = checkpoint.text_config
        self.own_dtype: torch.dtype = described.dtype or torch.float32
        if described.model_type in NAMES and self.own_dtype == torch.float32:
            self.own_dtype = torch.float16  # As in vLLM, for a GPU: it is closer than bfloat16. A CPU keeps float32.
        self._quantization = Quantization.of(checkpoint.quantization_config, config.quantization)
        self._decoder_loader: Loader | None = None
        if config.tensor_parallel_size > 1 or config.enable_lora or checkpoint.adapter:
            raise InputError(f"{config.model} is a pooling model, which takes no tensor_parallel_size and no adapters")
        longest = checkpoint.max_model_len
        if described.model_type in NAMES:
            auto = cast(Any, AutoModelForSequenceClassification if recipe.task == "classify" else AutoModel)
            with torch.device("meta"):
                self._skeleton = auto.from_config(copy.deepcopy(described), attn_implementation="eager")
            padding = padding_position(self._skeleton.base_model)
            longest = described.max_position_embeddings - (0 if padding is None else padding + 1)
        else:
            checkpoint.model_config.tie_word_embeddings = True  # No logits are needed, so the files may lack a head.
            self._decoder_loader = Loader(config, checkpoint, self._ranks)
        self._refuse_misfit()
        if (config.max_model_len or 0) > longest:
            raise InputError(f"max_model_len is {config.max_model_len}, but the model's context is {longest} tokens")
        trained: int = recipe.max_length or checkpoint.tokenizer.model_max_length
        self.max_length = config.max_model_len or int(min(trained, longest))

    def specs(self, dtype: torch.dtype) -> list[Any]:
        if self._decoder_loader:
            return self._decoder_loader.specs(dtype)
        config = self.text_config
        layers = {attention_of(config, kind) for kind in getattr(config, "layer_types", None) or [None]}
        return [*layers, activation_of(config), *self._quantization.schemes]

    def load(self) -> tuple[Backbone, Head]:
        kernels = choose_kernels(self._config, self, self._ranks)
        try:
            backbone, head = (
                self._decoder(self._decoder_loader, kernels) if self._decoder_loader else self._encoder(kernels)
            )
            return backbone, head + [layer for dense in self._recipe.dense for layer in self._dense(dense, kernels)]
        except (OSError, ValueError, SafetensorError) as error:
            cause = first_line(error)
            start = f"cannot load the weights of {self._config.model}: "
            raise InputError(start + cause.removeprefix(start)) from error

    def _refuse_misfit(self) -> None:
        config, loader = self.text_config, self._decoder_loader
        if loader is None:
            reasons = {
                "relative position embeddings": str(getattr(config, "position_embedding_type", "")).startswith("rel"),
                "quantized weights": self._quantization.format is not None,
                "causal attention in an encoder": getattr(config, "is_decoder", False),
                "its own code": self._checkpoint.runs_own_code and hasattr(config, "auto_map"),
            }
        else:
            outline = loader.outline(Kernels(torch.device("meta"), torch.float32))
            reasons = {
                "layers that rayform has not fused": outline is None,
                "recurrent layers": any(cache.kind.recurrent for cache in outline.caches) if outline else False,
                "layers that share their keys": bool(getattr(config, "num_kv_shared_layers", 0)),
                # Such models keep a decoder's type, and make its attention bidirectional in code or by this flag.
                "its own code": "AutoModel" in getattr(config, "auto_map", ()),
                "bidirectional attention": not getattr(config, "is_causal", True),
            }
        for reason, applies in reasons.items():
            if applies:
                raise InputError(f"{self._config.model} ({config.model_type}) cannot be pooled: it has {reason}")

    def _weights(self, embedding: str, kernels: Kernels) -> Weights:
        if self._config.load_format == "dummy":
            return RandomWeights(0.02, kernels.device)
        return PoolingWeights(self._checkpoint.base, embedding)

    def _decoder(self, loader: Loader, kernels: Kernels) -> tuple[Backbone, Head]:
        require_room(self._config, kernels, loader.weight_bytes(kernels.dtype))
        decoder = loader.load(kernels, 1)
        assert isinstance(decoder, Decoder)
        if self._recipe.task == "embed":
            return CausalBackbone(decoder), []
        shape = self._recipe.size, self.text_config.hidden_size
        return CausalBackbone(decoder), [
            _linear(kernels, self._weights("embed_tokens", kernels).read("score.weight", shape))
        ]

    def _encoder(self, kernels: Kernels) -> tuple[Backbone, Head]:
        base, weights = self._skeleton.base_model, self._weights(NAMES[self.text_config.model_type].embedding, kernels)
        require_room(self._config, kernels, base.num_parameters() * kernels.dtype.itemsize)
        quantize_to = self._quantization.quantize_to
        source = LayerSource(base, base, weights, kernels, self._ranks, self.max_length, quantization=quantize_to)
        if self._recipe.task == "embed":
            return Encoder(source), []
        return Encoder(source), _classifier(source, LayerSource(self._skeleton, base, weights, kernels, self._ranks, 0))

    def _dense(self, dense: Dense, kernels: Kernels) -> Head:
        model, place = self._config.model, (self._config.revision, self._config.download_dir)
        if dense.activation not in _DENSE_ACTIVATIONS:
            raise InputError(f"the activation {dense.activation} of {dense.folder} is not supported")
        if path := optional_file(model, f"{dense.folder}/model.safetensors", *place):
            tensors = safetensors.torch.load_file(path)
        else:
            tensors = torch.load(
                required_file(model, f"{dense.folder}/pytorch_model.bin", *place), "cpu", weights_only=True
            )
        return [
            _linear(kernels, tensors["linear.weight"], tensors.get("linear.bias")),
            getattr(torch.nn, dense.activation)(),
        ]


def _classifier(base: LayerSource, whole: LayerSource) -> Head:
    """Build the head of transformers' ForSequenceClassification model, whose backbone is `base`."""

    def linear(source: LayerSource, name: str) -> Any:
        matrix = source.matrix(name)
        return _linear(source.kernels, matrix.dense(), matrix.bias)

    match base.config.model_type:
        case "bert":
            return [linear(base, "pooler.dense"), torch.tanh, linear(whole, "classifier")]
        case "distilbert":
            return [linear(whole, "pre_classifier"), torch.relu, linear(whole, "classifier")]
        case "modernbert":
            norm = layer_norm(whole, "head.norm")
            normed = partial(
                functional.layer_norm,
                normalized_shape=norm.scale.shape,
                weight=norm.scale,
                bias=norm.bias,
                eps=norm.epsilon,
            )
            return [linear(whole, "head.dense"), whole.module.head.act, normed, linear(whole, "classifier")]
        case _:
            return [linear(whole, "classifier.dense"), torch.tanh, linear(whole, "classifier.out_proj")]


def _linear(kernels: Kernels, weight: Tensor, bias: Tensor | None = None) -> Any:
    place = partial(placed, kernels=kernels, dtype=torch.float32)
    return partial(functional.linear, weight=place(weight), bias=None if bias is None else place(bias))
