"""What a request returns, and the counters of `LLM.stats()`."""

from dataclasses import dataclass
from typing import Any, Generic, Literal, Self, TypeVar

import msgspec

from .dataclass_view import WithVars, also_dataclass

FinishReason = Literal["stop", "length", "error"]


@also_dataclass
class Logprob(WithVars, msgspec.Struct, array_like=True):
    logprob: float
    rank: int | None = None
    """1 for the likeliest token."""
    decoded_token: str | None = None


@also_dataclass
class Span(WithVars, msgspec.Struct):
    """Where a quote stands: `source[start:end]` is its value."""

    path: str
    """A JSON pointer into the answer, such as "/people/0"."""
    start: int
    end: int

    def __getitem__(self, key: str) -> Any:
        """So that code which reads the column `spans` can read these too."""
        return vars(self)[key]


@also_dataclass
class CompletionOutput(WithVars, msgspec.Struct, omit_defaults=True):
    """One sample of a request."""

    index: int
    text: str
    """The answer, without a reasoning model's thinking."""
    token_ids: list[int]
    """Every generated token, those of the thinking too."""
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    """For each token: itself, then the likeliest ones. Under a constraint they are over the allowed tokens."""
    finish_reason: FinishReason | None = None
    """None while the sample is running."""
    stop_reason: int | str | None = None
    """The stop string or token that ended it; None for the tokenizer's own end token."""
    valid: bool = False
    """The sample has finished, did not fail, and meets its whole constraint if it has one."""
    error: str | None = None
    """Why a finished sample is not valid."""
    parsed: Any = None
    """A valid answer under a constraint: its value for JSON, otherwise its text."""
    reasoning: str | None = None
    probabilities: dict[str, float] | None = None
    """Each choice's probability, with `score_choices`."""
    spans: list[Span] | None = None
    """Where each quote of a valid answer stands in the source. None if the schema has no quotes."""

    def finished(self) -> bool:
        return self.finish_reason is not None


@also_dataclass
class RequestOutput(WithVars, msgspec.Struct, omit_defaults=True):
    """A request's samples, by index."""

    request_id: str
    prompt: str | None
    """The text that the model saw; None if the prompt was given as tokens."""
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    finished: bool
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int = 0
    metrics: None = None
    """Always None, as in vLLM's offline API by default."""
    pooled: bytes | None = None
    """The vector of a pooling request, in float32. Its one sample has no text, and tells whether it failed."""
    resampled: bool = False
    """Whether a first answer was rejected, so that it was sampled again."""

    @classmethod
    def failed(cls, request_id: int, error: str, samples: int = 1) -> Self:
        """The result of a request that could not run."""
        outputs = [CompletionOutput(index, "", [], finish_reason="error", error=error) for index in range(samples)]
        return cls(str(request_id), None, [], outputs, finished=True)


@also_dataclass
class EmbeddingOutput(WithVars, msgspec.Struct):
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@also_dataclass
class ClassificationOutput(WithVars, msgspec.Struct):
    probs: list[float]
    """In the order of the model's `id2label`."""

    @property
    def num_classes(self) -> int:
        return len(self.probs)


@also_dataclass
class ScoringOutput(WithVars, msgspec.Struct):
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
    error: str | None = None
    """Why the request failed. Its vector is then empty, and its score is NaN."""


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass


class TokenCounts(msgspec.Struct):
    """What one engine has done since it started."""

    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    """The prompt tokens that came from the prefix cache."""
    generated_tokens: int = 0
    forced_tokens: int = 0
    """The generated tokens that a constraint dictated, so that they were not sampled."""


class ReplicaStats(msgspec.Struct):
    pid: int
    node_id: str
    requests: int
    """The requests that it has finished."""


class Stats(TokenCounts):
    """What an `LLM` has done since it started, over all its replicas."""

    grammars_compiled: int = 0
    masks_shipped: int = 0
    """Deliveries of one grammar to one worker."""
    retried_requests: int = 0
    """Requests sent again because their worker died."""
    deduplicated_requests: int = 0
    """Greedy requests that got the output of an equal one, and so never reached an engine."""
    replicas: list[ReplicaStats] = []
    """The replicas that are ready now."""
    fallbacks: list[str] = []
    """Each way in which a replica has run slower than its GPU allows, with the cause and the remedy."""
