"""Changes to logits other than masks: logit bias, penalties, banned tokens and custom logits processors."""

import inspect
from array import array
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....kernels.batch import mask_words
from ....params.errors import InputError
from ..requests.request import EngineRequest


class LogitsProcessors:
    """One sample's penalties, biases, banned tokens and custom processors. Created only for samples that use any."""

    def __init__(self, request: EngineRequest) -> None:
        self._request = request
        params = request.params
        self._penalized = request.has_penalties
        self._output: list[int] = []
        # Every token whose logit changes has a place in these arrays, which grow as new tokens appear.
        self._places: dict[int, int] = {}
        self.tokens, self.biases, self.divisors, self.deductions = array("q"), array("f"), array("f"), array("f")
        for token, bias in (params.logit_bias or {}).items():
            self.biases[self._place(token)] = bias
        if params.repetition_penalty != 1:
            for token in request.prompt:
                self.divisors[self._place(token)] = params.repetition_penalty
        self._counted: set[int] = set()
        self._allowed = None if params.allowed_token_ids is None else np.array(params.allowed_token_ids)
        self._processors = [(processor, _takes_prompt(processor)) for processor in params.logits_processors or ()]

    def update(self, output: list[int]) -> None:
        """Count the tokens that are new in the sample's output."""
        for token in output[len(self._output) :]:
            self._note(token)

    def _note(self, token: int) -> None:
        self._output.append(token)
        if self._penalized:
            params, place = self._request.params, self._place(token)
            self.divisors[place] = params.repetition_penalty
            self.deductions[place] += params.frequency_penalty
            if token not in self._counted:
                self._counted.add(token)
                self.deductions[place] += params.presence_penalty

    def process(self, logits: Tensor) -> None:
        """Run the request's custom logits processors on its row, in place. Masked tokens stay masked."""
        if not self._processors:
            return
        masked, result = logits == -torch.inf, logits
        for processor, takes_prompt in self._processors:
            arguments = [self._request.prompt[:]] if takes_prompt else []
            result = processor(*arguments, self._output[:], result)
            if not isinstance(result, Tensor) or result.shape != logits.shape:
                raise InputError(f"it must return a tensor of shape {tuple(logits.shape)}, got {result!r:.80}")
        logits.copy_(result).masked_fill_(masked, -torch.inf)

    def allowed(self, complete: bool) -> NDArray[np.uint32] | None:
        """Return the bitmask for `allowed_token_ids`, or None if unset. A `complete` answer may always end."""
        if self._allowed is None:
            return None
        flags = np.zeros(mask_words(self._request.vocabulary.size) * 32, bool)
        flags[self._allowed] = True
        flags[self._request.model_ends] |= complete
        return np.packbits(flags, bitorder="little").view(np.uint32)

    def banned(self, may_end: bool) -> list[int]:
        """Return the tokens that `bad_words` and `min_tokens` rule out next.

        Stop tokens are banned only if the answer `may_end` here. Elsewhere they are ordinary text.
        """
        output, request = self._output, self._request
        banned = [word[-1] for word in request.bad_words if len(word) == 1 or output[1 - len(word) :] == word[:-1]]
        if may_end and len(output) < request.params.min_tokens:
            banned += [*request.ends, *request.model_ends]
        return banned

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self.tokens)
            self.tokens.append(token)
            self.biases.append(0.0)
            self.divisors.append(1.0)
            self.deductions.append(0.0)
        return self._places[token]


def _takes_prompt(processor: Any) -> bool:
    signature = inspect.signature(processor.forward if isinstance(processor, torch.nn.Module) else processor)
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = signature.parameters.values()
    return sum(each.kind in positional and each.default is each.empty for each in parameters) == 3
