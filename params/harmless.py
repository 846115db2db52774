"""vLLM's engine arguments that rayform accepts and ignores, with the values of each that cannot change a result."""

from collections.abc import Mapping
from typing import Any

_ANY: tuple[Any, ...] = ()

HARMLESS_VALUES: dict[str, tuple[Any, ...]] = {
    "async_scheduling": _ANY,
    "block_size": _ANY,
    "compilation_config": _ANY,
    "disable_async_output_proc": _ANY,
    "disable_cascade_attn": _ANY,
    "disable_custom_all_reduce": _ANY,
    "disable_log_requests": _ANY,
    "disable_log_stats": _ANY,
    "disable_mm_preprocessor_cache": _ANY,
    "enable_log_requests": _ANY,
    "fully_sharded_loras": _ANY,
    "guided_decoding_backend": _ANY,
    "max_cpu_loras": _ANY,
    "max_logprobs": _ANY,
    "max_parallel_loading_workers": _ANY,
    "max_seq_len_to_capture": _ANY,
    "mm_encoder_tp_mode": _ANY,
    "mm_processor_cache_gb": _ANY,
    "mm_processor_cache_type": _ANY,
    "num_scheduler_steps": _ANY,
    "served_model_name": _ANY,
    "skip_mm_profiling": _ANY,
    "swap_space": _ANY,
    "use_tqdm_on_load": _ANY,
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none", "embed", "classify"),
    "cpu_offload_gb": (0,),
    "data_parallel_size": (1,),
    "distributed_executor_backend": ("ray", "mp", "uni"),
    "enable_expert_parallel": (False, True),
    "kv_cache_dtype": ("auto",),
    "logprobs_mode": ("raw_logprobs",),
    "lora_dtype": ("auto",),
    "model_impl": ("auto", "vllm", "transformers"),
    "pipeline_parallel_size": (1,),
    "runner": ("auto", "generate", "pooling"),
    "skip_tokenizer_init": (False,),
    "speculative_config": (None,),
    "task": ("auto", "generate", "embed", "embedding", "classify", "score"),
    "tokenizer_mode": ("auto", "hf", "mistral"),
}
"""None is also accepted for each argument. An argument that rayform comes to support moves to `EngineConfig`."""

_SWITCHES = ("enable_", "disable_", "skip_", "use_", "async_", "fully_")
HARMLESS_TYPES: dict[str, Any] = {name: bool if name.startswith(_SWITCHES) else Any for name in HARMLESS_VALUES}


def without_harmless(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if not _is_harmless(name, value)}


def _is_harmless(name: str, value: Any) -> bool:
    values = HARMLESS_VALUES.get(name)
    return values is not None and (values == _ANY or value is None or value in values)
