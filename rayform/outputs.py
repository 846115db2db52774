"""The names that scripts import from `vllm.outputs`."""

from .params.outputs import CompletionOutput, Logprob, RequestOutput

__all__ = ["CompletionOutput", "Logprob", "RequestOutput"]
