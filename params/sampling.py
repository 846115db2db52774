"""How one request is sampled. The fields and their meaning are vLLM's."""

import copy
import warnings
from collections.abc import Mapping
from enum import Enum
from typing import Any, Self

import msgspec

from . import checks
from .errors import InputError
from .pydantic_field import PydanticField
from .structured import GuidedDecodingParams, StructuredOutputsParams

MAX_SAMPLES = 16384
MAX_LOGPROB_TOKEN_IDS = 256
MIN_TEMPERATURE = 0.01


class RequestOutputKind(Enum):
    """The form of the outputs of `LLM.stream`: all the text so far, only the new text, or only the final output."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class SamplingParams(
    PydanticField, msgspec.Struct, omit_defaults=True, dict=True, forbid_unknown_fields=True, repr_omit_defaults=True
):
    """The sampling settings of a request, with vLLM's names and meanings.

    Raises:
        InputError: A value is out of range. This is a `ValueError`, and its message names the field.

    Example:
        >>> llm.generate("The capital of France is", SamplingParams(temperature=0, max_tokens=8))
    """

    n: int = 1
    """How many answers to sample for each prompt."""
    presence_penalty: float = 0.0
    """Subtracted from the logit of each token that is already in the output."""
    frequency_penalty: float = 0.0
    """Subtracted from a token's logit once for each time that it occurs in the output."""
    repetition_penalty: float = 1.0
    """Above 1, discourages tokens that are already in the prompt or the output, by scaling their logits."""
    temperature: float = 1.0
    """The sampling randomness. 0 always takes the likeliest token (greedy decoding)."""
    top_p: float = 1.0
    """Sample only from the likeliest tokens whose probabilities add up to this (nucleus sampling)."""
    top_k: int = 0
    """Sample only from this many of the likeliest tokens, and their ties. 0 and -1 mean all."""
    min_p: float = 0.0
    """Drop tokens whose probability is under this fraction of the likeliest token's."""
    seed: int | None = None
    """The request's random seed. It gives the same random numbers in any batch and on any replica."""
    stop: str | list[str] | None = []
    """Strings that end the output. The text is cut before them."""
    stop_token_ids: list[int] | None = []
    """Token ids that end the output, in addition to the model's end tokens."""
    ignore_eos: bool = False
    """Keep generating past the model's end tokens. A constrained answer still ends."""
    max_tokens: int | None = 16
    """The most tokens to generate for each answer. None means as many as fit in the context."""
    min_tokens: int = 0
    """The fewest tokens to generate before an end token or a stop string may end the output."""
    logprobs: int | None = None
    """Report each output token's logprob, and those of this many likeliest tokens; -1 for all."""
    prompt_logprobs: int | None = None
    """Report each prompt token's logprob, and those of this many likeliest tokens; -1 for all."""
    detokenize: bool = True
    """Whether to decode the output tokens. False leaves `text` empty."""
    skip_special_tokens: bool = True
    """Leave special tokens out of the output's text."""
    spaces_between_special_tokens: bool = True
    """Allow the tokenizer to put spaces between special tokens in the output's text."""
    logits_processors: list[Any] | None = None
    """Callables that take `(output_ids, logits)` or `(prompt_ids, output_ids, logits)` and return logits, on a worker.
    """
    include_stop_str_in_output: bool = False
    """Keep the stop string or stop token in the output's text."""
    truncate_prompt_tokens: int | None = None
    """Keep only this many of the prompt's last tokens; -1 for as many as leave room for an answer."""
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    """The form of the outputs of `LLM.stream`: all the text so far, only the new text, or only the final output."""
    structured_outputs: StructuredOutputsParams | None = None
    """A constraint that the answer must meet, such as a JSON Schema, a regex or a list of choices."""
    logit_bias: dict[int, float] | None = None
    """A number to add to the logit of each of these token ids."""
    allowed_token_ids: list[int] | None = None
    """The only token ids that may be generated."""
    bad_words: list[str] | None = []
    """Words that must not be generated. A word's last token is banned wherever it would complete the word."""
    thinking_token_budget: int | None = None
    """End a reasoning model's thinking after this many tokens."""
    guided_decoding: GuidedDecodingParams | None = None
    """vLLM's older name for `structured_outputs`. Its value is moved there."""
    max_completion_tokens: int | None = None
    """OpenAI's name for `max_tokens`, which it overrides."""
    logprob_token_ids: list[int] | None = None
    """Report the logprobs of these token ids in place of the likeliest ones. `logprobs` is set to their count."""

    def __post_init__(self) -> None:
        self._check_distribution()
        self._check_tokens()
        self._check_ending()
        self._check_output()
        self._check_constraint()

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """Build params from values that may be None, as vLLM's method does.

        Args:
            **fields: The constructor's arguments. None means the default, except for `max_tokens`. Values of
                `logit_bias` are clamped to [-100, 100].

        Raises:
            InputError: A value is out of range.
        """
        fields = {name: value for name, value in fields.items() if value is not None or name == "max_tokens"}
        if biases := fields.get("logit_bias"):
            fields["logit_bias"] = {token: min(100.0, max(-100.0, bias)) for token, bias in biases.items()}
        return cls(**fields)

    def clone(self) -> Self:
        """Return a deep copy. The logits processors, which may be large, are shared."""
        return copy.deepcopy(self, {id(processor): processor for processor in self.logits_processors or ()})

    def _check_distribution(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number("repetition_penalty", self.repetition_penalty, 0, above_low=True)
        self.temperature = checks.number("temperature", self.temperature, 0)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, above_low=True)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        self.seed = None if self.seed in (None, -1) else checks.integer("seed", self.seed, -(2**63), 2**64 - 1)
        if 0 < self.temperature < MIN_TEMPERATURE:
            warnings.warn(f"temperature {self.temperature} is raised to {MIN_TEMPERATURE}; 0 is greedy", stacklevel=3)
            self.temperature = MIN_TEMPERATURE
        if self.temperature == 0:
            if self.n > 1:
                checks.refuse("n", "1 at temperature 0, where all samples are the same", self.n)
            self.top_p, self.top_k, self.min_p = 1.0, 0, 0.0

    def _check_tokens(self) -> None:
        self.bad_words = [] if self.bad_words is None else checks.strings("bad_words", self.bad_words)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = checks.token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                checks.refuse("allowed_token_ids", "a non-empty list", [])
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                checks.refuse("logit_bias", "a dict from token ids to numbers", self.logit_bias)
            self.logit_bias = dict(_checked_bias(*entry) for entry in self.logit_bias.items())
        if self.logits_processors is not None:
            self.logits_processors = checks.items("logits_processors", self.logits_processors)
            if not all(map(callable, self.logits_processors)):
                checks.refuse("logits_processors", "a list of callables", self.logits_processors)
        self.truncate_prompt_tokens = checks.optional_integer("truncate_prompt_tokens", self.truncate_prompt_tokens, -1)
        if self.truncate_prompt_tokens == 0:
            checks.refuse("truncate_prompt_tokens", "at least 1, or -1", 0)

    def _check_ending(self) -> None:
        self.stop = [] if self.stop is None else checks.strings("stop", self.stop)
        self.stop_token_ids = checks.token_ids("stop_token_ids", () if (ids := self.stop_token_ids) is None else ids)
        self.ignore_eos = checks.flag("ignore_eos", self.ignore_eos)
        if self.max_completion_tokens is not None:
            self.max_tokens = checks.integer("max_completion_tokens", self.max_completion_tokens, 1)
            self.max_completion_tokens = None
        self.max_tokens = checks.optional_integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            checks.refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        budget = checks.optional_integer("thinking_token_budget", self.thinking_token_budget, -1)
        self.thinking_token_budget = None if budget == -1 else budget

    def _check_output(self) -> None:
        for field in ("logprobs", "prompt_logprobs"):
            count = getattr(self, field)
            setattr(self, field, 1 if count is True else checks.optional_integer(field, count, -1))
        if self.logprob_token_ids is not None:
            self.logprob_token_ids = checks.token_ids("logprob_token_ids", self.logprob_token_ids) or None
        if wanted := len(self.logprob_token_ids or ()):
            checks.integer("the length of logprob_token_ids", wanted, 1, MAX_LOGPROB_TOKEN_IDS)
            if self.logprobs not in (None, wanted):
                checks.refuse("logprobs", f"the length of logprob_token_ids ({wanted}), or None", self.logprobs)
            self.logprobs = wanted
        for field in (
            "detokenize",
            "skip_special_tokens",
            "spaces_between_special_tokens",
            "include_stop_str_in_output",
        ):
            setattr(self, field, checks.flag(field, getattr(self, field)))
        if self.stop and not self.detokenize:
            checks.refuse("detokenize", "True when stop strings are set", False)
        if not isinstance(self.output_kind, RequestOutputKind):
            checks.refuse("output_kind", "a RequestOutputKind", self.output_kind)

    def _check_constraint(self) -> None:
        constraint: object = self.structured_outputs
        if self.guided_decoding is not None:
            if constraint is not None:
                raise InputError("set structured_outputs or its older spelling guided_decoding, not both")
            constraint, self.guided_decoding = self.guided_decoding, None
        if isinstance(constraint, dict):
            constraint = StructuredOutputsParams(**constraint)
        elif isinstance(constraint, GuidedDecodingParams):
            constraint = constraint.modernized()
        if not isinstance(constraint, StructuredOutputsParams | None):
            checks.refuse("structured_outputs", "a StructuredOutputsParams", constraint)
        self.structured_outputs = constraint


def _checked_bias(token: object, bias: object) -> tuple[int, float]:
    if isinstance(token, str) and token.isdecimal():  # JSON has only string keys.
        token = int(token)
    token = checks.integer("each key of logit_bias", token, 0)
    return token, -float("inf") if bias == -float("inf") else checks.number("each logit_bias", bias, -1e30, 1e30)
