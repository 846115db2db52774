"""A request as the engine runs it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ....params.sampling import SamplingParams
from ...grammar.constraint import Constraint
from ...grammar.vocabulary import Vocabulary
from ..scheduling.adapters import LoadedAdapter
from ..scheduling.images import PromptImages
from ..scheduling.prefix_cache import PrefixNode
from .detokenizer import Decode, DecodeToken
from .reasoning_parser import Phase, ReasoningParser


@dataclass(slots=True)
class EngineRequest:
    """A validated, tokenized request: the state that all its samples share."""

    id: int
    params: SamplingParams
    constraint: Constraint | None
    prompt_text: str | None
    prompt: list[int]
    images: PromptImages | None
    base_seed: int
    """The request's random seed mixed with its salt. Each sample's seed is derived from it."""
    max_tokens: int
    streamed: bool
    root: PrefixNode
    """The root of the prefix cache tree that the request may reuse."""
    phase: Phase
    """The reasoning phase in which generation starts."""
    separator: list[int]
    """The line breaks that the model would write before its answer, if the prompt ends by closing the thinking."""
    reasoning_parser: ReasoningParser | None
    thinking_budget: int | None
    """The most tokens of thinking."""
    model_ends: list[int]
    """All the model's end tokens, with the tokenizer's own first."""
    ends: frozenset[int]
    """The tokens that end an answer."""
    bad_words: list[list[int]]
    decode: Decode
    token_decoder: Callable[[list[int]], DecodeToken]
    """Given the preceding tokens, returns the function that decodes the next token for logprobs."""
    vocabulary: Vocabulary
    adapter: LoadedAdapter | None = None
    answer_prefix: list[int] = field(default_factory=list)
    """The tokens to write between the thinking and the answer. Without thinking, they are part of the prompt."""
    is_processed: bool = field(init=False)
    """Whether anything besides a constraint's mask changes the request's logits."""

    def __post_init__(self) -> None:
        self.is_processed = self.has_penalties or bool(self.restrictions())

    def keyed_prompt(self) -> list[int]:
        """Return a copy of the prompt for the prefix cache, with image tokens replaced by their image's identity."""
        return self.images.keyed(self.prompt) if self.images else list(self.prompt)

    @property
    def has_penalties(self) -> bool:
        params = self.params
        return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)

    def restrictions(self, *, of_text: bool = False) -> list[str]:
        """Return the names of the request's settings that can rule out tokens. `of_text` leaves out `min_tokens`."""
        names = ["allowed_token_ids", "bad_words", "logit_bias", "logits_processors"]
        return [name for name in (names if of_text else [*names, "min_tokens"]) if getattr(self.params, name)]
