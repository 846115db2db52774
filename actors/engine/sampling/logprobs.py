"""Log-probabilities in the form that outputs carry."""

import torch
from torch import Tensor

from ....params.outputs import Logprob
from ..requests.detokenizer import DecodeToken
from ..requests.scoring import ChoiceSequence, PromptLogprobsSequence, ScoredSequence


def score(sequence: ScoredSequence, logits: Tensor) -> None:
    """Hand a sequence that samples nothing the logprobs of its next rows."""
    request, rows, logprobs = sequence.request, len(logits), logits.log_softmax(-1)
    if isinstance(sequence, ChoiceSequence):
        sequence.record(logprobs)
    elif isinstance(sequence, PromptLogprobsSequence):
        counts = [request.params.prompt_logprobs or 0] * rows
        sequence.record(report_logprobs(logprobs, sequence.targets(rows), counts, sequence.token_decoders(rows)))


def report_logprobs(
    logprobs: Tensor, tokens: list[int], counts: list[int], decoders: list[DecodeToken]
) -> list[dict[int, Logprob]]:
    """For each row: its token, then its `count` likeliest tokens (-1 for all), leaving out those that are masked."""
    size = logprobs.shape[1]
    counts = [size if count == -1 else min(count, size) for count in counts]
    own = logprobs.gather(1, torch.tensor(tokens, device=logprobs.device)[:, None])
    ranks = (logprobs >= own).sum(1).tolist()
    top_values, top_tokens = logprobs.topk(max(counts))
    reports = []
    for row, (token, value, count, decode) in enumerate(zip(tokens, own[:, 0].tolist(), counts, decoders, strict=True)):
        report = {token: Logprob(value, ranks[row], decode(token))}
        likeliest = zip(top_tokens[row, :count].tolist(), top_values[row, :count].tolist(), strict=True)
        for rank, (other, logprob) in enumerate(likeliest, start=1):
            if logprob > -torch.inf:
                report[other] = Logprob(logprob, rank, decode(other))
        reports.append(report)
    return reports
