"""Loads the images of an `LLM` call's requests shortly before each request is sent."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from ...params import wire
from ...params.config import EngineConfig
from ...params.outputs import RequestOutput
from ...params.requests import Request
from .ahead import read_ahead
from .reader import MediaReader


def with_images(
    requests: list[Request], images: Mapping[int, Any], config: EngineConfig
) -> Iterator[Request | RequestOutput]:
    """Yield each request with its images loaded, or a failed output if one is unreadable.

    `images` is keyed by the request's position.
    """
    reader = MediaReader(config)

    def read(position: int) -> Request | RequestOutput:
        request = requests[position]
        try:
            files = reader.read(images.get(position, []))
        except Exception as error:  # The caller's own objects can raise anything.
            return RequestOutput.failed(position, wire.describe(error), request.params.n if request.params else 1)
        # A copy, or the list of requests would come to hold all the files.
        return msgspec.structs.replace(request, prompt=msgspec.structs.replace(request.prompt, images=files))

    return read_ahead(read, range(len(requests)), _size)


def _size(request: Request | RequestOutput) -> int:
    return sum(map(len, request.prompt.images)) if isinstance(request, Request) else 0
