"""The driver's record of each request, and of the run that it belongs to."""

import asyncio
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ...params.attachments import Attachment
from ...params.wire import PackedParams
from .mask_cache import Mask


class Abortable(Protocol):
    """What a request knows of a replica that runs it."""

    def abort(self, request: "PendingRequest") -> None: ...


@dataclass(slots=True, eq=False)
class Run:
    """One call of `Client.run`."""

    requests: dict[int, "PendingRequest"] = field(default_factory=dict)
    outputs: list[tuple[int, bytes]] = field(default_factory=list)
    """Positions and encoded outputs that the client has yet to collect."""
    is_over: bool = False
    error: Exception | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    is_leased: bool = False


@dataclass(slots=True, eq=False)
class PendingRequest:
    """A request, from its arrival until its last output."""

    id: int
    run: Run
    position: int
    body: bytes
    params: PackedParams
    prefixes: list[int]
    """If it is bulky, there is one, which the requests with the same images share."""
    seed: int
    arrived_at: float
    attachments: Sequence[Attachment] = ()
    shared_key: bytes | None = None
    """Set while equal requests may wait for this one."""
    mask: Mask | None = None
    replicas: list[Abortable] = field(default_factory=list)
    """The replica that runs it, and a second one if the first is slow."""
    assigned_at: float = 0
    has_streamed: bool = False
    deaths: int = 0
    """How many workers have died while they held it."""
    max_batch_size: int = sys.maxsize
    """The most requests that may share a worker with it, itself included."""
    done: bool = False

    @property
    def is_bulky(self) -> bool:
        """Whether it has images or a long body. An adapter adds no bytes, since every replica may have it."""
        return any(attachment.nbytes for attachment in self.attachments)
