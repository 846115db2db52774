"""Samples a token for each sample from a step's logits, in vLLM's order of operations."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....kernels.batch import NOT_A_NUMBER, SAMPLING_ROW, Masks, mask_words
from ....kernels.reference import Kernels
from ....params.errors import first_line
from ....params.outputs import Logprob
from ....params.structured import ConstraintError
from ..requests.sample import Sample
from .logprobs import logprobs_of, rank, rank_tokens, report
from .masks import DeviceMasks
from .processors import LogitsProcessors
from .readback import Readback

Rows = list[Sample | None]
"""For each row of logits, the sample that takes a token from it, or None if the row is only read."""
Reported = dict[int, Logprob]

_ALL_TOKENS = np.uint32(0xFFFFFFFF)
_GREEDY = 0, 0, 0.0, 1.0, 0.0


@dataclass(slots=True)
class Draws:
    """The tokens sampled in one step, and each sample's row among them."""

    rows: dict[Sample, int]
    tokens: Tensor
    """The sampled token ids, on the device."""
    values: list[int] = field(default_factory=list)
    """The same token ids on the host, once the readback has delivered them."""


class Sampler:
    """Masks logits and samples tokens. An error in one sample's grammar or processors fails that sample alone."""

    def __init__(self, kernels: Kernels, vocab_size: int, max_rows: int) -> None:
        self._kernels = kernels
        self.host_kernels = kernels if kernels.device.type == "cpu" else Kernels(torch.device("cpu"), torch.float32)
        """CPU kernels, for sampling from a few scores that are already on the host."""
        self._masks = np.empty((max_rows, mask_words(vocab_size)), np.uint32)
        # Only the GPU's kernels take masks that are already on the device.
        self._device_masks = DeviceMasks(kernels, vocab_size, max_rows) if kernels.recordable else None
        self._processors: WeakKeyDictionary[Sample, LogitsProcessors] = WeakKeyDictionary()
        # Kernels compile on first use, which belongs to start-up and not to the first request.
        logits = torch.zeros(1, vocab_size, device=kernels.device)
        kernels.apply_masks(logits, self._masks[:1])
        kernels.sample(logits, np.array([_GREEDY], SAMPLING_ROW))

    def masks(self, rows: Rows) -> Masks | Tensor | None:
        if not any(sample and sample.constrained for sample in rows):
            return None
        if self._device_masks:
            return self._device_masks.gather(rows, _fill_mask)
        for mask, sample in zip(self._masks, rows, strict=False):
            if sample and sample.constrained:
                _fill_mask(sample, mask)
            else:
                mask.fill(_ALL_TOKENS)
        return self._masks[: len(rows)]

    def launch(self, logits: Tensor, rows: Rows, readback: Readback) -> Draws | None:
        """Start sampling from masked `logits`, which are overwritten. `readback` later gives each sample its token."""
        samples = {row: sample for row, sample in enumerate(rows) if sample and sample.active}
        if not samples:
            return None
        reporting = {row: sample for row, sample in samples.items() if sample.logprobs is not None}
        # Logprobs are those of the model under the mask, before anything else changes the logits.
        logprobs = logprobs_of(logits, list(reporting), self._kernels) if reporting else None
        if processed := [
            (row, each, self._processors_of(each)) for row, each in samples.items() if each.request.is_processed
        ]:
            self._process(logits, processed)
        settings = np.array([sample.sampling_row() if sample else _GREEDY for sample in rows], SAMPLING_ROW)
        draws = Draws({sample: row for row, sample in samples.items()}, self._kernels.draw(logits, settings))
        ranked: tuple[Tensor, ...] = ()
        asked: dict[int, Reported] = {}
        if logprobs is not None:
            drawn = draws.tokens.index_select(0, self._kernels.upload(np.array(list(reporting)))).clamp(min=0).long()
            ranked = rank(logprobs, drawn, set(map(_likeliest_count, reporting.values())))
            for place, (row, sample) in enumerate(reporting.items()):
                if tokens := sample.request.params.logprob_token_ids:
                    found = rank_tokens(logprobs[place], self._kernels.upload(np.array(tokens)))
                    readback.add(partial(_report_asked, asked.setdefault(row, {}), sample), *found)
        readback.add(partial(_deliver, draws, reporting, asked), draws.tokens, *ranked)
        return draws

    def sample_unmasked(self, logits: Tensor, samples: list[Sample]) -> None:
        rows: Rows = [*samples]
        if (masks := self.masks(rows)) is not None:
            self._kernels.apply_masks(logits, masks)
        self.launch(logits, rows, readback := Readback(self._kernels))
        readback.start()
        readback.deliver()

    def _processors_of(self, sample: Sample) -> LogitsProcessors:
        if sample not in self._processors:
            self._processors[sample] = LogitsProcessors(sample.request)
        self._processors[sample].update(sample.output)
        return self._processors[sample]

    def _process(self, logits: Tensor, processed: list[tuple[int, Sample, LogitsProcessors]]) -> None:
        size = logits.shape[1]
        banned: list[int] = []
        for row, sample, processors in processed:
            try:
                processors.process(logits[row])
            except Exception as error:  # The user's own code.
                sample.fail(f"a logits processor failed: {type(error).__name__}: {first_line(error)}")
            complete = sample.complete
            if (allowed := processors.allowed(complete)) is not None:
                self._kernels.apply_masks(logits[row : row + 1], allowed[None])
            banned += [row * size + token for token in processors.banned(complete or not sample.constrained)]
        if banned:
            logits.view(-1).index_fill_(0, self._kernels.upload(np.array(banned)), -torch.inf)
        places = np.concatenate([np.asarray(processors.tokens) + row * size for row, _, processors in processed])
        if len(places):
            columns = zip(*((each.biases, each.divisors, each.deductions) for _, _, each in processed), strict=True)
            self._kernels.penalize(logits, places, np.stack([np.concatenate(parts) for parts in columns], axis=1))


def _likeliest_count(sample: Sample) -> int:
    params = sample.request.params
    return 0 if params.logprob_token_ids else params.logprobs or 0


def _report_asked(entries: Reported, sample: Sample, values: list[float], ranks: list[int]) -> None:
    """Fill `entries` with the logprob and rank of each of the sample's `logprob_token_ids`."""
    decode = sample.request.token_decoder(sample.last_tokens)
    for token, value, place in zip(sample.request.params.logprob_token_ids or (), values, ranks, strict=True):
        entries[token] = Logprob(value, place, decode(token))


def _deliver(
    draws: Draws, reporting: dict[int, Sample], asked: dict[int, Reported], tokens: list[int], *ranked: list[Any]
) -> None:
    """Give each sample its token and logprobs. `ranked` is `rank`'s result, with a row per `reporting` sample."""
    draws.values = tokens
    reports: dict[int, Reported] = {}
    for (row, sample), *ranks in zip(reporting.items(), *ranked, strict=True):
        token, request = max(tokens[row], 0), sample.request
        reports[row] = report(token, _likeliest_count(sample), request.token_decoder(sample.last_tokens), *ranks)
        reports[row] |= asked.get(row, {})
        if tokens[row] >= 0 and math.isnan(reports[row][token].logprob):  # A processor hid the NaN from the draw.
            tokens[row] = NOT_A_NUMBER
    for sample, row in draws.rows.items():
        try:
            if sample.active:
                sample.take(tokens[row], reports.get(row))
        except ConstraintError as error:
            sample.fail(str(error))


def _fill_mask(sample: Sample, mask: NDArray[np.uint32]) -> None:
    try:
        sample.fill_mask(mask)
    except ConstraintError as error:
        sample.fail(str(error))
