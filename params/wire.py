"""The msgspec bytes that cross between processes."""

import json

import msgspec

from .outputs import RequestOutput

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
