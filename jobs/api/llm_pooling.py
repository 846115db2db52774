"""The implementation of `LLM.embed`, `LLM.classify` and `LLM.score`."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ...actors.engine.pooling.recipe import Recipe
from ...params import checks
from ...params.errors import InputError
from ...params.outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from ...params.pooling import PoolingParams, wrong_task
from ...params.requests import Prompt, Request, TextPrompt
from .llm_arguments import PromptForm, read_prompts, refuse_unsupported

Prompts = PromptForm | Iterable[PromptForm]
PoolingForm = PoolingParams | Sequence[PoolingParams] | None


class PoolingCall:
    """One call of `embed`, `classify` or `score`. `run` answers a list of requests and keeps their order."""

    def __init__(
        self,
        run: Callable[[list[Request]], list[RequestOutput]],
        params: PoolingForm,
        truncate_prompt_tokens: int | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        lora_request: object,
    ) -> None:
        self._run, self._params = run, PoolingParams() if params is None else params
        options = dict(tokenization_kwargs or {})
        self._add_special_tokens = checks.flag("add_special_tokens", options.pop("add_special_tokens", True))
        self._keep = options.pop("truncate_prompt_tokens", truncate_prompt_tokens)
        if checks.flag("truncation", options.pop("truncation", False)):
            self._keep = options.pop("max_length", -1)
        unknown = {f"tokenization_kwargs[{name!r}]": value for name, value in options.items()}
        refuse_unsupported(lora_request=lora_request, **unknown)

    def embed(self, prompts: Prompts) -> list[EmbeddingRequestOutput]:
        return [
            EmbeddingRequestOutput(outputs=EmbeddingOutput(_vector(output).tolist()), **_shared(output))
            for output in self._pool("embed", self._read(prompts))
        ]

    def classify(self, prompts: Prompts) -> list[ClassificationRequestOutput]:
        return [
            ClassificationRequestOutput(outputs=ClassificationOutput(_vector(output).tolist()), **_shared(output))
            for output in self._pool("classify", self._read(prompts))
        ]

    def score(
        self, queries: Prompts, documents: Prompts, model: str, recipe: Recipe | None
    ) -> list[ScoringRequestOutput]:
        if recipe is None:
            raise InputError(wrong_task(model, "generate", "score"))
        firsts, seconds = self._read(queries), self._read(documents)
        if len(firsts) not in (1, len(seconds)):
            raise InputError(f"score takes one query or one for each document, got {len(firsts)} for {len(seconds)}")
        repeats = len(seconds) if len(firsts) == 1 else 1
        if recipe.task == "embed":
            if not isinstance(self._params, PoolingParams):
                checks.refuse("pooling_params", "one PoolingParams where an embedding model scores", self._params)
            embedded = self._pool("embed", firsts + seconds)
            return list(map(_cosine, embedded[: len(firsts)] * repeats, embedded[len(firsts) :]))
        return [
            ScoringRequestOutput(
                outputs=ScoringOutput(_vector(each).item() if each.pooled else math.nan), **_shared(each)
            )
            for each in self._pool("score", list(map(_pair, firsts * repeats, seconds)))
        ]

    def _read(self, prompts: Prompts) -> list[Prompt]:
        given = read_prompts(prompts, self._add_special_tokens, {})
        if given.images:
            raise InputError("a pooling model takes no images")
        return given.prompts

    def _pool(self, task: str, prompts: list[Prompt]) -> list[RequestOutput]:
        params = [self._params] * len(prompts) if isinstance(self._params, PoolingParams) else self._params
        if not isinstance(params, Sequence) or not all(isinstance(each, PoolingParams) for each in params):
            checks.refuse("pooling_params", "a PoolingParams or a list of them", params)
        if len(params) != len(prompts):
            raise InputError(f"there are {len(prompts)} prompts but {len(params)} pooling_params")
        changes = {"task": task} | ({} if self._keep is None else {"truncate_prompt_tokens": self._keep})
        ready = {key: each.replace(**changes) for key, each in {id(each): each for each in params}.items()}
        return self._run([Request(prompt, pooling=ready[id(own)]) for prompt, own in zip(prompts, params, strict=True)])


def _pair(query: Prompt, document: Prompt) -> Prompt:
    if not (isinstance(query, TextPrompt) and isinstance(document, TextPrompt)):
        raise InputError("a cross-encoder scores texts, and not token ids")
    return TextPrompt(query.text, query.add_special_tokens, pair=document.text)


def _vector(output: RequestOutput) -> np.ndarray:
    return np.frombuffer(output.pooled or b"", np.float32)


def _shared(output: RequestOutput) -> dict[str, Any]:
    return {
        "request_id": output.request_id,
        "prompt_token_ids": output.prompt_token_ids,
        "error": output.outputs[0].error,
    }


def _cosine(query: RequestOutput, document: RequestOutput) -> ScoringRequestOutput:
    error, score = query.outputs[0].error or document.outputs[0].error, math.nan
    if error is None:
        one, other = _vector(query), _vector(document)
        score = float(one @ other / max(np.linalg.norm(one) * np.linalg.norm(other), np.float32(1e-12)))
    tokens = query.prompt_token_ids + document.prompt_token_ids
    return ScoringRequestOutput(document.request_id, ScoringOutput(score), tokens, error=error)
