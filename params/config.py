"""`EngineConfig`: the settings of a model's engines and of their pool of replicas."""

import difflib
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any, Self

import msgspec

from . import checks, media, vllm_arguments
from .errors import InputError
from .harmless import HARMLESS_VALUES, without_harmless
from .reasoning import NO_PARSER, REASONING_PARSERS

DTYPE_ALIASES = {"half": "float16", "float": "float32"}
QUANTIZED_ON_LOAD = ("int8", "fp8")
CHECKPOINT_METHODS = {
    "awq": ("awq",),
    "awq_marlin": ("awq",),
    "compressed-tensors": ("compressed-tensors",),
    "fp8": ("fp8",),
    "gptq": ("gptq",),
    "gptq_marlin": ("gptq",),
    "modelopt": ("modelopt",),
    "moe_wna16": ("awq", "gptq"),
    "mxfp4": ("mxfp4",),
}
"""For each of vLLM's values of `quantization`, the `quant_method`s of the checkpoints that it accepts."""
ENGINE_FIELDS_THAT_CHANGE_ANSWERS = (
    "tokenizer",
    "revision",
    "tokenizer_revision",
    "dtype",
    "load_format",
    "max_model_len",
    "reasoning_parser",
    "mm_processor_kwargs",
    "quantization",
    "hf_overrides",
    "chat_template",
)
"""The other fields only decide where and how fast a model runs. A job records its seed with its sampling params."""


class EngineConfig(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The validated arguments of `LLM`. Most have vLLM's names and meanings."""

    model: str
    """A model's name on the Hugging Face Hub, or its folder."""
    replicas: int | tuple[int, int] = 1
    """How many copies of the model run. A range (min, max) scales with the backlog of requests."""
    cpus_per_replica: int | None = None
    """The CPUs reserved for each replica. By default one per GPU, or without GPUs an even share of the machine."""
    device: str = "auto"
    """Where the model runs: cpu, cuda, or auto for GPUs if the cluster has any."""
    tensor_parallel_size: int = 1
    """How many devices each copy of the model is split across."""
    tokenizer: str | None = None
    """The Hub name or folder of the tokenizer, if it is not the model's own."""
    revision: str | None = None
    """A branch, tag or commit of the model."""
    trust_remote_code: bool = False
    """Allow running the Python code that comes with the model."""
    dtype: str = "auto"
    """The precision: float32, bfloat16, float16, or auto for the model's own if the device is fast at it."""
    load_format: str = "auto"
    """How weights are loaded: auto, safetensors, or dummy for random weights."""
    max_model_len: int | None = None
    """The most tokens in a prompt plus its answer. By default, or with -1, the model's context or what fits."""
    max_num_seqs: int = 256
    """The most sequences in one batch of an engine."""
    max_num_batched_tokens: int | None = None
    """The most tokens in one batch of an engine."""
    gpu_memory_utilization: float = 0.9
    """The share of each GPU's memory for weights, activations and KV cache."""
    kv_cache_memory_bytes: int | None = None
    """The size of each device's KV cache. It overrides gpu_memory_utilization."""
    enable_prefix_caching: bool = True
    """Compute a prefix that several prompts share only once."""
    enable_chunked_prefill: bool = True
    """Split a long prompt across several batches."""
    enforce_eager: bool = False
    """Turn off CUDA graphs."""
    seed: int | None = 0
    """The random seed for requests that have none of their own. None gives different samples on every run."""
    enable_reasoning: bool | None = None
    """vLLM's older switch for reasoning. Setting reasoning_parser is enough."""
    reasoning_parser: str | None = None
    """The parser that separates thinking from the answer, such as qwen3, or none. By default from the chat template."""
    generation_config: str = "auto"
    """The sampling defaults of a request without params: auto for the model's, vllm for SamplingParams()'s."""
    tokenizer_revision: str | None = None
    """A branch, tag or commit of the tokenizer. By default the model's, if the tokenizer is the model's own."""
    secrets: tuple[str, ...] = ()
    """Names of environment variables, such as HF_TOKEN, whose values are passed privately to the workers."""
    limit_mm_per_prompt: dict[str, int] | None = None
    """The most images in a request, as {"image": 4}. Each page counts as one, and 0 turns images off."""
    mm_processor_kwargs: dict[str, Any] | None = None
    """Options of the model's image processor, such as {"max_pixels": 1000000}."""
    allowed_local_media_path: str | None = None
    """A folder from which images may be opened by path, in addition to the input's own folder."""
    allowed_media_domains: tuple[str, ...] = ()
    """The hosts from which images may be fetched by URL. By default there are none."""
    quantization: str | None = None
    """int8 or fp8 quantizes the weights to 8 bits as they load. A quantized checkpoint needs no setting."""
    enable_lora: bool = False
    """Let each request name a LoRA adapter."""
    max_loras: int = 1
    """The most LoRA adapters in one batch of an engine. The base model does not count."""
    max_lora_rank: int = 16
    """The highest rank that a request's LoRA adapter may have."""
    hf_overrides: dict[str, Any] | None = None
    """Values that override config.json, such as {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}}."""
    chat_template: str | None = None
    """A Jinja chat template, or the path of one, to use in place of the model's own."""
    download_dir: str | None = None
    """The folder on each worker in which the weights are cached. By default the Hugging Face cache."""
    hf_token: bool | str | None = None
    """A Hugging Face token, or True for the stored one. Workers get it as the secret HF_TOKEN."""
    language_model_only: bool = False
    """Do not load the vision encoder, and refuse images."""
    structured_outputs_config: dict[str, Any] | None = None
    """Accepted for vLLM scripts. Only its `reasoning_parser` has an effect."""

    def __post_init__(self) -> None:
        self._check_model()
        self._check_pool()
        self._check_sizes()
        self._check_reasoning()
        self._check_secrets()
        self._check_media()
        self._check_lora()

    @classmethod
    def from_arguments(cls, /, model: str | os.PathLike[str], **arguments: Any) -> Self:
        """Build a config, ignoring the vLLM arguments that cannot change a result.

        Raise one InputError that lists every unknown or unsupported argument.
        """
        others = {name: arguments.pop(name) for name in list(arguments) if name not in cls.__struct_fields__}
        if unsupported := without_harmless(others):
            raise InputError("; ".join(_unsupported(name, value) for name, value in unsupported.items()))
        return cls(model=model, **arguments)  # type: ignore[arg-type]

    def resuming(self, recorded: Mapping[str, Any]) -> Self:
        """Return the config for resuming an output folder whose engine settings are `recorded`.

        A job that began without a reasoning parser keeps none, even if the chat template would now select one.
        """
        if self.reasoning_parser is None and recorded.get("reasoning_parser") == NO_PARSER:
            return msgspec.structs.replace(self, reasoning_parser=NO_PARSER)
        return self

    @property
    def replica_range(self) -> tuple[int, int]:
        return (self.replicas, self.replicas) if isinstance(self.replicas, int) else self.replicas

    @property
    def max_images(self) -> int:
        return (self.limit_mm_per_prompt or {}).get("image", media.DEFAULT_MAX_IMAGES)

    def _check_model(self) -> None:
        for field in ("model", "tokenizer", "revision", "tokenizer_revision", "download_dir"):
            value = getattr(self, field)
            if isinstance(value, os.PathLike):
                setattr(self, field, os.fspath(value))
            elif not (isinstance(value, str) and value) and (value is not None or field == "model"):
                checks.refuse(field, "a non-empty string", value)
        vllm_arguments.refuse_gguf(self.model)
        self.hf_overrides = vllm_arguments.hf_overrides(self.hf_overrides)
        self.chat_template = vllm_arguments.chat_template(self.chat_template)
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = DTYPE_ALIASES.get(dtype, dtype)
        checks.one_of("dtype", self.dtype, ("auto", "float32", "bfloat16", "float16"))
        checks.one_of("load_format", self.load_format, ("auto", "safetensors", "dummy"))
        if self.quantization is not None:
            checks.one_of(
                "quantization", self.quantization, list(dict.fromkeys([*QUANTIZED_ON_LOAD, *CHECKPOINT_METHODS]))
            )
        checks.one_of("generation_config", self.generation_config, ("auto", "vllm"))
        self.trust_remote_code = checks.flag("trust_remote_code", self.trust_remote_code)
        self.seed = checks.optional_integer("seed", self.seed, 0)

    def _check_pool(self) -> None:
        if isinstance(self.replicas, str):
            if not (match := re.fullmatch(r"(\d+)(?::(\d+))?", self.replicas)):
                checks.refuse("replicas", "N or MIN:MAX", self.replicas)
            self.replicas = int(match[1]) if match[2] is None else (int(match[1]), int(match[2]))
        if isinstance(self.replicas, tuple | list) and len(self.replicas) == 2:
            least = checks.integer("the minimum of replicas", self.replicas[0], 0)
            self.replicas = least, checks.integer("the maximum of replicas", self.replicas[1], max(least, 1))
        else:
            self.replicas = checks.integer("replicas", self.replicas, 1)
        self.cpus_per_replica = checks.optional_integer("cpus_per_replica", self.cpus_per_replica, 1)
        self.tensor_parallel_size = checks.integer("tensor_parallel_size", self.tensor_parallel_size, 1)
        checks.one_of("device", self.device, ("auto", "cpu", "cuda"))

    def _check_sizes(self) -> None:
        length = None if str(self.max_model_len) in ("-1", "auto") else self.max_model_len
        self.max_model_len = checks.optional_integer("max_model_len", length, 2)
        self.max_num_seqs = checks.integer("max_num_seqs", self.max_num_seqs, 1)
        self.max_num_batched_tokens = checks.optional_integer("max_num_batched_tokens", self.max_num_batched_tokens, 1)
        self.kv_cache_memory_bytes = checks.optional_integer("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1)
        share = self.gpu_memory_utilization
        self.gpu_memory_utilization = checks.number("gpu_memory_utilization", share, 0, 1, above_low=True)
        for field in ("enable_prefix_caching", "enable_chunked_prefill", "enforce_eager"):
            setattr(self, field, checks.flag(field, getattr(self, field)))

    def _check_reasoning(self) -> None:
        inner = vllm_arguments.parser_in(self.structured_outputs_config or {})
        self.structured_outputs_config = None
        self.reasoning_parser = self.reasoning_parser or inner or None  # vLLM's default is "".
        if self.reasoning_parser is not None or self.enable_reasoning:
            checks.one_of("reasoning_parser", self.reasoning_parser, [*sorted(REASONING_PARSERS), NO_PARSER])
        if self.enable_reasoning is False:
            if self.reasoning_parser not in (None, NO_PARSER):
                raise InputError("enable_reasoning=False contradicts reasoning_parser; leave one of them out")
            self.reasoning_parser = NO_PARSER

    def _check_secrets(self) -> None:
        names = self.secrets if isinstance(self.secrets, tuple | list) else [self.secrets]
        if not all(isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) for name in names):
            # What was given may hold a value, so it is not shown.
            raise InputError("secrets must be names of environment variables, such as HF_TOKEN, without their values")
        # Configs are logged, recorded and sent to workers, so the token is removed from this one.
        token, self.hf_token = self.hf_token, None
        self.secrets = tuple(dict.fromkeys([*names, *vllm_arguments.export_token(token)]))

    def _check_lora(self) -> None:
        self.enable_lora = checks.flag("enable_lora", False if self.enable_lora is None else self.enable_lora)
        self.max_loras = checks.integer("max_loras", self.max_loras, 1, 1024)
        self.max_lora_rank = checks.integer("max_lora_rank", self.max_lora_rank, 1, 1024)

    def _check_media(self) -> None:
        self.limit_mm_per_prompt = media.limits(self.limit_mm_per_prompt) or None
        self.language_model_only = checks.flag("language_model_only", self.language_model_only)
        if self.language_model_only:
            self.limit_mm_per_prompt = {"image": 0}
        self.mm_processor_kwargs = media.processor_options(self.mm_processor_kwargs) or None
        self.allowed_local_media_path = media.folder(self.allowed_local_media_path)
        self.allowed_media_domains = media.domains(self.allowed_media_domains)


def _unsupported(name: str, value: object) -> str:
    refusal = f"the engine argument {name} is not supported"
    if name in HARMLESS_VALUES:
        return f"{refusal} as {reprlib.repr(value)}, only as {' or '.join(map(repr, HARMLESS_VALUES[name]))}"
    nearest = difflib.get_close_matches(name, [*EngineConfig.__struct_fields__, *HARMLESS_VALUES], n=1)
    return f"{refusal}; did you mean {nearest[0]}?" if nearest else refusal
