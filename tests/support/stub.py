"""An engine with no model, which starts at once and misbehaves on request.

`Deployment(config, Stub(seconds=0.1))` runs it. Besides what `Stub` sets up, it obeys these words in a prompt:
`!kill` ends the process, `!raise` breaks the engine, `!stall` never ends its step, `!fail` fails the request, and
`!hang` never finishes.
"""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rayform.actors.grammar.vocabulary import Vocabulary
from rayform.params.outputs import CompletionOutput, RequestOutput, TokenCounts
from rayform.params.requests import ChatPrompt, TextPrompt
from rayform.params.sampling import RequestOutputKind, SamplingParams


def prompt_text(request):
    if isinstance(request.prompt, ChatPrompt):
        return "\n".join(str(message["content"]) for message in request.prompt.messages)
    return request.prompt.text if isinstance(request.prompt, TextPrompt) else str(request.prompt.token_ids)


def echo(request, seed, sample):
    return prompt_text(request)


@dataclasses.dataclass
class Stub:
    """A factory of stub engines."""

    seconds: float = 0
    """How long a request takes. They run one at a time, unless this is 0."""
    answer: Callable = echo
    """From a request, the driver's seed and a sample index to a text. It runs on the worker."""
    kill_once: tuple[str, Path] | None = None
    """The first process to meet a prompt with this text exits, and leaves this file to tell the others."""
    on_start: Callable | None = None
    """Called with the new engine."""
    uses_hub: bool = False
    """Whether a model that is no folder is resolved to its commit on the Hub, as a real engine's is."""

    def __call__(self, config):
        engine = StubEngine(dataclasses.replace(self), config)
        if self.on_start:
            self.on_start(engine)
        return engine


class StubEngine:
    """Its tokens are bytes. Under a constraint it gives the answer if that fits, and else a short one that does."""

    def __init__(self, stub, config):
        self.stub = stub
        self.config = config
        self.vocabulary = byte_vocabulary()
        self.context = config.max_model_len or 2048
        self.counts = TokenCounts()
        self.requests = {}
        self._streamed = {}

    @property
    def busy(self):
        return bool(self.requests)

    def add(self, request_id, request, seed, constraint):
        if constraint is not None and request.source is not None:
            constraint = constraint.with_source(request.source)
        self.requests[request_id] = request, seed, constraint

    def abort(self, request_id):
        self.requests.pop(request_id, None)

    def step(self):
        runnable = [item for item in list(self.requests.items()) if "!hang" not in prompt_text(item[1][0])]
        if self.stub.seconds or not runnable:
            time.sleep(self.stub.seconds or 0.01)
        batch = runnable[: 1 if self.stub.seconds else self.config.max_num_seqs]
        outputs = [self._advance(request_id, *entry) for request_id, entry in batch]
        for output in outputs:
            if output.finished:
                self.abort(int(output.request_id))
        return outputs

    def _advance(self, request_id, request, seed, constraint):
        prompt, params = prompt_text(request), request.params or SamplingParams()
        self._misbehave(prompt)
        if "!fail" in prompt:
            return RequestOutput.failed(request_id, "the prompt asked to fail", params.n)
        samples = [_sample(index, self.stub.answer(request, seed, index), constraint) for index in range(params.n)]
        output = RequestOutput(str(request_id), prompt, list(prompt.encode()), samples, finished=True)
        if request.stream and params.output_kind is not RequestOutputKind.FINAL_ONLY:
            self._cut_to_next_character(request_id, output, params.output_kind is RequestOutputKind.DELTA)
        if output.finished:
            self.counts.prompt_tokens += len(output.prompt_token_ids)
        self.counts.generated_tokens += 1 if request.stream else sum(len(sample.token_ids) for sample in samples)
        return output

    def _misbehave(self, prompt):
        if "!kill" in prompt:
            os._exit(1)
        if "!stall" in prompt:
            time.sleep(3600)
        if "!raise" in prompt:
            raise MemoryError("the prompt asked to raise")
        if self.stub.kill_once and self.stub.kill_once[0] in prompt:
            with contextlib.suppress(FileExistsError):
                self.stub.kill_once[1].touch(exist_ok=False)
                os._exit(1)

    def _cut_to_next_character(self, request_id, output, deltas):
        end = self._streamed[request_id] = self._streamed.get(request_id, 0) + 1
        output.finished = end >= max(len(sample.text) for sample in output.outputs)
        for sample in output.outputs:
            sample.text = sample.text[end - 1 if deltas else 0 : end]
            sample.token_ids = list(sample.text.encode())
            if not output.finished:
                sample.finish_reason, sample.valid, sample.parsed = None, False, None


def _sample(index, text, constraint):
    if constraint is not None and not constraint.validates(text):
        text = _short_answer(constraint)
    error = constraint.error(text) if constraint else None
    sample = CompletionOutput(index, text, list(text.encode()), finish_reason="stop", valid=error is None, error=error)
    if constraint and error is None:
        sample.parsed, sample.spans = constraint.parse(text), constraint.spans(text)
    return sample


def _short_answer(constraint):
    cursor, mask, text = constraint.start(), np.zeros(8, np.uint32), bytearray()
    preferred = [*b'"}],', *b"1a", *range(33, 256), *range(33)]
    while not cursor.can_end() and len(text) < 1000:
        cursor.fill_mask(mask)
        text.append(next(byte for byte in preferred if mask[byte // 32] >> (byte % 32) & 1))
        cursor.advance([text[-1]])
    return text.decode(errors="replace")


def byte_vocabulary():
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    stand_ins = {byte: code for code, byte in enumerate(sorted(set(range(256)) - printable), start=256)}
    tokenizer = Tokenizer(models.BPE({chr(stand_ins.get(byte, byte)): byte for byte in range(256)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return Vocabulary([bytes([byte]) for byte in range(256)], tokenizer.to_str(), "bytes")
