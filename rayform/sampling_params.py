"""The names that scripts import from `vllm.sampling_params`."""

from .params.sampling import RequestOutputKind, SamplingParams
from .params.structured import GuidedDecodingParams, StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
