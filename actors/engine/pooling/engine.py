"""The engine of a pooling model. Each step runs whole texts, and finishes all of them."""

from collections import deque
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from ....params.config import EngineConfig
from ....params.errors import InputError, RunError, first_line
from ....params.lora import NOT_ENABLED
from ....params.outputs import CompletionOutput, RequestOutput, TokenCounts
from ....params.pooling import PoolingParams, wrong_task
from ....params.requests import Request
from ...grammar.constraint import Constraint
from ...grammar.vocabulary import Vocabulary
from ..execution.device import STEP_TOKENS
from ..models.checkpoint import Checkpoint
from .backbone import Packed
from .loader import PoolingLoader
from .pooler import finish, pool
from .recipe import Recipe
from .texts import EncodedText, TextEncoder


class Waiting(NamedTuple):
    request_id: int
    text: EncodedText
    params: PoolingParams


class PoolingEngine:
    """Runs a pooling model behind `Engine`'s interface. Step it on one thread; any thread may add and abort."""

    @torch.inference_mode()
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, recipe: Recipe) -> None:
        loader = PoolingLoader(config, checkpoint, recipe)
        self._recipe, self.context = recipe, loader.max_length
        self._encoder = TextEncoder(checkpoint.tokenizer, recipe, checkpoint.vocab_size, loader.max_length)
        self._backbone, self._head = loader.load()
        self._max_texts = config.max_num_seqs
        self._max_tokens = config.max_num_batched_tokens or STEP_TOKENS[self._backbone.kernels.device.type]
        self._inbox: deque[Waiting | RequestOutput | int] = deque()
        """From other threads: requests to run, failures to report, and the ids of requests to abort."""
        self._waiting: dict[int, Waiting] = {}
        self.counts = TokenCounts()
        # The driver compiles a request's constraint before this engine can refuse to generate.
        bytewise = [bytes([byte]) for byte in range(256)]
        self.vocabulary = Vocabulary(bytewise, checkpoint.tokenizer.backend_tokenizer.to_str(), "single bytes")
        self._run([EncodedText([0, 0], [0, 0])])  # Kernels compile on first use, which belongs to start-up.

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._inbox)

    def add(self, request_id: int, request: Request, seed: int = 0, constraint: Constraint | None = None) -> None:
        """Tokenize a request and queue it. One that cannot run comes back from `step` as a failed output."""
        try:
            if (params := request.pooling) is None:
                raise InputError(wrong_task(self._recipe.model, self._recipe.task, "generate"))
            if request.adapter:
                raise InputError(NOT_ENABLED)
            self._recipe.check(params)
            self._inbox.append(Waiting(request_id, self._encoder.encode(request.prompt, params), params))
        except Exception as error:  # Whatever is wrong with one request must cost the others nothing.
            samples = request.params.n if request.params else 1
            self._inbox.append(RequestOutput.failed(request_id, first_line(error), samples))

    def reset_prefix_cache(self) -> None:
        """Do nothing, since an encoder caches no prefixes."""

    def abort(self, request_id: int) -> None:
        self._inbox.append(request_id)

    def follow(self) -> NoReturn:
        raise RunError("a pooling model has only one rank")

    @torch.inference_mode()
    def step(self) -> list[RequestOutput]:
        """Run one batch, and return its outputs and those of the requests that could not run."""
        outputs = []
        for _ in range(len(self._inbox)):
            match self._inbox.popleft():
                case Waiting() as request:
                    self._waiting[request.request_id] = request
                case RequestOutput() as failure:
                    outputs.append(failure)
                case request_id:
                    self._waiting.pop(request_id, None)
        if batch := self._schedule():
            vectors = self._run([request.text for request in batch])
            for params, rows in _rows_by_params(batch):
                values = finish(vectors[rows], self._recipe, params).numpy()
                are_finite = np.isfinite(values).all(1)
                outputs += [_output(batch[row], *each) for row, *each in zip(rows, values, are_finite, strict=True)]
        return outputs

    def _schedule(self) -> list[Waiting]:
        """Take the oldest requests that fit a step. A text that is longer than a step runs alone."""
        batch: list[Waiting] = []
        tokens = 0
        for request in self._waiting.values():
            if batch and (len(batch) == self._max_texts or tokens + len(request.text.tokens) > self._max_tokens):
                break
            batch.append(request)
            tokens += len(request.text.tokens)
        for request in batch:
            del self._waiting[request.request_id]
        self.counts.prompt_tokens += tokens
        return batch

    def _run(self, texts: list[EncodedText]) -> Tensor:
        packed, unpooled = Packed.of(texts), np.array([text.unpooled for text in texts])
        states, kernels = self._backbone.states(packed), self._backbone.kernels
        vectors = torch.cat([pool(states, packed.batch, unpooled, mode, kernels) for mode in self._recipe.modes], 1)
        for layer in self._head:
            vectors = layer(vectors)
        return vectors.cpu()


def _rows_by_params(batch: list[Waiting]) -> list[tuple[PoolingParams, list[int]]]:
    groups: dict[tuple[object, ...], tuple[PoolingParams, list[int]]] = {}
    for row, (_, _, params) in enumerate(batch):
        groups.setdefault((params.dimensions, params.use_activation, params.normalize), (params, []))[1].append(row)
    return list(groups.values())


def _output(request: Waiting, vector: np.ndarray, is_finite: bool) -> RequestOutput:
    if not is_finite:
        return RequestOutput.failed(request.request_id, "the model's output is not finite; try dtype float32")
    sample = CompletionOutput(0, "", [], finish_reason="stop", valid=True)
    return RequestOutput(str(request.request_id), None, request.text.tokens, [sample], True, pooled=vector.tobytes())
