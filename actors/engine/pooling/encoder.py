"""Bidirectional encoders on the fused kernels: BERT and its relatives, and ModernBERT."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ....kernels.batch import BLOCK_SIZE, Batch, Integers
from ....kernels.specs import Activation, Attention, LayerNorm, Weight
from ....params.errors import InputError
from ..models.layers.feed_forward import FUNCTIONS
from ..models.layers.rotary import RotaryEmbedding
from ..models.matrix import Matrix, placed
from ..models.source import LayerSource
from ..models.step import Workspace
from .backbone import Backbone, Packed


class Names(NamedTuple):
    """The names of an encoder family's modules in transformers."""

    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    output: str = "attention.output.dense"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    norms: tuple[str, str] = ("attention.output.LayerNorm", "output.LayerNorm")
    embedding: str = "embeddings.word_embeddings"


NAMES = {
    **dict.fromkeys(("bert", "camembert", "roberta", "xlm-roberta"), Names()),
    "mpnet": Names(
        qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        output="attention.attn.o",
        norms=("attention.LayerNorm", "output.LayerNorm"),
    ),
    "distilbert": Names(
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.out_lin", "ffn.lin1", "ffn.lin2"),
        norms=("sa_layer_norm", "output_layer_norm"),
    ),
    "modernbert": Names(
        "layers", ("attn.Wqkv",), "attn.Wo", "mlp.Wi", "mlp.Wo", ("attn_norm", "mlp_norm"), "embeddings.tok_embeddings"
    ),
}


def attention_of(config: Any, layer_type: str | None = None) -> Attention:
    heads, size = config.num_attention_heads, config.hidden_size // config.num_attention_heads
    window = config.local_attention // 2 + 1 if layer_type == "sliding_attention" else None
    return Attention(
        heads, heads, size, size**-0.5, window, bidirectional=True, cached=False, biased=config.model_type == "mpnet"
    )


def activation_of(config: Any) -> Activation:
    key = {"modernbert": "hidden_activation", "distilbert": "activation"}.get(config.model_type, "hidden_act")
    if (name := getattr(config, key)) != "gelu" and name not in FUNCTIONS:
        raise InputError(f"the activation {name} is not supported")
    return Activation(FUNCTIONS.get(name, "gelu"), gated=config.model_type == "modernbert")


def padding_position(module: Any) -> int | None:
    """Return the position of the padding token in RoBERTa and MPNet, whose other positions start after it."""
    position: int | None = getattr(getattr(module.embeddings, "position_embeddings", None), "padding_idx", None)
    return position


def layer_norm(source: LayerSource, name: str) -> LayerNorm:
    norm = source[name]
    scale = norm.floats("weight")
    return LayerNorm(scale, norm.floats("bias") if norm.find("bias") else torch.zeros_like(scale), norm.module.eps)


@dataclass
class EncoderLayer:
    spec: Attention
    rotary: RotaryEmbedding | None
    qkv: Weight
    output: Weight
    up: Weight
    down: Weight
    norms: list[LayerNorm | None]
    """The norms of the attention and of the feed-forward layer."""

    @classmethod
    def of(cls, source: LayerSource, names: Names) -> "EncoderLayer":
        kernels, layer_type = source.kernels, getattr(source.module, "attention_type", None)
        has_norms = [isinstance(source[name].module, torch.nn.LayerNorm) for name in names.norms]
        return cls(
            attention_of(source.config, layer_type),
            RotaryEmbedding.of(source, layer_type) if hasattr(source.decoder, "rotary_emb") else None,
            Matrix.stack([source.matrix(name) for name in names.qkv]).pack(kernels),
            source.matrix(names.output).pack(kernels),
            source.matrix(names.up).pack(kernels, activation_of(source.config)),
            source.matrix(names.down).pack(kernels),
            [layer_norm(source, name) if has else None for name, has in zip(names.norms, has_norms, strict=True)],
        )


class Encoder(Backbone):
    """A bidirectional encoder on the fused kernels.

    BERT normalizes the residual stream after each branch. ModernBERT normalizes each branch's input, and the output.
    """

    def __init__(self, source: LayerSource) -> None:
        kernels, names, embeddings = source.kernels, NAMES[source.config.model_type], source["embeddings"]
        super().__init__(kernels)
        self._words = placed(source.stored(f"{names.embedding}.weight"), kernels)
        self._positions, self._types = (
            placed(embeddings.stored(f"{name}.weight"), kernels, kernels.sum_dtype) if embeddings.find(name) else None
            for name in ("position_embeddings", "token_type_embeddings")
        )
        self._padding = padding_position(source.module)
        self._first_norm = layer_norm(embeddings, embeddings.find("LayerNorm") or "norm")
        self._last_norm = layer_norm(source, "final_norm") if source.find("final_norm") else None
        count = source.config.num_hidden_layers
        self._layers = [EncoderLayer.of(source[f"{names.layers}.{index}"], names) for index in range(count)]
        self._biases = _distance_biases(source["encoder"]) if self._layers[0].spec.biased else None

    def _forward(self, packed: Packed, workspace: Workspace) -> Tensor:
        kernels, count, width = self.kernels, len(packed.tokens), self._words.shape[1]
        hidden = workspace.rows(count, "hidden", width, kernels.sum_dtype)
        qkv = workspace.rows(count, "qkv", 3 * width, kernels.sum_dtype)
        operand = workspace.rows(count, "operand", width, kernels.dtype)
        inner = workspace.rows(count, "inner", self._layers[0].up.outputs, kernels.dtype)
        self._embed(packed, hidden, workspace.rows(count, "embedded", width, kernels.sum_dtype))
        lengths, windows = np.diff(packed.batch.starts), {layer.spec.window for layer in self._layers}
        plans = {window: kernels.plan(Batch.of_texts(lengths, window)) for window in windows}
        positions = next(iter(plans.values())).positions
        angles = {each: each(positions) if each else None for each in {layer.rotary for layer in self._layers}}
        for layer in self._layers:
            kernels.linear(self._branch_input(hidden, layer.norms[0], operand), layer.qkv, qkv)
            plan = plans[layer.spec.window]
            kernels.attend_within(qkv, layer.spec, angles[layer.rotary], self._biases, plan, operand)
            self._add_branch(operand, layer.output, layer.norms[0], hidden)
            kernels.linear(self._branch_input(hidden, layer.norms[1], operand), layer.up, inner)
            self._add_branch(inner, layer.down, layer.norms[1], hidden)
        if self._last_norm:
            kernels.layer_norm(hidden, self._last_norm, hidden)
        return hidden

    def _embed(self, packed: Packed, hidden: Tensor, scratch: Tensor) -> None:
        kernels = self.kernels
        kernels.take_rows(self._words, kernels.upload(packed.tokens), hidden)
        for table, rows in ((self._types, packed.types), (self._positions, self._position_rows(packed))):
            if table is not None:
                kernels.take_rows(table, kernels.upload(np.minimum(rows, len(table) - 1)), scratch)
                hidden += scratch
        kernels.layer_norm(hidden, self._first_norm, hidden)

    def _position_rows(self, packed: Packed) -> Integers:
        batch = packed.batch
        if self._padding is None:
            return batch.positions
        counted = packed.tokens != self._padding  # A text may spell the padding token, which takes no position.
        totals = np.append(0, counted.cumsum())
        within = totals[1:] - totals[batch.starts[batch.sequence_of_tokens()]]
        return np.where(counted, within + self._padding, self._padding)

    def _branch_input(self, hidden: Tensor, norm: LayerNorm | None, operand: Tensor) -> Tensor:
        if self._last_norm and norm:
            self.kernels.layer_norm(hidden, norm, operand)
        elif operand.dtype == hidden.dtype:
            return hidden
        else:
            self.kernels.convert(hidden, operand)
        return operand

    def _add_branch(self, inputs: Tensor, weight: Weight, norm: LayerNorm | None, hidden: Tensor) -> None:
        self.kernels.add_linear(inputs, weight, hidden)
        if norm and not self._last_norm:
            self.kernels.layer_norm(hidden, norm, hidden)


def _distance_biases(encoder: LayerSource) -> Tensor:
    """Expand MPNet's bucketed relative position bias to one value per distance, as `attend_within` takes it."""
    reach, table = encoder.max_model_len + BLOCK_SIZE, encoder.floats("relative_attention_bias.weight")
    buckets = encoder.module.relative_position_bucket(torch.arange(-reach, reach + 1))
    return table[buckets.to(table.device)].T.contiguous()
