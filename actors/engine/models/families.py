"""The model families that run on fused layers. Each says how a transformers layer becomes residual branches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ....kernels.specs import Activation
from .layers.attention import SelfAttention
from .layers.experts import feed_forward, load_experts, mixture, shared_expert
from .layers.feed_forward import FUNCTIONS, FeedForward, activation_name
from .layers.gemma4 import DenseBesideExperts, PerLayerEmbedding, PerLayerInput
from .layers.latent import LatentAttention
from .layers.recurrent import delta_net, mamba, short_convolution
from .layers.residual import Branch, Layer
from .layers.rotary import QueryScale
from .source import LayerSource
from .step import Step

Builder = Callable[[LayerSource], Layer]

GEMMA4_IMAGE_TOKENS = 1120
"""The largest `max_soft_tokens` that Gemma 4's image processor takes."""


class Scales(NamedTuple):
    embedding: float = 1
    branches: float = 1
    logits: float = 1
    logit_cap: float | None = None


@dataclass(frozen=True)
class Family:
    branches: Callable[[LayerSource], list[Branch]]
    norm_offset: float = 0
    scales: Callable[[Any], Scales] = lambda config: Scales()
    prologue: Callable[[LayerSource], Callable[[Step], None] | None] = lambda decoder: None
    """What runs between the embedding and the first layer."""


def pre_norm(attention: Builder = SelfAttention, mlp: Builder = feed_forward) -> Callable[[LayerSource], list[Branch]]:
    """Return the builder of a Llama-style layer: attention, then an MLP, each with a norm before it."""
    return lambda layer: [
        Branch.of(layer, "input_layernorm", attention(layer["self_attn"])),
        Branch.of(layer, "post_attention_layernorm", mlp(layer["mlp"])),
    ]


def _windowed(source: LayerSource, **options: Any) -> Layer:
    return SelfAttention(source, window=source.config.sliding_window, **options)


def _ministral3_attention(source: LayerSource) -> Layer:
    rope = source.config.rope_parameters
    return _windowed(
        source, query_scale=QueryScale(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    )


def _gpt_oss_experts(source: LayerSource) -> Layer:
    activation = Activation("swiglu_oai", alpha=source.module.experts.alpha, limit=source.module.experts.limit)
    return mixture(source, "softmax", load_experts(source["experts"], activation, transposed=True), None)


def _qwen3_next(layer: LayerSource) -> list[Branch]:
    mixer = delta_net(layer["linear_attn"]) if layer.find("linear_attn") else SelfAttention(layer["self_attn"])
    return [
        Branch.of(layer, "input_layernorm", mixer),
        Branch.of(layer, "post_attention_layernorm", feed_forward(layer["mlp"])),
    ]


def two_way_tokens(model_config: Any) -> int:
    """Return the most tokens of one image that attend to each other bidirectionally. It is 0 for most models."""
    if model_config.model_type == "gemma3":
        return int(model_config.mm_tokens_per_image)
    is_two_way = getattr(model_config.get_text_config(), "use_bidirectional_attention", None) == "vision"
    return GEMMA4_IMAGE_TOKENS if is_two_way else 0


def _gemma(layer: LayerSource) -> list[Branch]:
    source = layer["self_attn"]
    # Gemma 3 looks ahead within an image in all its layers, and Gemma 4, if at all, only in those with a window.
    attention = SelfAttention(
        source, bidirectional=layer.config.model_type == "gemma3_text" or source.module.is_sliding
    )
    mlp = DenseBesideExperts(layer) if layer.find("experts") else FeedForward(layer["mlp"])
    branches = [
        Branch.of(layer, "input_layernorm", attention, "post_attention_layernorm"),
        Branch.of(layer, "pre_feedforward_layernorm", mlp, "post_feedforward_layernorm"),
    ]
    if layer.find("per_layer_projection"):
        branches.append(Branch.of(layer, None, PerLayerInput(layer), "post_per_layer_input_norm"))
    if layer.find("layer_scalar") and not (scalar := layer.floats("layer_scalar")).is_meta:
        branches[-1].scale = float(scalar)
    return branches


def _gemma_scales(config: Any) -> Scales:
    return Scales(embedding=config.hidden_size**0.5, logit_cap=config.final_logit_softcapping)


def _glm_ocr(layer: LayerSource) -> list[Branch]:
    attention = SelfAttention(layer["self_attn"], rotates_pairs=True)
    return [
        Branch.of(layer, "input_layernorm", attention, "post_self_attn_layernorm"),
        Branch.of(layer, "post_attention_layernorm", FeedForward(layer["mlp"]), "post_mlp_layernorm"),
    ]


def _olmo3(layer: LayerSource) -> list[Branch]:
    return [
        Branch.of(layer, None, SelfAttention(layer["self_attn"]), "post_attention_layernorm"),
        Branch.of(layer, None, FeedForward(layer["mlp"]), "post_feedforward_layernorm"),
    ]


def _llama4(layer: LayerSource) -> list[Branch]:
    config, source, mlp = layer.config, layer["self_attn"], layer["feed_forward"]
    is_chunked = config.layer_types[source.module.layer_idx] == "chunked_attention"
    is_scaled = config.attn_temperature_tuning and not source.module.use_rope
    attention = SelfAttention(
        source,
        chunk=config.attention_chunk_size if is_chunked else None,
        rotates=source.module.use_rope,
        rotates_pairs=True,
        query_scale=QueryScale(config.attn_scale, config.floor_scale, offset=1) if is_scaled else None,
    )
    sparse = None
    if mlp.find("experts"):
        experts = replace(load_experts(mlp["experts"], transposed=True), scales_inputs=True)
        sparse = mixture(mlp, "sigmoid", experts, shared_expert(mlp), normalized=False)
    return [
        Branch.of(layer, "input_layernorm", attention),
        Branch.of(layer, "post_attention_layernorm", sparse or FeedForward(mlp)),
    ]


def _granite_hybrid(layer: LayerSource) -> list[Branch]:
    rotates = layer.decoder.rotary_emb is not None
    mixer = mamba(layer["mamba"]) if layer.find("mamba") else SelfAttention(layer["self_attn"], rotates=rotates)
    shared, sparse = FeedForward(layer["shared_mlp"]), None
    if layer.find("block_sparse_moe"):
        sparse = mixture(layer["block_sparse_moe"], "softmax", load_experts(layer["block_sparse_moe.experts"]), shared)
    return [Branch.of(layer, "input_layernorm", mixer), Branch.of(layer, "post_attention_layernorm", sparse or shared)]


def _granite_scales(config: Any) -> Scales:
    return Scales(config.embedding_multiplier, config.residual_multiplier, 1 / config.logits_scaling)


def _nemotron_h(layer: LayerSource) -> list[Branch]:
    mixers: dict[str, Builder] = {"linear_attention": mamba, "full_attention": partial(SelfAttention, rotates=False)}
    return [Branch.of(layer, "norm", mixers.get(layer.module.block_type, _sigmoid_routed)(layer["mixer"]))]


def _lfm2(layer: LayerSource) -> list[Branch]:
    mixer = short_convolution(layer["conv"]) if layer.find("conv") else SelfAttention(layer["self_attn"])
    return [Branch.of(layer, "operator_norm", mixer), Branch.of(layer, "ffn_norm", FeedForward(layer["feed_forward"]))]


_sigmoid_routed = partial(feed_forward, function="sigmoid")
_LLAMA = Family(pre_norm())
_MISTRAL = Family(pre_norm(_windowed))
_DEEPSEEK = Family(pre_norm(LatentAttention, _sigmoid_routed))
_QWEN3_NEXT = Family(_qwen3_next, norm_offset=1)

FAMILIES = {
    "deepseek_v3": _DEEPSEEK,
    "gemma3_text": Family(_gemma, norm_offset=1, scales=_gemma_scales),
    "gemma4_text": Family(
        _gemma,
        scales=_gemma_scales,
        prologue=lambda decoder: PerLayerEmbedding(decoder) if decoder.find("embed_tokens_per_layer") else None,
    ),
    "glm4_moe": Family(pre_norm(mlp=_sigmoid_routed)),
    "glm4_moe_lite": _DEEPSEEK,
    "glm_ocr_text": Family(_glm_ocr),
    "gpt_oss": Family(pre_norm(mlp=_gpt_oss_experts)),
    "granite": Family(pre_norm(), scales=_granite_scales),
    "granitemoehybrid": Family(_granite_hybrid, scales=_granite_scales),
    "lfm2": Family(_lfm2),
    "llama": _LLAMA,
    "llama4_text": Family(_llama4),
    "ministral3": Family(pre_norm(_ministral3_attention)),
    "mistral": _MISTRAL,
    "mixtral": _MISTRAL,
    "nemotron_h": Family(_nemotron_h),
    "olmo3": Family(_olmo3),
    "paddleocr_vl_text": _LLAMA,
    "phi3": _MISTRAL,
    "qwen2": _LLAMA,
    "qwen2_5_vl_text": _LLAMA,
    "qwen3": _LLAMA,
    "qwen3_5_moe_text": _QWEN3_NEXT,
    "qwen3_5_text": _QWEN3_NEXT,
    "qwen3_moe": _LLAMA,
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_vl_moe_text": _LLAMA,
    "qwen3_vl_text": _LLAMA,
    "smollm3": Family(pre_norm(lambda source: SelfAttention(source, rotates=source.module.use_rope))),
}
"""The families, by the `model_type` of the text config."""

VISION_TYPES = (
    *("gemma3", "gemma4", "glm_ocr", "idefics3", "lighton_ocr", "llama4", "mistral3", "paddleocr_vl"),
    *("qwen2_5_vl", "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "smolvlm"),
)
"""Vision models known to run text through their decoder unchanged. PaliGemma, for one, changes the attention mask."""


def family_of(model_config: Any) -> Family | None:
    text = model_config.get_text_config()
    is_plain = text is model_config or model_config.model_type in VISION_TYPES
    has_own_code = not type(text).__module__.startswith("transformers.models.")
    if is_plain and not has_own_code and activation_name(text) in FUNCTIONS:
        return FAMILIES.get(text.model_type)
    return None
