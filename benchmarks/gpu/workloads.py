"""The shapes of the models, and the loads that they get."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128, "max_position_embeddings": 40960}
MODELS: dict[str, dict[str, Any]] = {
    "qwen3-8b": {
        **_QWEN3,
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        **_QWEN3,
        "model_type": "qwen3_moe",
        "architectures": ["Qwen3MoeForCausalLM"],
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_key_value_heads": 4,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "qwen3.5-9b": {
        **_QWEN3,
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "vocab_size": 248320,
        "num_hidden_layers": 32,
        "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
}
_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
MODELS["qwen3-8b-fp8"] = MODELS["qwen3-8b"] | {"quantization_config": _FP8}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
MODELS["qwen3-8b-awq"] = MODELS["qwen3-8b"] | {"quantization_config": _AWQ}
TINY = {
    **MODELS["qwen3-30b-a3b"],
    "vocab_size": 320,
    "num_attention_heads": 2,
    "head_dim": 16,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "num_key_value_heads": 1,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
CONCURRENCY = 256
MAX_MODEL_LEN = 8192


@dataclass(frozen=True)
class Load:
    """Every answer has exactly `answer` tokens, so that all contestants do the same work."""

    name: str
    requests: int
    shared: int
    """Tokens that all prompts start with."""
    own: int
    answer: int
    temperature: float = 0.0
    top_p: float = 1.0
    masked: bool = False
    logprobs: int | None = None

    @property
    def sampling(self) -> dict[str, Any]:
        """For the SamplingParams of rayform and of vLLM."""
        fields = {"temperature": self.temperature, "top_p": self.top_p, "logprobs": self.logprobs}
        return fields | {"max_tokens": self.answer, "ignore_eos": True}

    @property
    def pattern(self) -> str:
        """It takes a mask for every token, forces none, and is not met before max_tokens."""
        return f"[!a-z ]{{{self.answer + 1}}}"

    def prompts(self, vocab_size: int, seed: int) -> list[list[int]]:
        rng = np.random.default_rng(seed)
        shared = rng.integers(vocab_size, size=self.shared).tolist()
        return [shared + own for own in rng.integers(vocab_size, size=(self.requests, self.own)).tolist()]


@dataclass(frozen=True)
class Setting:
    """What a task runs."""

    folder: str
    device: str
    dtype: str
    loads: list[Load]


def loads(requests: int, shrink: int = 1) -> list[Load]:
    return [
        Load("extract", requests, 368 // shrink, 48 // shrink, 64 // shrink, masked=True),
        Load("freeform", requests, 16 // shrink, 80 // shrink, 128 // shrink, temperature=0.8, top_p=0.95),
        Load("logprobs", requests, 16 // shrink, 48 // shrink, 32 // shrink, logprobs=5),
        Load("documents", max(1, requests // 32), 16 // shrink, 8000 // shrink, 64 // shrink),
    ]


def save_without_weights(shape: dict[str, Any], folder: Path) -> None:
    """A config, and a tokenizer of single bytes. The rest of the vocabulary has no text."""
    from transformers import AutoConfig, PreTrainedTokenizerFast

    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<end>"]
    tokenizer = Tokenizer(models.BPE({symbol: token for token, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    AutoConfig.for_model(**shape).save_pretrained(folder)
