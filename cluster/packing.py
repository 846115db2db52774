"""Turns a client's requests into a submission to the driver."""

import functools
import zlib

from ..params import wire
from ..params.class_schema import pickle_class
from ..params.outputs import RequestOutput
from ..params.requests import ChatPrompt, Prompt, Request, TextPrompt
from ..params.sampling import SamplingParams

# In bytes. Prompts that agree this far are worth running on the same replica, one after the other.
PREFIX_LENGTHS = (64, 256, 1024, 4096)


def pack(requests: list[tuple[int, Request]], expected: int) -> tuple[wire.Submission, list[RequestOutput]]:
    """Takes requests with their positions. Those that cannot be encoded come back as failed outputs."""
    submission, failures = wire.Submission(expected=expected), []
    index_by_identity: dict[int, int] = {}
    index_by_value: dict[wire.PackedParams, int] = {}
    pickle_once = functools.cache(pickle_class)
    for position, request in requests:
        try:
            if id(request.params) not in index_by_identity:
                packed, constraint = wire.pack_params(request.params, pickle_once)
                index_by_identity[id(request.params)] = index_by_value.setdefault(packed, len(index_by_value))
                if packed.constraint_key and constraint:
                    submission.constraints[packed.constraint_key] = constraint
            index = index_by_identity[id(request.params)]
            submission.requests.append((position, wire.encode_body(request), index, _prefixes(request.prompt)))
        except Exception as error:  # Pickling a logits processor can raise anything.
            failures.append(RequestOutput.failed(position, wire.describe(error), _samples(request.params)))
    submission.params = list(index_by_value)
    return submission, failures


def _samples(params: SamplingParams | None) -> int:
    return params.n if isinstance(params, SamplingParams) and isinstance(params.n, int) and params.n > 0 else 1


def _prefixes(prompt: Prompt) -> list[int]:
    longest = PREFIX_LENGTHS[-1]
    if isinstance(prompt, TextPrompt):
        text = prompt.text
    elif isinstance(prompt, ChatPrompt):
        text = "\n".join([str(message.get("content"))[:longest] for message in prompt.messages])
    else:
        text = str(prompt.token_ids[: longest // 4])
    start = text[:longest].encode()
    return [zlib.crc32(start[:length]) for length in PREFIX_LENGTHS if length <= max(len(start), PREFIX_LENGTHS[0])]
