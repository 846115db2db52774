"""All that is known of a model without its weights."""

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig

from ....params.config import QUANTIZED_ON_LOAD, EngineConfig
from ....params.errors import InputError, first_line
from ....params.reasoning import NO_PARSER, REASONING_PARSERS
from ....params.sampling import SamplingParams
from .hub import optional_file
from .lora.base_model import split_adapter
from .thinking import suited_parser, template_thinks

_ADOPTED_TYPES = ("deepseek_v3", "nemotron_h", "paddleocr_vl", "phi3")
"""They come with code that transformers has since taken in, so it is not run even where it is trusted."""
_TOKENIZER_FILES = ("tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json")
_FORMAT_KEYS = ("quantization_config", "compression_config")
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
    """A model's configuration and tokenizer. One that is missing or cannot run is a one-line ValueError."""

    def __init__(self, config: EngineConfig) -> None:
        self.base, self.adapter = split_adapter(config)
        """Where the model is an adapter, its files, and the config under which all else is found."""
        config = self.base
        self.name = config.model
        self.runs_own_code = config.trust_remote_code
        try:
            if self.runs_own_code:
                described, _ = PreTrainedConfig.get_config_dict(self.name, revision=config.revision)
                self.runs_own_code = described.get("model_type") not in _ADOPTED_TYPES
            options = {"revision": config.revision, "trust_remote_code": self.runs_own_code}
            self.model_config: Any = AutoConfig.from_pretrained(self.name, **options)
            generation = self._generation_config(config.revision)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the model {self.name}: {_cause(self.name, error)}") from error
        self.text_config = self.model_config.get_text_config()
        self._refuse_misfit()
        if self.adapter and (vocab_size := self.adapter.vocab_size()) and self._has_family():
            self.text_config.vocab_size = vocab_size
        formats = (getattr(each, key, None) for each in (self.model_config, self.text_config) for key in _FORMAT_KEYS)
        self.quantization_config: Any = next(filter(None, formats), None)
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
        """The tokenizer's own comes first."""
        self._generation = generation.to_diff_dict() if config.generation_config == "auto" else {}
        self._suited_parser = functools.lru_cache(8)(functools.partial(suited_parser, self.tokenizer))

    def default_params(self) -> SamplingParams:
        """The params of a request that has none."""
        return SamplingParams.from_optional(
            **{field: self._generation[key] for key, field in _GENERATION_DEFAULTS.items() if key in self._generation}
        )

    def reasoning_parser(self, chat_template_kwargs: Mapping[str, Any]) -> str | None:
        """Name the parser of a chat with these template arguments: the engine's, or the one that suits the template."""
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
        revision = config.tokenizer_revision or (config.revision if name == self.name else None)
        try:
            for file in _TOKENIZER_FILES:  # transformers would take an outage for their absence.
                optional_file(name, file, revision)
            # With mistral-common installed, Mistral's models would get its tokenizer, which has no tokenizer.json.
            options = {"revision": revision, "trust_remote_code": config.trust_remote_code, "mistral_format": False}
            tokenizer = AutoTokenizer.from_pretrained(name, **options)
            is_blind = self.text_config is not self.model_config and "image" not in str(tokenizer.chat_template)
            if is_blind and (template := optional_file(name, "chat_template.json", revision)):  # The processor's.
                tokenizer.chat_template = json.loads(template.read_bytes())["chat_template"]
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"cannot load the tokenizer of {name}: {_cause(name, error)}") from error
        if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise InputError(f"{name} has no tokenizer.json; name a model that has its tokenizer with `tokenizer`")
        return tokenizer

    def _refuse_misfit(self) -> None:
        """Refuse what the config shows to be out of reach. A probe after loading catches the rest."""
        config = self.text_config
        reasons = {
            "an encoder": self.model_config.is_encoder_decoder,
            "bidirectional attention": getattr(config, "use_bidirectional_attention", None) in (True, "all"),
            "an indexer that picks the keys, which is not implemented": config.model_type == "qwen4_text",
        }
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
        reason = "the model's context"
        if rope.get("rope_type") == "yarn":
            longest = max(longest or 0, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1)))
        elif rope.get("rope_type") == "longrope":
            longest = rope["original_max_position_embeddings"]
            reason = "the context in which longrope scaling does not depend on the rest of the batch"
        if wanted is not None and longest is not None and wanted > longest:
            raise InputError(f"max_model_len is {wanted}, but {reason} is {longest} tokens")
        return wanted or longest or DEFAULT_CONTEXT


def _cause(name: str, error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it comes with its own code, which runs only with trust_remote_code=True"
    if Path(name).is_dir() and not (Path(name) / "config.json").exists():
        return "the folder has no config.json"
    if isinstance(error, OSError) and not Path(name).exists():
        return f"it is no folder, and the Hugging Face Hub did not provide it ({first_line(error)})"
    return first_line(error)
