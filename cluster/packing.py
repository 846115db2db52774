"""Encodes a client's requests into batches (submissions) for the driver."""

import datetime
import functools
import hashlib
import zlib
from collections.abc import Callable, Iterable

import msgspec

from ..params import media, wire
from ..params.attachments import Attachment
from ..params.class_schema import pickle_class
from ..params.outputs import RequestOutput
from ..params.requests import ChatPrompt, Prompt, Request, TextPrompt
from ..params.sampling import SamplingParams

# Prefix lengths in bytes. Prompts that share such a prefix are routed to the same replica, to hit its prefix cache.
PREFIX_LENGTHS = (64, 256, 1024, 4096)
# A longer body is sent as an attachment, so limiting the number of inline requests also limits their bytes.
MAX_INLINE_BYTES = 128 * 2**10
# Limits on one submission. Images may be slow to read, and the engines should not wait for hundreds of them.
SUBMISSION_BYTES = 8 * 2**20
SUBMISSION_ATTACHMENTS = 32

_DEFAULTS = msgspec.structs.asdict(SamplingParams())

Attached = dict[int, list[Attachment]]
"""The attachments of each request, by its position. Until the client stores one, its `reference` is its bytes."""


def pack(
    requests: Iterable[tuple[int, Request | RequestOutput]], expected: int
) -> tuple[wire.Submission, Attached, list[RequestOutput]]:
    """Encode (position, request) pairs into one submission, stopping early at its size limits.

    Returns the submission, its attachments, and a failed output for each request that had failed or cannot be encoded.
    """
    submission, attached, failures = wire.Submission(expected=expected), {}, []
    # Each entry keeps its params alive, so that no other object can reuse their id.
    by_identity: dict[int, tuple[int, bytes | None, SamplingParams | None]] = {}
    index_by_value: dict[wire.PackedParams, int] = {}
    pickle_once, attach_once = functools.cache(pickle_class), functools.cache(_attachment)
    greedy_key, nbytes, sizes = functools.cache(_greedy_key), 0, {}
    for position, request in requests:
        if isinstance(request, RequestOutput):
            failures.append(msgspec.structs.replace(request, request_id=str(position)))
            continue
        try:
            if id(request.params) not in by_identity:
                packed, constraint = wire.pack_params(request.params, pickle_once)
                index = index_by_value.setdefault(packed, len(index_by_value))
                by_identity[id(request.params)] = index, greedy_key(packed), request.params
                if packed.constraint_key and constraint:
                    submission.constraints[packed.constraint_key] = constraint
            body, prefixes = wire.encode_body(request), _prefixes(request.prompt)
            if request.prompt.images or len(body) > MAX_INLINE_BYTES:
                body, prefixes, attached[position] = _detach(body, request.prompt.images, attach_once)
                new = {each.key: each.nbytes for each in attached[position] if each.key not in sizes}
                nbytes += sum(new.values())
                sizes.update(new)
            if adapter := request.adapter:
                prefixes = [zlib.crc32(adapter.key.encode(), prefix) for prefix in prefixes]
                # One copy of an adapter serves all requests, so it counts as 0 bytes toward the limits.
                attached.setdefault(position, []).append(Attachment(adapter.key.encode(), 0, adapter.data))
            index, params_key, _ = by_identity[id(request.params)]
            if (params_key or request.pooling) and not request.stream:
                submission.shared_keys[position] = _shared_key(request, params_key or b"", attach_once)
            submission.requests.append((position, body, index, prefixes))
            nbytes += len(body)
        except Exception as error:  # Pickling a logits processor can raise anything.
            failures.append(RequestOutput.failed(position, wire.describe(error), _samples(request.params)))
        if nbytes >= SUBMISSION_BYTES or len(sizes) >= SUBMISSION_ATTACHMENTS:
            break
    submission.params = list(index_by_value)
    return submission, attached, failures


def _greedy_key(packed: wire.PackedParams) -> bytes | None:
    """Hash greedy params, apart from their seed. Return None for params that sample or have a logits processor."""
    if packed.fields is None or packed.processors is not None:
        return None
    # A float that merely equals its default is encoded too.
    given = msgspec.msgpack.decode(packed.fields).items()
    fields = {name: value for name, value in given if name != "seed" and value != _DEFAULTS[name]}
    # A chat template may print the date.
    described = msgspec.msgpack.encode((fields, packed.constraint_key, datetime.date.today()))
    return hashlib.blake2b(described, digest_size=16).digest() if fields.get("temperature") == 0 else None


def _shared_key(request: Request, params_key: bytes, attach: Callable[[bytes], Attachment]) -> bytes:
    digest = hashlib.sha256(params_key + wire.encode_body(msgspec.structs.replace(request, salt=0)))
    for image in request.prompt.images:
        digest.update(attach(image).key)
    return digest.digest()


def _detach(
    body: bytes, images: list[bytes], attach: Callable[[bytes], Attachment]
) -> tuple[bytes, list[int], list[Attachment]]:
    """Turn images and a long body into attachments. Return the inline body, a routing hash and the attachments."""
    media.check_request_size(sum(map(len, images)))
    attachments = [attach(image) for image in images]
    shared = b"".join(attachment.key for attachment in attachments) or body[: MAX_INLINE_BYTES // 2]
    if len(body) > MAX_INLINE_BYTES:
        body, attachments = b"", [attach(body), *attachments]
    return body, [zlib.crc32(shared)], attachments


def _attachment(data: bytes) -> Attachment:
    return Attachment(hashlib.sha256(data).digest(), len(data), data)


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
