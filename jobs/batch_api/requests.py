"""Converts the body of an OpenAI request, with vLLM's extra fields, into engine requests."""

import hashlib
import json
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from ...params import checks, media
from ...params.errors import InputError
from ...params.instructions import with_label_descriptions
from ...params.pooling import PoolingParams
from ...params.requests import ChatPrompt, Prompt, Request, TextPrompt, TokensPrompt
from ...params.sampling import MAX_SAMPLES, SamplingParams
from ...params.spelling import require_known
from ..media.parts import extract_images
from ..media.reader import MediaReader
from ..steps.task import sampling_params_from
from .lines import CHAT, COMPLETIONS, EMBEDDINGS, Line
from .settings import BatchSettings

Body = dict[str, Any]

_SAMPLING = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "logit_bias", "allowed_token_ids", "bad_words"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "truncate_prompt_tokens"),
    *("max_tokens", "max_completion_tokens", "min_tokens", "thinking_token_budget"),
    *("stop", "stop_token_ids", "ignore_eos", "include_stop_str_in_output"),
    *("skip_special_tokens", "spaces_between_special_tokens"),
)
_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")
_FOR_THE_TEMPLATE = (
    *("chat_template", "add_generation_prompt", "continue_final_message"),
    *("tools", "documents", "reasoning_effort"),
)
_WITHOUT_EFFECT = (
    *("stream", "stream_options", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "parallel_tool_calls"),
    *("priority", "request_id", "cache_salt", "guided_decoding_backend"),
)
_ONLY_VALUE = {"best_of": 1, "use_beam_search": False, "modalities": ["text"], "suffix": "", "verbosity": "medium"}
_COMMON = (
    *(*_SAMPLING, *_GUIDED, *_WITHOUT_EFFECT, *_ONLY_VALUE),
    *("model", "logprobs", "echo", "add_special_tokens", "response_format", "structured_outputs", "return_token_ids"),
)
_CHAT_FIELDS = frozenset(
    [*_COMMON, *_FOR_THE_TEMPLATE, "messages", "top_logprobs", "tool_choice", "chat_template_kwargs"]
) | {"mm_processor_kwargs", "include_reasoning"}
_POOLING = ("dimensions", "normalize", "use_activation", "truncate_prompt_tokens", "prompt_name")
_EMBEDDING_FIELDS = (*_POOLING, *_WITHOUT_EFFECT, "model", "input", "encoding_format", "add_special_tokens")
_FIELDS = {
    CHAT: ("a chat", _CHAT_FIELDS),
    COMPLETIONS: ("a completion", frozenset([*_COMMON, "prompt"])),
    EMBEDDINGS: ("an embedding request", frozenset(_EMBEDDING_FIELDS)),
}
MAX_EMBEDDING_INPUTS = 16384


class Reply(NamedTuple):
    """The options of a request that determine the form of its response."""

    logprobs: int | None
    tool: str | None = None
    """The name of the function that the model must call. The answer is then the call's arguments."""
    echoes: bool = False
    only_echoes: bool = False
    """Whether the request has `echo` and `max_tokens=0`, and so only scores its prompt."""
    has_token_ids: bool = False
    has_reasoning: bool = True
    base64: bool = False
    """Whether embeddings are returned as base64 instead of lists of numbers."""


class BodyReader:
    """Parses the bodies of OpenAI requests into engine requests. It is thread-safe."""

    def __init__(self, settings: BatchSettings, defaults: SamplingParams, now: str) -> None:
        """Take the model's default sampling params, and the time that the chat template sees as `now`."""
        self._settings, self._now = settings, now
        self._defaults: dict[str, Any] = msgspec.to_builtins(defaults)
        self._media = MediaReader(settings.engine)
        # Requests that share one object have their constraint encoded once.
        self._params_of = lru_cache(maxsize=64)(lambda text: sampling_params_from(json.loads(text)))

    def read(self, line: Line) -> tuple[list[Request], Reply]:
        """Return an engine request for each prompt of a line, and its response options. Raise InputError if invalid."""
        body = _checked_fields(line)
        if line.endpoint == EMBEDDINGS:
            return _embedding_requests(body)
        fields = self._defaults | {name: body[name] for name in _SAMPLING if name in body}
        if line.is_chat:
            prompts, reply = [self._chat_prompt(body)], _chat_reply(body)
            fields.setdefault("max_tokens", None)
        else:
            prompts, reply = _prompts(body, "prompt"), _completion_reply(body)
        reply = reply._replace(
            has_token_ids=checks.flag("return_token_ids", body.get("return_token_ids", False)),
            has_reasoning=checks.flag("include_reasoning", body.get("include_reasoning", True)),
        )
        fields |= {"logprobs": reply.logprobs, "structured_outputs": _constraint(body, reply.tool)}
        if reply.echoes:
            fields["prompt_logprobs"] = reply.logprobs
        if reply.only_echoes:
            fields["max_tokens"] = 1
        # A request with a seed samples as `LLM` does. Any other gets a seed from its custom_id, not from its position.
        is_seeded = fields.get("seed", -1) != -1
        params = self._params_of(json.dumps(fields if is_seeded else fields | {"seed": self._settings.engine.seed}))
        if (choices := len(prompts) * params.n) > MAX_SAMPLES:
            raise InputError(f"the request asks for {choices:,} choices, and the limit is {MAX_SAMPLES:,}")
        requests = [
            Request(with_label_descriptions(prompt, params), params, 0 if is_seeded else _salt(line, position))
            for position, prompt in enumerate(prompts)
        ]
        return requests, reply

    def _chat_prompt(self, body: Body) -> Prompt:
        messages = body.get("messages")
        if not (isinstance(messages, list) and messages and all(isinstance(each, dict) for each in messages)):
            checks.refuse("messages", "a non-empty list of objects", messages)
        for name in ("echo", "add_special_tokens"):
            checks.one_of(f"{name} in a chat", body.get(name, False), (False,))
        # Most templates ignore reasoning_effort, and read only enable_thinking.
        switch = {"enable_thinking": body["reasoning_effort"] != "none"} if "reasoning_effort" in body else {}
        arguments = self._settings.chat_template_kwargs | switch | _object(body, "chat_template_kwargs")
        arguments |= {name: body[name] for name in _FOR_THE_TEMPLATE if body.get(name) not in (None, [])}
        # Few templates know "developer", OpenAI's newer name for the system role.
        messages = [each | {"role": "system"} if each.get("role") == "developer" else each for each in messages]
        messages, images = extract_images(messages, self._media)
        options = media.processor_options(body.get("mm_processor_kwargs"))
        return ChatPrompt(messages, arguments, self._now, images=images, processor_options=options if images else {})


def _checked_fields(line: Line) -> Body:
    """Return a line's body without null fields, and refuse unsupported fields.

    `extra_body` is merged in, as OpenAI's client would do, since hand-written files often keep it.
    """
    body = line.body | _object(line.body, "extra_body") | {"extra_body": None}
    body = {name: value for name, value in body.items() if value is not None}
    kind, known = _FIELDS[line.endpoint]
    if unknown := [name for name in body if name not in known]:
        require_known(f"supported field of {kind}", unknown, sorted(known))
    if body.get("best_of") == body.get("n", 1):
        del body["best_of"]
    for name, only in _ONLY_VALUE.items():
        if body.get(name, only) != only:
            raise InputError(f"{name} is not supported, except as {json.dumps(only)}")
    return body


def _embedding_requests(body: Body) -> tuple[list[Request], Reply]:
    checks.one_of("encoding_format", encoding := body.get("encoding_format", "float"), ("float", "base64"))
    params = PoolingParams(task="embed", **{name: body[name] for name in _POOLING if name in body})
    if len(prompts := _prompts(body, "input")) > MAX_EMBEDDING_INPUTS:
        raise InputError(f"the request has {len(prompts):,} inputs, and the limit is {MAX_EMBEDDING_INPUTS:,}")
    return [Request(prompt, pooling=params) for prompt in prompts], Reply(None, base64=encoding == "base64")


def _prompts(body: Body, field: str) -> list[Prompt]:
    add_special_tokens = checks.flag("add_special_tokens", body.get("add_special_tokens", True))
    given = body.get(field)
    prompts: list[Prompt] = []
    for prompt in given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]:
        if isinstance(prompt, str):
            prompts.append(TextPrompt(prompt, add_special_tokens))
        elif isinstance(prompt, list) and prompt and all(type(token) is int for token in prompt):
            prompts.append(TokensPrompt(prompt))
        else:
            checks.refuse(field, "text, a list of token ids, or a list of either", given)
    return prompts


def _chat_reply(body: Body) -> Reply:
    top = checks.integer("top_logprobs", body.get("top_logprobs", 0), -1)
    has_logprobs = checks.flag("logprobs", body.get("logprobs", False))
    if top and not has_logprobs:
        raise InputError("top_logprobs needs logprobs to be true")
    return Reply(top if has_logprobs else None, _called_tool(body))


def _completion_reply(body: Body) -> Reply:
    echoes = checks.flag("echo", body.get("echo", False))
    count = body.get("logprobs", False)
    logprobs = None if count is False else checks.integer("logprobs", 1 if count is True else count, -1)
    return Reply(logprobs, echoes=echoes, only_echoes=echoes and body.get("max_tokens") == 0)


def _called_tool(body: Body) -> str | None:
    """Return the name of the function that the request forces the model to call, or None.

    A call is enforced as a JSON schema. Models' own tool-call markup is not parsed, so the model cannot choose a tool.
    """
    names = list(_functions(body))
    choice = body.get("tool_choice", "auto")
    if choice == "none" or (choice == "auto" and not names):
        return None
    if choice == "required" and len(names) == 1:
        return names[0]
    if isinstance(choice, dict):
        require_known("tool", [name := str(_object(choice, "function").get("name"))], names)
        return name
    raise InputError(
        f'tool_choice {choice!r:.80} is not supported with {len(names)} tools; name one function, or set it to "none"'
    )


def _functions(body: Body) -> dict[str, Body]:
    tools = body.get("tools", [])
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        checks.refuse("tools", "a list of objects", tools)
    functions = [_object(tool, "function") for tool in tools]
    return {str(function.get("name")): function for function in functions}


def _constraint(body: Body, tool: str | None) -> Body | None:
    """Return the request's output constraint as the fields of `StructuredOutputsParams`, or None if it has none."""
    given = {name: {name.removeprefix("guided_"): body[name]} for name in _GUIDED if name in body}
    if of_format := _response_format(_object(body, "response_format")):
        given["response_format"] = of_format
    if tool is not None:
        given["tool_choice"] = {"json": _functions(body)[tool].get("parameters") or {"const": {}}}
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} each constrain the answer; set only one")
    # The options in structured_outputs, such as finish_within_max_tokens, may accompany another field's constraint.
    return next(iter(given.values()), {}) | _options_beside(_object(body, "structured_outputs"), given) or None


def _options_beside(options: Body, given: dict[str, Body]) -> Body:
    for name, constraint in given.items():
        if not constraint.keys().isdisjoint(options):
            raise InputError(f"{name} and structured_outputs each constrain the answer; set only one")
    return options


def _response_format(wanted: Body) -> Body | None:
    if not wanted:
        return None
    checks.one_of("the type of response_format", wanted.get("type"), ("text", "json_object", "json_schema"))
    if wanted["type"] != "json_schema":
        return {"json_object": True} if wanted["type"] == "json_object" else None
    if (schema := _object(wanted, "json_schema").get("schema")) is None:
        raise InputError('response_format lacks its schema; write "json_schema": {"name": ..., "schema": {...}}')
    return {"json": schema}


def _object(parent: Body, name: str) -> Body:
    if not isinstance(value := parent.get(name), dict | None):
        checks.refuse(name, "a JSON object", value)
    return {key: item for key, item in (value or {}).items() if item is not None}


def _salt(line: Line, position: int) -> int:
    return int.from_bytes(hashlib.sha256(json.dumps([line.custom_id, position]).encode()).digest()[:7])
