"""Selects log-probabilities on the device, and converts them on the host to the form that outputs carry."""

import math
from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....kernels.reference import Kernels
from ....params.outputs import Logprob
from ..requests.detokenizer import DecodeToken
from ..requests.scoring import ChoiceSequence, PromptLogprobsSequence, ScoredSequence
from .readback import Readback


def score(spans: list[tuple[ScoredSequence, slice]], logits: Tensor, kernels: Kernels, readback: Readback) -> None:
    """Queue the readback of prompt logprobs and choice scores. `spans` gives each sequence's rows of `logits`."""
    for sequence, span in spans:
        if isinstance(sequence, PromptLogprobsSequence):
            _score_prompt(sequence, logits[span], kernels, readback)
    if choices := [(sequence, span) for sequence, span in spans if isinstance(sequence, ChoiceSequence)]:
        _score_choices(choices, logits, kernels, readback)


def logprobs_of(logits: Tensor, rows: list[int], kernels: Kernels) -> Tensor:
    """Return the log-softmax of the given rows of `logits`. `rows` must be in ascending order."""
    if len(rows) < len(logits):
        logits = logits.index_select(0, kernels.upload(np.array(rows)))
    return logits.log_softmax(-1)


def rank(logprobs: Tensor, tokens: Tensor, counts: Iterable[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return for each row its token's logprob and rank, and the logprobs and ids of the likeliest tokens."""
    size = logprobs.shape[1]
    own = logprobs.gather(1, tokens[:, None])
    top_values, top_tokens = logprobs.topk(max(size if count == -1 else min(count, size) for count in counts))
    return own[:, 0], (logprobs >= own).sum(1, dtype=torch.int32), top_values, top_tokens.int()


def rank_tokens(logprobs: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logprobs and the ranks of some tokens in one row."""
    values = logprobs.index_select(0, tokens)
    return values, (logprobs >= values[:, None]).sum(1, dtype=torch.int32)


def report(
    token: int, count: int, decode: DecodeToken, value: float, place: int, top_values: list[float], top: list[int]
) -> dict[int, Logprob]:
    """Build one position's logprobs from a row of `rank`'s result.

    They hold `token` and then the `count` likeliest tokens (-1 for all), without those that are masked.
    """
    entries = {token: Logprob(value, place, decode(token))}
    likeliest = islice(zip(top, top_values, strict=True), None if count == -1 else count)
    for place, (other, logprob) in enumerate(likeliest, start=1):
        if logprob > -math.inf:
            entries[other] = Logprob(logprob, place, decode(other))
    return entries


def _score_prompt(sequence: PromptLogprobsSequence, logits: Tensor, kernels: Kernels, readback: Readback) -> None:
    positions, count = sequence.claim(len(logits)), sequence.request.params.prompt_logprobs or 0
    targets = sequence.targets(positions)

    def receive(*ranked: list[Any]) -> None:
        rows = zip(targets, sequence.token_decoders(positions), *ranked, strict=True)
        sequence.record(positions, [report(token, count, *row) for token, *row in rows])

    readback.add(receive, *rank(logits.log_softmax(-1), kernels.upload(np.array(targets)), [count]))


def _score_choices(
    spans: list[tuple[ChoiceSequence, slice]], logits: Tensor, kernels: Kernels, readback: Readback
) -> None:
    claims = [(sequence, sequence.claim(span.stop - span.start)) for sequence, span in spans]
    forks = [fork for sequence, positions in claims for fork in sequence.forks(positions)]
    places = np.array([row * logits.shape[1] + token for row, fork in enumerate(forks) for token in fork], np.int64)
    logprobs = logprobs_of(logits, [row for _, span in spans for row in range(span.start, span.stop)], kernels)

    def receive(values: list[float]) -> None:
        unread = iter(values)
        for fork in forks:
            fork.update({token: next(unread) for token in fork})
        for sequence, positions in claims:
            sequence.settle(positions)

    readback.add(receive, logprobs.view(-1).index_select(0, kernels.upload(places)))
