"""What a request returns, and the counters of `LLM.stats()`."""

from dataclasses import dataclass
from typing import Any, Generic, Literal, Self, TypeVar

import msgspec

from .dataclass_view import WithVars, also_dataclass

FinishReason = Literal["stop", "length", "error"]


@also_dataclass
class Logprob(WithVars, msgspec.Struct, array_like=True):
    """A token's log-probability at one position, with its rank and its text."""

    logprob: float
    rank: int | None = None
    """The token's rank by probability, where 1 is the likeliest."""
    decoded_token: str | None = None


@also_dataclass
class Span(WithVars, msgspec.Struct):
    """The location of a quote in its source text: `source[start:end]` is the quoted text."""

    path: str
    """A JSON pointer into the answer, such as "/people/0"."""
    start: int
    end: int

    def __getitem__(self, key: str) -> Any:
        """Return a field by name, so that code written for the `spans` column's dicts also works on this."""
        return vars(self)[key]


@also_dataclass
class CompletionOutput(WithVars, msgspec.Struct, omit_defaults=True):
    """One generated answer to a request.

    A failed answer raises no exception, so check `valid` before using `parsed` or `text`.

    Example:
        >>> answer = llm.generate(prompt, params)[0].outputs[0]
        >>> print(answer.parsed if answer.valid else answer.error)
    """

    index: int
    """The answer's position among the request's `n` answers."""
    text: str
    """The answer, without a reasoning model's thinking."""
    token_ids: list[int]
    """Every generated token, including the thinking."""
    cumulative_logprob: float | None = None
    """The sum of the generated tokens' logprobs. None unless `logprobs` was requested."""
    logprobs: list[dict[int, Logprob]] | None = None
    """For each token, its logprob and the likeliest tokens', by id. A constraint renormalizes them to allowed tokens.
    """
    finish_reason: FinishReason | None = None
    """Why the answer ended: "stop", "length" (out of tokens) or "error". None while it is being generated."""
    stop_reason: int | str | None = None
    """The stop string or stop token id that ended the answer. None for the tokenizer's own end token."""
    valid: bool = False
    """Whether the answer finished without an error, and meets its whole constraint if it has one."""
    error: str | None = None
    """Why a finished answer is not valid."""
    parsed: Any = None
    """The value of a valid constrained answer: parsed JSON, the chosen label, or otherwise its text."""
    reasoning: str | None = None
    """A reasoning model's thinking, or None if there was none."""
    probabilities: dict[str, float] | None = None
    """The probability of each choice. None without `score_choices`."""
    spans: list[Span] | None = None
    """The location in the source of each quote of a valid answer. None if the schema has no quotes."""

    def finished(self) -> bool:
        """Return whether the answer has ended."""
        return self.finish_reason is not None


@also_dataclass
class RequestOutput(WithVars, msgspec.Struct, omit_defaults=True):
    """The result of one prompt of `LLM.generate`, `chat` or `stream`.

    Example:
        >>> [output] = llm.generate("The capital of France is")
        >>> print(output.outputs[0].text)
    """

    request_id: str
    prompt: str | None
    """The text that the model saw; None if the prompt was given as tokens."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    """The request's `n` answers, ordered by index. A streamed delta has only those that changed."""
    finished: bool
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    """The logprobs of each prompt token, if they were requested. The first token has None."""
    num_cached_tokens: int = 0
    metrics: None = None
    """Always None, as in vLLM's offline API by default."""
    pooled: bytes | None = None
    """A pooling request's vector, as float32 bytes. Its one entry in `outputs` only tells whether it failed."""
    resampled: bool = False
    """Whether an answer failed validation and was sampled again."""
    omitted_prompt_tokens: int = 0
    """The number of tokens that `prompt_token_ids` leaves out. It is 0 in all that `LLM` returns."""

    @property
    def num_prompt_tokens(self) -> int:
        """The length of the prompt in tokens."""
        return len(self.prompt_token_ids) + self.omitted_prompt_tokens

    def omit_prompt(self) -> None:
        """Drop the prompt's text, and its tokens too unless `prompt_logprobs` refers to them."""
        self.prompt = None
        if not self.prompt_logprobs:
            self.prompt_token_ids, self.omitted_prompt_tokens = [], self.num_prompt_tokens

    @classmethod
    def failed(cls, request_id: int, error: str, samples: int = 1) -> Self:
        """Return a finished output in which each of the `samples` answers is empty and carries `error`."""
        outputs = [CompletionOutput(index, "", [], finish_reason="error", error=error) for index in range(samples)]
        return cls(str(request_id), None, [], outputs, finished=True)


@also_dataclass
class EmbeddingOutput(WithVars, msgspec.Struct):
    """The embedding vector of one text."""

    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@also_dataclass
class ClassificationOutput(WithVars, msgspec.Struct):
    """The class probabilities of one text."""

    probs: list[float]
    """The probability of each class, in the order of the model's `id2label`."""

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@also_dataclass
class ScoringOutput(WithVars, msgspec.Struct):
    """The score of one pair of texts."""

    score: float


Pooled = TypeVar("Pooled")


@dataclass
class PoolingRequestOutput(Generic[Pooled]):
    """The result of one prompt of `LLM.embed`, `classify` or `score`."""

    request_id: str
    outputs: Pooled
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    finished: bool = True
    """Always True, as in vLLM's offline API."""
    error: str | None = None
    """Why the request failed. Its vector is then empty, and its score is NaN."""


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """The result of `LLM.embed` for one prompt. The vector is `outputs.embedding`."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """The result of `LLM.classify` for one prompt. The class probabilities are `outputs.probs`."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """The result of `LLM.score` for one pair of texts. The score is `outputs.score`."""


class TokenCounts(msgspec.Struct):
    """The tokens that one engine has processed since it started."""

    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    """The prompt tokens that came from the prefix cache."""
    generated_tokens: int = 0
    forced_tokens: int = 0
    """The generated tokens that a constraint dictated, so that they were not sampled."""


class ReplicaStats(msgspec.Struct):
    """One replica's process, its Ray node, and its count of finished requests."""

    pid: int
    node_id: str
    requests: int
    """How many requests the replica has finished."""


class Stats(TokenCounts):
    """The counters that `LLM.stats()` returns, summed over all replicas since the start."""

    grammars_compiled: int = 0
    masks_shipped: int = 0
    """How many times a compiled grammar was sent to a worker."""
    retried_requests: int = 0
    """Requests sent again because their worker died."""
    deduplicated_requests: int = 0
    """Greedy requests that shared the output of an identical request, and so never reached an engine."""
    max_model_len: int | None = None
    """The most tokens in a prompt and its answer, once a replica has started."""
    replicas: list[ReplicaStats] = []
    """The replicas that are ready now."""
    fallbacks: list[str] = []
    """A message for each slower path that a GPU replica fell back to, with the cause and the remedy."""
