"""The names that scripts import from `vllm.lora.request`."""

from ..params.lora import LoRARequest

__all__ = ["LoRARequest"]
