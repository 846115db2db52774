"""Converts engine outputs into the lines of OpenAI's batch output file."""

import base64
import itertools
import json
import time
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ...actors.grammar.vocabulary import Vocabulary
from ...params.outputs import CompletionOutput, Logprob, RequestOutput
from .lines import EMBEDDINGS, Failure, Line
from .requests import Reply

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot spell.

Step = dict[int, Logprob]


class Result(NamedTuple):
    text: str
    """The JSON line to write to the output file."""
    error: str | None = None
    is_cut_off: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0


def failed(line: Line, failure: Failure) -> Result:
    """Build the result of a failed request. Clients check the status, the body or `error`, so all three report it."""
    cause = {"code": failure.code, "message": failure.message, "param": None}
    body = {"error": cause | {"type": "invalid_request_error"}}
    return Result(_text(line, failure.status, body, cause | {"line": line.number}), failure.message)


class Responder:
    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    def result(self, line: Line, model: str, reply: Reply, outputs: list[RequestOutput]) -> Result:
        """Build a line's result from `outputs`, which has one output for each of its prompts, in order."""
        samples = [(output, sample) for output in outputs for sample in output.outputs]
        for _, sample in samples:
            if sample.finish_reason == "error":
                return failed(line, Failure(str(sample.error)))
            if not sample.valid and sample.finish_reason == "stop":  # Clients take "stop" to mean a valid answer.
                return failed(line, Failure(f"the answer is not valid: {sample.error}", "invalid_answer", 422))
        if line.endpoint == EMBEDDINGS:
            return _embeddings(line, model, reply, outputs)
        if reply.only_echoes:
            samples = [
                (output, CompletionOutput(0, "", [], logprobs=[], finish_reason="length")) for output, _ in samples
            ]
        choices = [
            {"index": index, "finish_reason": sample.finish_reason, "stop_reason": sample.stop_reason}
            | (self._chat(f"{line.key}-{index}", reply, sample) if line.is_chat else self._plain(reply, output, sample))
            | (_token_ids(line, reply, output, sample) if reply.has_token_ids else {})
            for index, (output, sample) in enumerate(samples)
        ]
        prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
        completion_tokens = sum(len(sample.token_ids) for _, sample in samples)
        body: dict[str, Any] = {
            "id": f"{'chatcmpl' if line.is_chat else 'cmpl'}-{line.key}",
            "object": "chat.completion" if line.is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
            "choices": choices,
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
                "prompt_tokens_details": {"cached_tokens": sum(output.num_cached_tokens for output in outputs)},
            },
        }
        if reply.has_token_ids and line.is_chat:
            body["prompt_token_ids"] = outputs[0].prompt_token_ids
        is_cut_off = not reply.only_echoes and any(sample.finish_reason == "length" for _, sample in samples)
        return Result(_text(line, 200, body, None), None, is_cut_off, prompt_tokens, completion_tokens)

    def _chat(self, call_id: str, reply: Reply, sample: CompletionOutput) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": sample.text, "refusal": None}
        if sample.reasoning is not None and reply.has_reasoning:
            message["reasoning"] = sample.reasoning
        if reply.tool is not None:
            function = {"name": reply.tool, "arguments": sample.text}
            call = {"id": f"call_{call_id}", "type": "function", "function": function}
            message |= {"content": None, "tool_calls": [call]}
        if reply.logprobs is None or _hides_thinking(reply, sample):
            return {"message": message, "logprobs": None}
        content = [
            self._token(token, step)
            | {"top_logprobs": [self._token(each, step) for each in _top(step, reply.logprobs)]}
            for token, step in zip(sample.token_ids, sample.logprobs or (), strict=False)
        ]
        return {"message": message, "logprobs": {"content": content, "refusal": None}}

    def _token(self, token: int, step: Step) -> dict[str, Any]:
        text = step[token].decoded_token or ""
        spelling = self._token_bytes[token] or text.encode()  # Control tokens have no bytes in the vocabulary.
        return {"token": text, "logprob": _finite(step[token]), "bytes": list(spelling)}

    def _plain(self, reply: Reply, output: RequestOutput, sample: CompletionOutput) -> dict[str, Any]:
        text, tokens, steps = sample.text, sample.token_ids, list(sample.logprobs or ())
        if reply.echoes:
            prompt = output.prompt_token_ids
            text = (self._tokenizer.decode(prompt) if output.prompt is None else output.prompt) + text
            # The first token has no logprob. OpenAI sends null, but its client's types refuse that.
            first = {prompt[0]: Logprob(0.0, decoded_token=self._tokenizer.decode(prompt[:1]))}
            tokens, steps = prompt + tokens, [first, *filter(None, output.prompt_logprobs or ()), *steps]
        if reply.logprobs is None:
            return {"text": text, "logprobs": None}
        chosen = [step[token] for token, step in zip(tokens, steps, strict=False)]
        spellings = [entry.decoded_token or "" for entry in chosen]
        logprobs = {
            "tokens": spellings,
            "token_logprobs": list(map(_finite, chosen)),
            "top_logprobs": [_by_text(step.values()) for step in steps],
            "text_offset": list(itertools.accumulate(map(len, spellings), initial=0))[:-1],
        }
        return {"text": text, "logprobs": logprobs}

    @cached_property
    def _token_bytes(self) -> list[bytes]:
        return Vocabulary.from_tokenizer(self._tokenizer, self._vocab_size).token_bytes


def _hides_thinking(reply: Reply, sample: CompletionOutput) -> bool:
    """Return whether the sample's tokens must be left out because they would reveal reasoning that is hidden."""
    return sample.reasoning is not None and not reply.has_reasoning


def _token_ids(line: Line, reply: Reply, output: RequestOutput, sample: CompletionOutput) -> dict[str, Any]:
    """Return a choice's fields for `return_token_ids`. As in vLLM, a chat's prompt ids go in the body instead."""
    own = {"token_ids": None if _hides_thinking(reply, sample) else sample.token_ids}
    return own if line.is_chat else own | {"prompt_token_ids": output.prompt_token_ids}


def _embeddings(line: Line, model: str, reply: Reply, outputs: list[RequestOutput]) -> Result:
    def encoded(vector: bytes) -> str | list[float]:
        return base64.b64encode(vector).decode() if reply.base64 else np.frombuffer(vector, np.float32).tolist()

    data = [
        {"object": "embedding", "index": index, "embedding": encoded(output.pooled or b"")}
        for index, output in enumerate(outputs)
    ]
    tokens = sum(len(output.prompt_token_ids) for output in outputs)
    body = {"object": "list", "model": model, "data": data, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}
    return Result(_text(line, 200, body, None), prompt_tokens=tokens)


def _top(step: Step, count: int) -> list[int]:
    """Return the `count` likeliest token ids at one position, or all for -1. `step` also holds the sampled token."""
    return sorted(step, key=lambda token: -step[token].logprob)[: None if count == -1 else count]


def _by_text(entries: Iterable[Logprob]) -> dict[str, float]:
    """Map each token's text to its logprob. If several tokens have the same text, keep the highest."""
    by_text: dict[str, float] = {}
    for entry in sorted(entries, key=lambda entry: -entry.logprob):
        by_text.setdefault(entry.decoded_token or "", _finite(entry))
    return by_text


def _finite(entry: Logprob) -> float:
    return max(LEAST_LOGPROB, entry.logprob)


def _text(line: Line, status: int, body: dict[str, Any], error: dict[str, Any] | None) -> str:
    """Serialize an output line as ASCII JSON, so that no reader mistakes a Unicode character for a line break."""
    response = {"status_code": status, "request_id": f"req_{line.key}", "body": body}
    return json.dumps(
        {"id": f"batch_req_{line.key}", "custom_id": line.custom_id, "response": response, "error": error}
    )
