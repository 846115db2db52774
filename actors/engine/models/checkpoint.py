"""Loads everything about a model except its weights: its config, tokenizer and generation defaults."""

import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import GenerationConfig, PreTrainedConfig

from ....params.config import QUANTIZED_ON_LOAD, EngineConfig
from ....params.errors import InputError, first_line
from ....params.reasoning import NO_PARSER, REASONING_PARSERS
from ....params.sampling import SamplingParams
from .hub import optional_file
from .lora.base_model import split_adapter
from .model_config import read_model_config, read_quantization_config
from .thinking import suited_parser, template_thinks
from .tokenizer import load_tokenizer

_ADOPTED_TYPES = ("deepseek_v3", "nemotron_h", "paddleocr_vl", "phi3")
"""Model types whose remote code transformers has since adopted. That code is not run, even if it is trusted."""
DEFAULT_CONTEXT = 2048
_GENERATION_DEFAULTS = {
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "repetition_penalty": "repetition_penalty",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "skip_special_tokens": "skip_special_tokens",
    "max_new_tokens": "max_tokens",
}


class Checkpoint:
    """A model's config and tokenizer. Raises a one-line InputError if the model is missing or unsupported."""

    def __init__(self, config: EngineConfig) -> None:
        self.base, self.adapter = split_adapter(config)
        """The base model's engine config and, if `model` names a LoRA adapter, that adapter's files."""
        config = self.base
        self.name = config.model
        self.runs_own_code = config.trust_remote_code
        try:
            if self.runs_own_code:
                described, _ = PreTrainedConfig.get_config_dict(self.name, revision=config.revision)
                self.runs_own_code = described.get("model_type") not in _ADOPTED_TYPES
            self.model_config: Any = read_model_config(config, self.runs_own_code)
            self.quantization_config: Any = read_quantization_config(config, self.model_config)
            generation = self._generation_config(config.revision)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the model {self.name}: {_cause(self.name, error)}") from error
        self.text_config = self.model_config.get_text_config()
        self._refuse_misfit()
        if self.adapter and (vocab_size := self.adapter.vocab_size()) and self._has_family():
            self.text_config.vocab_size = vocab_size
        if self.quantization_config or config.quantization not in (None, *QUANTIZED_ON_LOAD):
            self._refuse_unknown_format(config.quantization)
        if config.tensor_parallel_size > 1:
            self._refuse_bad_split(config.tensor_parallel_size)
        self.tokenizer = self._load_tokenizer(config)
        self.vocab_size: int = self.text_config.vocab_size
        self.max_model_len = self._context(config.max_model_len)

        listed = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
        ends = dict.fromkeys([self.tokenizer.eos_token_id, *listed])
        self.end_tokens: list[int] = [token for token in ends if token is not None and token < self.vocab_size]
        """The ids of the model's end tokens. The tokenizer's own comes first."""
        self._generation = generation.to_diff_dict() if config.generation_config == "auto" else {}
        self._suited_parser = functools.lru_cache(8)(functools.partial(suited_parser, self.tokenizer))

    def default_params(self) -> SamplingParams:
        """Return the sampling params for a request that has none, from the model's generation config."""
        return SamplingParams.from_optional(
            **{field: self._generation[key] for key, field in _GENERATION_DEFAULTS.items() if key in self._generation}
        )

    def reasoning_parser(self, chat_template_kwargs: Mapping[str, Any]) -> str | None:
        """Return the reasoning parser's name for a chat: the configured one, or else the one that suits its
        template.
        """
        name = self.base.reasoning_parser or self._suited_parser(str(chat_template_kwargs.get("chat_template") or ""))
        return None if name == NO_PARSER else name

    def thinks(self, chat_template_kwargs: Mapping[str, Any]) -> bool:
        """Tell whether the model thinks before a constrained answer to a chat with these template arguments."""
        name, is_asked = self.reasoning_parser(chat_template_kwargs), self.base.reasoning_parser is not None
        return name is not None and template_thinks(
            self.tokenizer, REASONING_PARSERS[name], chat_template_kwargs, is_asked=is_asked
        )

    def _generation_config(self, revision: str | None) -> Any:
        if file := optional_file(self.name, "generation_config.json", revision):
            return GenerationConfig.from_pretrained(file.parent)
        return GenerationConfig.from_model_config(self.model_config)

    def _load_tokenizer(self, config: EngineConfig) -> Any:
        name = config.tokenizer or self.name
        try:
            tokenizer = load_tokenizer(config, is_multimodal=self.text_config is not self.model_config)
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise InputError(f"cannot load the tokenizer of {name}: {_cause(name, error)}") from error
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise InputError(f"{name} has no tokenizer.json; name a model that has its tokenizer with `tokenizer`")
        return tokenizer

    def _refuse_misfit(self) -> None:
        """Raise InputError if the config shows an unsupported architecture. A probe after loading catches the rest."""
        config = self.text_config
        reasons = {
            "an encoder": self.model_config.is_encoder_decoder,
            "bidirectional attention": getattr(config, "use_bidirectional_attention", None) in (True, "all"),
            "an indexer that picks the keys, which is not implemented": config.model_type == "qwen4_text",
            "only the draft layers for another model": self.model_config.model_type.endswith("_assistant"),
        }
        if getattr(config, "kv_lora_rank", None) and not self._has_family():
            sizes = (getattr(config, name, 0) for name in ("qk_nope_head_dim", "qk_rope_head_dim"))
            reasons["latent attention, whose keys and values differ in size"] = sum(sizes) != getattr(
                config, "v_head_dim", 0
            )
        layer_types = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if (layer_types or getattr(config, "attention_chunk_size", None)) and not self._has_family():
            reasons[f"layers of type {', '.join(sorted(layer_types)) or 'chunked_attention'}"] = True
        for reason, applies in reasons.items():
            if applies:
                raise InputError(f"{self.name} ({self.model_config.model_type}) is not supported: it has {reason}")

    def _refuse_unknown_format(self, argument: str | None) -> None:
        from .formats.registry import Quantization  # It loads torch.

        try:
            Quantization.of(self.quantization_config, argument)
        except ValueError as error:
            raise InputError(
                f"{self.name} ({self.model_config.model_type}) is not supported: it has {error}"
            ) from error

    def _refuse_bad_split(self, ranks: int) -> None:
        from .tensor_parallel import require_divisible

        if not self._has_family():
            raise InputError(
                f"{self.name} ({self.model_config.model_type}) cannot be split, so tensor_parallel_size must be 1; "
                "only the fused families can, such as llama"
            )
        require_divisible(self.text_config, ranks)

    def _has_family(self) -> bool:
        from .families import family_of  # It loads torch, which callers otherwise do without.

        return family_of(self.model_config) is not None

    def _context(self, wanted: int | None) -> int:
        longest: int | None = getattr(self.text_config, "max_position_embeddings", None)
        rope = getattr(self.text_config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "yarn":
            longest = max(longest or 0, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
        if wanted is not None and longest is not None and wanted > longest:
            raise InputError(f"max_model_len is {wanted}, but the model's context is {longest} tokens")
        if rope.get("rope_type") == "longrope":
            # transformers picks the scaling by each batch's length, which would spoil cached keys. This is vLLM's rule.
            longest = rope["original_max_position_embeddings"]
            if wanted and wanted > longest:
                rope |= {
                    key.replace("long_", "short_"): rope[key] for key in ("long_factor", "long_mscale") if key in rope
                }
        return wanted or longest or DEFAULT_CONTEXT


def _cause(name: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it comes with its own code, which runs only with trust_remote_code=True"
    if unknown := re.search(r"model type `(.*?)` but Transformers does not", str(error)):
        return f"transformers {transformers.__version__} does not know its model_type {unknown[1]}"
    if Path(name).is_dir() and not (Path(name) / "config.json").exists():
        return "the folder has no config.json"
    if isinstance(error, OSError) and not Path(name).exists():
        return f"it is not a folder, and the Hugging Face Hub did not provide it ({first_line(error)})"
    return first_line(error)
