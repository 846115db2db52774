"""Decides when an invalid answer is sampled again, and with which random seed and temperature."""

from ....kernels.noise import mix
from ....params.outputs import CompletionOutput
from ....params.quote import NEEDS_LOCALE
from .request import EngineRequest

RETRIES = 3
"""The most retries of an answer that passed the token masks but fails validation against the whole schema."""
RETRY_TEMPERATURE = 1.0
"""The temperature for retries of a greedy request, which would otherwise repeat its invalid answer."""


def attempt_seed(request: EngineRequest, index: int, attempt: int) -> int:
    """Return the random seed for one attempt at sample `index`. It is distinct, and the same on every replica."""
    return mix(mix(request.base_seed, index), attempt)


def attempt_temperature(request: EngineRequest, attempt: int) -> float:
    return request.params.temperature or (RETRY_TEMPERATURE if attempt else 0.0)


def deserves_retry(request: EngineRequest, result: CompletionOutput, attempt: int, closed_early: bool) -> bool:
    """Return whether to sample an invalid answer again.

    A streamed answer cannot be taken back, and an answer that was cut off would be cut off again.
    """
    if result.valid or result.finish_reason == "error" or attempt >= RETRIES or request.streamed:
        return False
    if NEEDS_LOCALE in (result.error or ""):  # The model would move on to some other date or amount.
        return False
    return closed_early or (result.finish_reason == "stop" and not isinstance(result.stop_reason, str))
