"""The messages that clients, the driver, compilers and workers exchange, and their msgspec encoding."""

import hashlib
import json
from collections.abc import Callable, Sequence
from functools import lru_cache

import cloudpickle
import msgspec

from .class_schema import ClassSchema, pickle_class
from .lora import Adapter
from .outputs import RequestOutput, TokenCounts
from .pooling import PoolingParams
from .requests import Prompt, Request
from .sampling import RequestOutputKind, SamplingParams
from .structured import ConstraintError, StructuredOutputsParams

Notice = tuple[int, str]
"""A log level and a message, to be logged in the caller's process."""

BAD_CONSTRAINT = "the constraint is unusable: "
"""The start of a request's error message when its constraint did not compile."""


class PackedParams(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Encoded SamplingParams, with the few facts that the driver needs, so that it never decodes them."""

    fields: bytes | None = None
    """The encoded params, or None for the model's own defaults."""
    processors: bytes | None = None
    constraint_key: str | None = None
    samples: int = 1
    deltas: bool = False


class Submission(msgspec.Struct):
    """A batch of requests that a client sends to the driver."""

    requests: list[tuple[int, bytes, int, list[int]]] = []
    """For each request: its position in its run, its body, its index in `params`, and hashes of its prompt's prefixes.
    """
    params: list[PackedParams] = []
    constraints: dict[str, bytes] = {}
    expected: int = 0
    """How many rows the whole job has, if that is known."""
    shared_keys: dict[int, bytes] = {}
    """For each deterministic request, by position: a hash that identical requests share, for deduplication."""


class WorkerInput(msgspec.Struct):
    """The requests to start and to abort that the driver sends to a worker."""

    requests: list[tuple[int, bytes, int, int]]
    """For each request: its id, its body, its index in `params`, and its seed."""
    params: list[PackedParams]
    aborts: list[int]


class WorkerReport(msgspec.Struct):
    """The outputs, token counts and log messages that a worker sends to the driver."""

    outputs: list[tuple[int, bool, bytes]]
    """For each output: its request's id, whether it is the request's last, and the encoded RequestOutput."""
    counts: TokenCounts
    notices: list[Notice]


class Compiled(msgspec.Struct):
    """A compiler's reply to the driver: a pickled grammar, or the error that prevented it."""

    grammar: bytes = b""
    unenforced: str = ""
    error: str | None = None
    warnings: list[str] = []


def describe(error: BaseException) -> str:
    """Format an exception as one line, "Type: message", or only the message for a ValueError.

    Unlike the exception, the text can be sent to a process that lacks its class.
    """
    message = " ".join(str(error).split()).encode(errors="backslashreplace").decode()
    if message and isinstance(error, ValueError):
        return message
    return f"{type(error).__name__}: {message}".removesuffix(": ")


def pack_params(
    params: SamplingParams | None, pickle_class: Callable[[type], bytes] = pickle_class
) -> tuple[PackedParams, bytes | None]:
    """Encode params, and return them with their separately encoded constraint, if any.

    A caller with many params passes a `pickle_class` that caches.
    """
    if params is None:
        return PackedParams(), None
    # A new object, because fields that were assigned after construction have not been checked.
    params = SamplingParams(**msgspec.structs.asdict(params))
    key, constraint = None, None
    if params.structured_outputs is not None:
        key, constraint = _encode_constraint(params.structured_outputs, pickle_class)
    processors = cloudpickle.dumps(params.logits_processors) if params.logits_processors else None
    params.structured_outputs = params.logits_processors = None
    deltas = params.output_kind is RequestOutputKind.DELTA
    return PackedParams(msgspec.msgpack.encode(params), processors, key, params.n, deltas), constraint


def unpack_params(packed: PackedParams) -> SamplingParams | None:
    if packed.fields is None:
        return None
    params = _params_decoder.decode(packed.fields)
    if packed.processors is not None:
        params.logits_processors = cloudpickle.loads(packed.processors)
    return params


def _encode_constraint(constraint: StructuredOutputsParams, pickle_class: Callable[[type], bytes]) -> tuple[str, bytes]:
    """Return a constraint's cache key and its bytes: a line of JSON, then any pickled Pydantic class."""
    compiled = msgspec.structs.asdict(constraint)
    del compiled["source"]  # It travels in the request's body.
    compiled["choice"] = constraint.choice and list(constraint.choice)  # Descriptions are in the prompt.
    try:
        fields = json.dumps(compiled).encode()
    except (TypeError, ValueError, RecursionError) as error:
        raise ConstraintError(f"the constraint cannot be written as JSON: {error}") from None
    if not isinstance(constraint.json, ClassSchema):
        return _key(fields), fields
    model = constraint.json.model
    return _with_class(fields, model if isinstance(model, bytes) else pickle_class(model))


@lru_cache(maxsize=8)  # A class may bring megabytes of data, and each of many requests may have params of its own.
def _with_class(fields: bytes, pickled_class: bytes) -> tuple[str, bytes]:
    data = b"\n".join([fields, pickled_class])
    return _key(data), data


def _key(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def decode_constraint(data: bytes) -> StructuredOutputsParams:
    line, _, pickled_class = data.partition(b"\n")
    fields = json.loads(line)
    if pickled_class:
        fields["json"] = ClassSchema(fields["json"], pickled_class)
    return StructuredOutputsParams(**fields)


def encode_body(request: Request) -> bytes:
    """Encode a request without its params, its images and its adapter's bytes, which many requests may share."""
    prompt = msgspec.structs.replace(request.prompt, images=[]) if request.prompt.images else request.prompt
    adapter = request.adapter and msgspec.structs.replace(request.adapter, data=None)
    constraint = request.params and request.params.structured_outputs
    source = constraint and constraint.source
    fields = prompt, request.salt, request.stream, adapter, source, request.pooling, request.omits_prompt
    return msgspec.msgpack.encode(fields)


def decode_body(data: bytes, params: SamplingParams | None, attached: Sequence[bytes] = ()) -> Request:
    """Rebuild a request from `encode_body`'s bytes and its attachments: the images, then the adapter.

    If `data` is empty, the body itself is the first attachment.
    """
    prompt, salt, stream, adapter, source, pooling, omits_prompt = _body_decoder.decode(data or attached[0])
    if adapter:
        adapter, attached = msgspec.structs.replace(adapter, data=attached[-1]), attached[:-1]
    if attached:
        prompt.images = list(attached if data else attached[1:])
    return Request(prompt, params, salt, stream, adapter, source, pooling, omits_prompt)


_params_decoder = msgspec.msgpack.Decoder(SamplingParams)
_body_decoder = msgspec.msgpack.Decoder(
    tuple[Prompt, int, bool, Adapter | None, str | None, PoolingParams | None, bool]
)

# MessagePack has no room for some JSON values, such as integers past 64 bits, so `parsed` travels as JSON text.
_JSON_TEXT = 1
_output_decoder = msgspec.msgpack.Decoder(RequestOutput, ext_hook=lambda _, text: json.loads(bytes(text)))


def encode_output(output: RequestOutput) -> bytes:
    samples = [
        sample
        if sample.parsed is None
        else msgspec.structs.replace(sample, parsed=msgspec.msgpack.Ext(_JSON_TEXT, json.dumps(sample.parsed).encode()))
        for sample in output.outputs
    ]
    return msgspec.msgpack.encode(msgspec.structs.replace(output, outputs=samples))


def decode_output(data: bytes) -> RequestOutput:
    return _output_decoder.decode(data)
