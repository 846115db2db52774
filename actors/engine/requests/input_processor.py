"""Checks a request against the model, and makes it ready to run."""

import functools
from itertools import chain
from typing import Any

from ....kernels.noise import mix
from ....params.config import EngineConfig
from ....params.errors import InputError
from ....params.lora import NOT_ENABLED, Adapter
from ....params.reasoning import thinking_switch
from ....params.requests import ChatPrompt, Request
from ....params.sampling import RequestOutputKind, SamplingParams
from ...grammar.constraint import Constraint
from ...grammar.vocabulary import Vocabulary
from ..images.placement import find_spans
from ..models.checkpoint import Checkpoint
from ..models.families import two_way_tokens
from ..models.lora.cache import AdapterCache
from ..models.lora.slots import AdapterSlots
from ..scheduling.adapters import LoadedAdapter
from ..scheduling.images import PromptImages
from ..scheduling.prefix_cache import PrefixNode
from .detokenizer import decoder, token_decoder
from .placeholders import Files
from .reasoning_parser import Phase, ReasoningParser
from .request import EngineRequest
from .tokenization import PromptEncoder

MAX_LOGPROBS = 2**24
"""The most logprob entries in one request's output."""

_NOT_FOR_SCORING = (
    "presence_penalty",
    "frequency_penalty",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "logits_processors",
    "min_tokens",
)


class InputProcessor:
    """Validates and tokenizes requests into `EngineRequest`s. Thread-safe."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer = checkpoint.tokenizer
        self._encoder = PromptEncoder(tokenizer)
        self._shared_root = PrefixNode() if config.enable_prefix_caching else None
        self.vocabulary = Vocabulary.from_tokenizer(tokenizer, checkpoint.vocab_size)
        self._token_decoder = functools.partial(token_decoder, tokenizer, self.vocabulary)
        self._parser_is_asked = config.reasoning_parser is not None
        self._parser_named = functools.cache(lambda name: ReasoningParser(name, tokenizer, self.vocabulary))
        self._parser({})  # A parser that does not fit the tokenizer is refused at start-up.
        self.context = checkpoint.max_model_len
        self._adapters: AdapterCache | None = None

    def take_adapters(self, slots: AdapterSlots | None) -> None:
        """Allow later requests to bring a LoRA adapter that fits `slots`."""
        if slots and slots.count:
            self._adapters = AdapterCache(slots)

    def forget_prefixes(self) -> None:
        """Start empty prefix cache trees for later requests. The old trees' blocks are evicted as memory is needed."""
        self._shared_root = self._shared_root and PrefixNode()
        if self._adapters:
            self._adapters.forget_prefixes()

    def build(
        self, request_id: int, request: Request, seed: int, constraint: Constraint | None, files: Files = ()
    ) -> EngineRequest:
        """Tokenize and validate a request. Raise InputError if it cannot run."""
        params = request.params or self._checkpoint.default_params()
        adapter = self._load(request.adapter) if request.adapter else None
        shared_root = adapter.root if adapter and self._shared_root else self._shared_root
        text, whole = self._encoder.encode(
            request.prompt, None if params.truncate_prompt_tokens else self.context, files
        )
        prompt = self._fit(whole, params.truncate_prompt_tokens)
        model_ends = self._checkpoint.end_tokens
        ignored = params.ignore_eos and constraint is None
        arguments = request.prompt.template_arguments if isinstance(request.prompt, ChatPrompt) else {}
        parser, switch, budget = self._parser(arguments), thinking_switch(arguments), params.thinking_token_budget
        if budget is not None and parser is None:
            raise InputError("thinking_token_budget needs an engine with a reasoning_parser")
        phase, separator = parser.read_prompt(prompt) if parser else (Phase.ANSWERING, [])
        # Where thinking is optional and nobody has asked for it, a constraint applies at once, as it does in vLLM.
        is_asked = self._parser_is_asked or switch or budget
        if parser and constraint and phase is Phase.UNDECIDED and not (is_asked or parser.expects_header(prompt)):
            phase = Phase.ANSWERING
        prefix = request.prompt.answer_prefix if isinstance(request.prompt, ChatPrompt) else ""
        if (prefix_tokens := self.vocabulary.spell(prefix.encode()) if prefix else []) is None:
            raise InputError(f"the model's tokens cannot spell the answer_prefix {prefix!r:.80}")
        if prefix and phase is Phase.ANSWERING:
            text, whole = f"{text}{self.vocabulary.decode(separator)}{prefix}", whole + separator + prefix_tokens
            prompt, separator, prefix_tokens = self._fit(whole, params.truncate_prompt_tokens), [], []
        images = self._place(whole, files, len(whole) - len(prompt)) if files else None
        max_tokens = min((params.max_tokens or self.context) + len(prefix_tokens), self.context - len(prompt))
        self._check(params, constraint, prompt, max_tokens)
        if constraint is not None and request.source is not None:
            constraint = constraint.with_source(request.source)
        return EngineRequest(
            id=request_id,
            params=params,
            constraint=constraint,
            prompt_text=text,
            prompt=prompt,
            images=images,
            base_seed=mix(mix(0, seed if params.seed is None else params.seed), request.salt),
            max_tokens=max_tokens,
            streamed=request.stream and params.output_kind is not RequestOutputKind.FINAL_ONLY,
            # Without prefix caching, a request's samples still share its prompt.
            root=shared_root or PrefixNode(),
            phase=phase,
            separator=separator,
            reasoning_parser=parser,
            thinking_budget=0 if switch is False else budget,  # Some templates have no switch, and always think.
            model_ends=model_ends,
            ends=frozenset([*(params.stop_token_ids or ()), *(() if ignored else model_ends)]),
            bad_words=[spelling for word in params.bad_words or () for spelling in self._spellings(word)],
            decode=decoder(self._tokenizer, params.skip_special_tokens, params.spaces_between_special_tokens),
            token_decoder=self._token_decoder if params.detokenize else lambda before: lambda token: None,
            vocabulary=self.vocabulary,
            adapter=adapter,
            answer_prefix=prefix_tokens,
        )

    def _parser(self, template_arguments: dict[str, Any]) -> ReasoningParser | None:
        name = self._checkpoint.reasoning_parser(template_arguments)
        return self._parser_named(name) if name else None

    def _load(self, adapter: Adapter) -> LoadedAdapter:
        if self._adapters is None:
            raise InputError(NOT_ENABLED)
        return self._adapters.get(adapter)

    def _fit(self, prompt: list[int], truncation: int | None) -> list[int]:
        if truncation is not None:
            prompt = prompt[-(self.context - 1 if truncation == -1 else truncation) :]
        if not prompt:
            raise InputError("the prompt is empty")
        if len(prompt) >= self.context:
            raise InputError(
                f"the prompt has {len(prompt)} tokens, which leaves no room for an answer: "
                f"max_model_len is {self.context}"
            )
        return prompt

    def _place(self, prompt: list[int], files: Files, start: int) -> PromptImages | None:
        spans = find_spans(prompt, list(chain.from_iterable(files)), start)
        two_way = bool(two_way_tokens(self._checkpoint.model_config))
        if two_way and spans and spans[-1].end == len(prompt) - start:
            raise InputError("the prompt ends inside an image")
        return PromptImages(spans, two_way) if spans else None

    def _check(self, params: SamplingParams, constraint: Constraint | None, prompt: list[int], max_tokens: int) -> None:
        size = self.vocabulary.size
        for field, tokens in {
            "the prompt": prompt,
            "stop_token_ids": params.stop_token_ids,
            "allowed_token_ids": params.allowed_token_ids,
            "logprob_token_ids": params.logprob_token_ids,
            "logit_bias": params.logit_bias,
        }.items():
            if tokens and not 0 <= min(tokens) <= max(tokens) < size:
                stray = next(token for token in tokens if not 0 <= token < size)
                raise InputError(f"{field} has the token id {stray}, outside the vocabulary of {size} tokens")
        for field, positions in {"logprobs": params.n * max_tokens, "prompt_logprobs": len(prompt)}.items():
            count = getattr(params, field) or 0
            if (entries := positions * (size if count == -1 else min(count, size))) > MAX_LOGPROBS:
                raise InputError(f"{field}={count} could give {entries} entries, and the limit is {MAX_LOGPROBS}")
        if constraint is not None and constraint.params.score_choices:
            for field in (*_NOT_FOR_SCORING, *(["repetition_penalty"] if params.repetition_penalty != 1 else [])):
                if getattr(params, field):
                    raise InputError(f"{field} cannot be combined with score_choices, which samples no tokens")

    def _spellings(self, word: str) -> list[list[int]]:
        """Return a bad word's tokens, and also its tokens after a space if only the first one differs."""
        bare, spaced = (
            self._tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).ids
            for text in (word.lstrip() or word, f" {word.lstrip()}")
        )
        if not bare:
            raise InputError(f"the bad word {word!r} has no tokens")
        return [bare, spaced] if len(spaced) == len(bare) and spaced[0] != bare[0] else [bare]
