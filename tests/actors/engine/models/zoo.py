"""Tiny random checkpoints of the model types that people use, each laid out as its publisher lays it out.

`ZOO[name](folder)` writes one and returns its path. The types that see also get a processor.

Windows, chunks and scaling steps are 16 to 32 tokens long, so that a prompt of 100 tokens crosses all of them.
"""

import copy
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

from tests.actors.engine.support import small_tokenizer

Tensors = dict[str, Tensor]

TEXT_TOKENS = len(small_tokenizer())
WIDTH = 64
ENDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
TEXT = ENDS | {
    "vocab_size": 384,  # Real vocabularies are padded past their tokenizers too.
    "hidden_size": WIDTH,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
HEADS = TEXT | {"head_dim": 32}  # Not the width over the heads, which is a common wrong guess.
TEMPLATE = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' }}"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else 'IMAGE' }}{% endfor %}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@dataclass(frozen=True)
class Sight:
    """How a family turns an image into tokens and pixels."""

    marker: str
    """What the chat template writes for an image. The processor expands it."""
    tokens: dict[str, str]
    """The tokenizer's attributes, and their tokens. The ids follow the text's, in this order."""
    image_processor: dict[str, Any]
    processor: dict[str, Any]
    unnamed_tokens: list[str] = field(default_factory=list)

    def ids(self, **attributes: str) -> dict[str, int]:
        """For each key of a config, the id of the token that the tokenizer has under the given attribute."""
        return {key: TEXT_TOKENS + list(self.tokens).index(attribute) for key, attribute in attributes.items()}


@dataclass(frozen=True)
class Recipe:
    model_type: str
    config: dict[str, Any]
    sight: Sight | None = None

    def __call__(self, folder: str | Path) -> str:
        config = AutoConfig.for_model(self.model_type, **copy.deepcopy(self.config))
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            model = _auto_class(config).from_config(config, dtype=torch.float32)
            _randomize(model)
        model.generation_config = GenerationConfig(**ENDS)
        model.save_pretrained(folder)
        if as_published := _AS_PUBLISHED.get(self.model_type):
            file = Path(folder) / "model.safetensors"
            tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
            save_file(as_published(tensors, model.state_dict()), file, {"format": "pt"})
        _save_tokenizer_and_processor(Path(folder), self.sight)
        return str(folder)


def _stack_experts(saved: Tensors, live: Tensors) -> Tensors:
    rest = {name: tensor for name, tensor in saved.items() if ".experts." not in name}
    return rest | {name: tensor for name, tensor in live.items() if ".experts." in name}


def _transpose_experts(saved: Tensors, live: Tensors) -> Tensors:
    return saved | {name: tensor.mT.contiguous() for name, tensor in live.items() if ".experts." in name}


def _add_draft_layer(saved: Tensors, live: Tensors) -> Tensors:
    """One tensor stands for the layer that guesses further tokens, which a loader has to pass over."""
    return saved | {"mtp.fc.weight": torch.zeros(WIDTH, 2 * WIDTH)}


def _nest_tower(saved: Tensors, live: Tensors) -> Tensors:
    return {name.replace("vision_tower.", "vision_tower.vision_model."): tensor for name, tensor in saved.items()}


_AS_PUBLISHED: dict[str, Callable[[Tensors, Tensors], Tensors]] = {
    "qwen3_5": _add_draft_layer,
    "qwen3_5_moe": lambda saved, live: _add_draft_layer(_stack_experts(saved, live), live),
    "qwen3_vl_moe": _transpose_experts,
    "gemma3": _nest_tower,
}
"""`save_pretrained` restores most of a publisher's names and shapes. These make up for the rest."""


def _auto_class(config: Any) -> Any:
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


@torch.no_grad()
def _randomize(model: Any) -> None:
    """Leave no tensor at a value, such as 0 or 1, that would hide an engine which skips it."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        if name.endswith("A_log"):  # A slow decay, so that a recurrent state still matters 100 tokens later.
            tensor.uniform_(-6, -3)
        elif tensor.shape == (TEXT["vocab_size"], WIDTH):
            tensor.normal_(0, 0.03)  # With larger ones, a model with tied embeddings only repeats its last token.
        elif tensor.ndim > 1:
            tensor.normal_(0, 0.5 if "conv1d" in name or ".conv.conv." in name else 0.15)
        else:
            tensor += torch.randn_like(tensor) / 8


def _save_tokenizer_and_processor(folder: Path, sight: Sight | None) -> None:
    tokenizer = copy.deepcopy(small_tokenizer())
    if sight:
        tokenizer.add_tokens([*sight.tokens.values(), *sight.unnamed_tokens], special_tokens=True)
        tokenizer.chat_template = TEMPLATE.replace("IMAGE", sight.marker)
    tokenizer.save_pretrained(folder)
    if sight:  # As JSON, since the classes that would write these files need Pillow, and some torchvision.
        named = {"processor_class": sight.processor["processor_class"]}
        _update_json(folder / "tokenizer_config.json", named | sight.tokens)
        _update_json(folder / "preprocessor_config.json", named | sight.image_processor)
        _update_json(folder / "processor_config.json", sight.processor)


def _update_json(path: Path, changes: dict[str, Any]) -> None:
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes, indent=2))


def _rope(**parameters: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10_000.0} | parameters}


# Qwen

DELTA_NET = HEADS | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
}
QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}  # No matrix is square.
SHARED_EXPERT = {"shared_expert_intermediate_size": 80}
QWEN3_VL_TEXT = HEADS | {"num_hidden_layers": 3} | _rope(mrope_section=[6, 5, 5], mrope_interleaved=True)
QWEN3_5_TEXT = DELTA_NET | _rope(mrope_section=[2, 1, 1], mrope_interleaved=True, partial_rotary_factor=0.25)
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": WIDTH}
QWEN3_TOWER = QWEN_TOWER | {"num_position_embeddings": 64}
DEEPSTACK_TOWER = QWEN3_TOWER | {"depth": 3, "deepstack_visual_indexes": [0, 1]}
QWEN_TOKENS = {
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
}
PIXEL_RANGE = {"size": {"shortest_edge": 64 * 64, "longest_edge": 256 * 256}}


def _qwen_vl(model_type: str, text: dict[str, Any], tower: dict[str, Any], **more: Any) -> Recipe:
    processor, patch = ("Qwen2_5_VLProcessor", 14) if model_type == "qwen2_5_vl" else ("Qwen3VLProcessor", 16)
    sight = Sight(
        "<|vision_start|><|image_pad|><|vision_end|>",
        QWEN_TOKENS,
        PIXEL_RANGE | {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch},
        {"processor_class": processor},
    )
    ids = sight.ids(**{f"{name}_id": name for name in QWEN_TOKENS})
    return Recipe(model_type, {"text_config": text, "vision_config": tower} | ids | more, sight)


# Gemma

TOWER = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
WINDOWS = {"num_hidden_layers": 4, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4_TEXT = HEADS | WINDOWS | {"global_head_dim": 64, "final_logit_softcapping": 30.0}


def _gemma3() -> Recipe:
    sight = Sight(
        "<start_of_image>",
        {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 112, "width": 112}},
        {"processor_class": "Gemma3Processor", "image_seq_length": 16},
    )
    config = {
        "text_config": HEADS | WINDOWS | {"query_pre_attn_scalar": 4},
        "vision_config": TOWER | {"image_size": 112, "patch_size": 14, "vision_use_head": False},
        "mm_tokens_per_image": 16,
    }
    ids = sight.ids(boi_token_index="boi_token", eoi_token_index="eoi_token", image_token_index="image_token")
    return Recipe("gemma3", config | ids, sight)


def _gemma4(**text: Any) -> Recipe:
    """The real E2B and E4B also have an audio tower."""
    tokens = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>", "video_token": "<|video|>"}
    sight = Sight(
        "<|image|>",
        tokens | {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"},
        {"image_processor_type": "Gemma4ImageProcessor", "max_soft_tokens": 70},
        {"processor_class": "Gemma4Processor", "image_seq_length": 70},
    )
    tower = TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 256}
    ids = sight.ids(**{f"{name}_id": name for name in sight.tokens if name != "eoa_token"}, eoa_token_index="eoa_token")
    return Recipe("gemma4", {"text_config": GEMMA4_TEXT | text, "vision_config": tower} | ids, sight)


# Other models that see


def _smolvlm(model_type: str, prefix: str) -> Recipe:
    sight = Sight(
        "<image>",
        {
            "image_token": "<image>",
            "fake_image_token": "<fake_token_around_image>",
            "global_image_token": "<global-img>",
            "end_of_utterance_token": "<end_of_utterance>",
        },
        {
            "image_processor_type": f"{prefix}ImageProcessor",
            "size": {"longest_edge": 128},
            "max_image_size": {"longest_edge": 64},
        },
        {"processor_class": f"{prefix}Processor", "image_seq_len": 4},
        [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)],
    )
    config = {
        "text_config": HEADS | {"model_type": "llama"},
        "vision_config": TOWER | {"image_size": 64, "patch_size": 16},
        "scale_factor": 2,
    }
    return Recipe(model_type, config | sight.ids(image_token_id="image_token"), sight)


def _pixtral(model_type: str, processor: str, text: dict[str, Any], image_key: str) -> Recipe:
    sight = Sight(
        "[IMG]",
        {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 224}, "patch_size": 14},
        {"processor_class": processor, "patch_size": 14, "spatial_merge_size": 2},
    )
    tower = TOWER | {"model_type": "pixtral", "image_size": 224, "patch_size": 14}
    ids = sight.ids(**{image_key: "image_token"})
    return Recipe(model_type, {"text_config": text, "vision_config": tower} | ids, sight)


def _glm_ocr() -> Recipe:
    tokens = {
        "image_start_token": "<|begin_of_image|>",
        "image_end_token": "<|end_of_image|>",
        "image_token": "<|image|>",
        "video_start_token": "<|begin_of_video|>",
        "video_end_token": "<|end_of_video|>",
        "video_token": "<|video|>",
    }
    sight = Sight(
        "<|begin_of_image|><|image|><|end_of_image|>",
        tokens,
        PIXEL_RANGE | {"image_processor_type": "Glm46VImageProcessor"},
        {"processor_class": "Glm46VProcessor"},
    )
    config = {"text_config": HEADS | _rope(mrope_section=[4, 6, 6]), "vision_config": QWEN_TOWER}
    return Recipe("glm_ocr", config | sight.ids(**{f"{name}_id": name for name in tokens}), sight)


def _paddleocr_vl() -> Recipe:
    tokens = {
        "vision_start_token": "<|IMAGE_START|>",
        "vision_end_token": "<|IMAGE_END|>",
        "image_token": "<|IMAGE_PLACEHOLDER|>",
        "video_token": "<|video_pad|>",
    }
    sight = Sight(
        "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
        tokens,
        PIXEL_RANGE | {"image_processor_type": "PaddleOCRVLImageProcessor"},
        {"processor_class": "PaddleOCRVLProcessor"},
    )
    config = {"text_config": HEADS | _rope(mrope_section=[4, 6, 6]), "vision_config": TOWER | {"image_size": 112}}
    return Recipe("paddleocr_vl", config | sight.ids(**{f"{name}_id": name for name in tokens}), sight)


def _llama4() -> Recipe:
    """It has a tower and no processor, as transformers has none for it without torchvision."""
    text = HEADS | {
        "num_hidden_layers": 4,
        "intermediate_size_mlp": 128,
        "num_local_experts": 4,
        "attention_chunk_size": 32,
        "floor_scale": 16,
    }
    projector = {"vision_output_dim": 40, "projector_input_dim": 40, "projector_output_dim": 40}
    tower = TOWER | projector | {"intermediate_size": 128, "image_size": 56}
    ids = {f"{name}_token_index": TEXT_TOKENS + place for place, name in enumerate(["boi", "eoi", "image"])}
    return Recipe("llama4", {"text_config": text, "vision_config": tower} | ids)


# The rest

YARN = {"rope_type": "yarn", "factor": 64.0, "original_max_position_embeddings": 32}
SCALED_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL3 = HEADS | {"model_type": "ministral3"} | _rope(**SCALED_YARN, llama_4_scaling_beta=0.1)
ROUTED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 2.5}
LATENT = TEXT | ROUTED | {"num_key_value_heads": 4, "q_lora_rank": 48, "kv_lora_rank": 32, "qk_rope_head_dim": 16}
GRANITE = TEXT | {
    "embedding_multiplier": 2.0,
    "residual_multiplier": 0.7,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
LLAMA3_ROPE = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
LONG_ROPE = {"short_factor": [1.0] * 6, "long_factor": [2.0] * 6, "original_max_position_embeddings": 1024}

ZOO: dict[str, Callable[[str | Path], str]] = {
    "llama": Recipe("llama", HEADS | _rope(rope_type="llama3", **LLAMA3_ROPE)),
    "qwen2": Recipe("qwen2", TEXT | {"tie_word_embeddings": True}),
    "qwen3": Recipe("qwen3", HEADS),
    "qwen3_moe": Recipe("qwen3_moe", HEADS | QWEN_EXPERTS | {"norm_topk_prob": True}),
    "phi3": Recipe(  # As Phi-4-mini, which rotates only a part of each head.
        "phi3",
        TEXT
        | {"original_max_position_embeddings": 1024}
        | _rope(rope_type="longrope", partial_rotary_factor=0.75, **LONG_ROPE),
    ),
    "qwen3_next": Recipe("qwen3_next", DELTA_NET | QWEN_EXPERTS | SHARED_EXPERT),
    "qwen3_5": _qwen_vl("qwen3_5", QWEN3_5_TEXT | {"tie_word_embeddings": True}, QWEN3_TOWER, tie_word_embeddings=True),
    "qwen3_5_moe": _qwen_vl("qwen3_5_moe", QWEN3_5_TEXT | QWEN_EXPERTS | SHARED_EXPERT, QWEN3_TOWER),
    "qwen4": _qwen_vl(
        "qwen4",
        QWEN3_5_TEXT | {"hc_lowrank": 16, "indexer_n_heads": 8, "indexer_head_dim": 16, "indexer_budget": 32},
        QWEN3_TOWER,
    ),
    "qwen2_5_vl": _qwen_vl(
        "qwen2_5_vl", TEXT | _rope(mrope_section=[2, 3, 3]), QWEN_TOWER | {"fullatt_block_indexes": [1]}
    ),
    "qwen3_vl": _qwen_vl("qwen3_vl", QWEN3_VL_TEXT, DEEPSTACK_TOWER),
    "qwen3_vl_moe": _qwen_vl("qwen3_vl_moe", QWEN3_VL_TEXT | QWEN_EXPERTS, DEEPSTACK_TOWER),
    "gemma3": _gemma3(),
    "gemma4": _gemma4(  # As E2B: an embedding for each layer, and layers that read another's keys and values.
        hidden_size_per_layer_input=8,
        vocab_size_per_layer_input=TEXT["vocab_size"],
        num_kv_shared_layers=2,
        use_double_wide_mlp=True,
    ),
    "gemma4_moe": _gemma4(  # As 26B-A4B, which is 31B's kind of model with experts.
        hidden_size_per_layer_input=0,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        use_bidirectional_attention="vision",
        enable_moe_block=True,
        num_experts=8,
        top_k_experts=2,
        moe_intermediate_size=32,
    ),
    "gpt_oss": Recipe(  # The real experts are in MXFP4.
        "gpt_oss",
        HEADS | WINDOWS | {"num_local_experts": 8, "num_experts_per_tok": 2} | _rope(**YARN, truncate=False),
    ),
    "deepseek_v3": Recipe(
        "deepseek_v3",
        LATENT
        | {"qk_nope_head_dim": 32, "v_head_dim": 32, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
        | _rope(**SCALED_YARN),
    ),
    "glm4_moe": Recipe("glm4_moe", HEADS | ROUTED | {"attention_bias": True, "use_qk_norm": True}),
    "glm4_moe_lite": Recipe("glm4_moe_lite", LATENT | {"qk_nope_head_dim": 16, "v_head_dim": 32}),
    "llama4": _llama4(),
    "mistral3": _pixtral("mistral3", "PixtralProcessor", MINISTRAL3, "image_token_index"),
    "smollm3": Recipe("smollm3", TEXT | {"num_hidden_layers": 4}),
    "olmo3": Recipe("olmo3", TEXT | WINDOWS),
    "granite": Recipe("granite", GRANITE),
    "granitemoehybrid": Recipe(
        "granitemoehybrid",
        GRANITE
        | {
            "num_hidden_layers": 3,
            "layer_types": ["mamba", "attention", "mamba"],
            "position_embedding_type": "nope",
            "shared_intermediate_size": 48,
            "mamba_n_heads": 8,
            "mamba_d_state": 16,
            "mamba_chunk_size": 32,
        },
    ),
    "nemotron_h": Recipe(
        "nemotron_h",
        HEADS
        | ROUTED
        | {
            "num_hidden_layers": 5,
            "hybrid_override_pattern": "ME*M-",
            "moe_shared_expert_intermediate_size": 48,
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "ssm_state_size": 16,
            "n_groups": 2,
            "chunk_size": 32,
        },
    ),
    "lfm2": Recipe("lfm2", TEXT | {"num_hidden_layers": 4, "full_attn_idxs": [1, 3], "block_multiple_of": 32}),
    "idefics3": _smolvlm("idefics3", "Idefics3"),
    "smolvlm": _smolvlm("smolvlm", "SmolVLM"),
    "glm_ocr": _glm_ocr(),
    "paddleocr_vl": _paddleocr_vl(),
    "lighton_ocr": _pixtral("lighton_ocr", "LightOnOcrProcessor", HEADS | {"model_type": "qwen3"}, "image_token_id"),
}


@functools.lru_cache(1)
def reference_model(path: str) -> Any:
    """transformers' own model. It is kept for the next call, so a folder must not be built twice."""
    auto = _auto_class(AutoConfig.from_pretrained(path))
    model, report = auto.from_pretrained(
        path, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], report  # They would be filled with random numbers.
    return model.eval()
