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
    """What `LLM.stream` yields as tokens arrive."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class SamplingParams(
    PydanticField, msgspec.Struct, omit_defaults=True, dict=True, forbid_unknown_fields=True, repr_omit_defaults=True
):
    """The settings of one request. A value out of range is a `ValueError` that names its field."""

    n: int = 1
    """The number of samples. They share the prompt's KV cache."""
    presence_penalty: float = 0.0
    """Subtracted once from each token that the output holds."""
    frequency_penalty: float = 0.0
    """Subtracted from a token for each time that the output holds it."""
    repetition_penalty: float = 1.0
    """Divides the positive and multiplies the negative logits of tokens in the prompt or the output."""
    temperature: float = 1.0
    """0 is greedy."""
    top_p: float = 1.0
    """Keeps the likeliest tokens, up to the one that brings their probability to this."""
    top_k: int = 0
    """Keeps this many of the likeliest tokens, and their ties. 0 and -1 keep all."""
    min_p: float = 0.0
    """Drops tokens whose probability is under this share of the likeliest one's."""
    seed: int | None = None
    """Fixes the request's noise, whatever shares its batch and wherever it runs."""
    stop: str | list[str] | None = []
    """Strings that end the output. The text is cut before them."""
    stop_token_ids: list[int] | None = []
    """Tokens that end the output, besides the model's own."""
    ignore_eos: bool = False
    """Goes on past the model's end tokens. A constrained answer ends all the same."""
    max_tokens: int | None = 16
    """None means as many as the context has room for."""
    min_tokens: int = 0
    """No end token or stop string ends a shorter output."""
    logprobs: int | None = None
    """Reports each output token's logprob and those of this many likeliest tokens; -1 for all."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens."""
    detokenize: bool = True
    """False leaves `text` empty."""
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True
    logits_processors: list[Any] | None = None
    """Callables of `(output_ids, logits)` or `(prompt_ids, output_ids, logits)` that return logits, run on a worker."""
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    """Keeps only this many of the prompt's last tokens; -1 for as many as leave room for an answer."""
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    """Added to the logits of these tokens."""
    allowed_token_ids: list[int] | None = None
    """The only tokens that may be chosen."""
    bad_words: list[str] | None = []
    """Words whose last token is banned where it would complete them."""
    thinking_token_budget: int | None = None
    """Ends a reasoning model's thinking after this many tokens."""
    guided_decoding: GuidedDecodingParams | None = None
    """The older spelling of `structured_outputs`, into which it moves."""
    max_completion_tokens: int | None = None
    """OpenAI's name for `max_tokens`, whose place it takes."""
    logprob_token_ids: list[int] | None = None
    """Reports the logprobs of these tokens in place of the likeliest ones. `logprobs` becomes their count."""

    def __post_init__(self) -> None:
        self._check_distribution()
        self._check_tokens()
        self._check_ending()
        self._check_output()
        self._check_constraint()

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """Like the constructor, but None means a field's default, and biases are clamped to [-100, 100]."""
        fields = {name: value for name, value in fields.items() if value is not None or name == "max_tokens"}
        if biases := fields.get("logit_bias"):
            fields["logit_bias"] = {token: min(100.0, max(-100.0, bias)) for token, bias in biases.items()}
        return cls(**fields)

    def clone(self) -> Self:
        """A deep copy that shares the logits processors, which may be large."""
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
