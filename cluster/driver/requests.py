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
    """The interface of a replica that a request needs: it can abort the request."""

    def abort(self, request: "PendingRequest") -> None: ...


@dataclass(slots=True, eq=False)
class ClientRun:
    """The driver's state for one call of `Client.run`: its open requests and uncollected outputs."""

    requests: dict[int, "PendingRequest"] = field(default_factory=dict)
    outputs: list[tuple[int, bytes]] = field(default_factory=list)
    """The request positions and encoded outputs that the client has not collected yet."""
    is_over: bool = False
    error: Exception | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    is_leased: bool = False


@dataclass(slots=True, eq=False)
class PendingRequest:
    """The driver's state for one request, from its arrival until its last output."""

    id: int
    run: ClientRun
    position: int
    body: bytes
    params: PackedParams
    prefixes: list[int]
    """Hashes of the prompt's prefixes, for routing. A bulky request has one, shared by those with equal images."""
    seed: int
    arrived_at: float
    attachments: Sequence[Attachment] = ()
    shared_key: bytes | None = None
    """The key that equal greedy requests share, set while they may wait for this request's output."""
    mask: Mask | None = None
    replicas: list[Abortable] = field(default_factory=list)
    """The replica that runs the request, and a second one if the first is slow (hedging)."""
    assigned_at: float = 0
    has_streamed: bool = False
    deaths: int = 0
    """How many workers have died while they held this request."""
    max_batch_size: int = sys.maxsize
    """The largest batch in which the request may be retried, once it is suspected of crashing workers."""
    done: bool = False

    @property
    def is_bulky(self) -> bool:
        """Whether the request has images or a long body. An adapter does not count, as any replica may have it."""
        return any(attachment.nbytes for attachment in self.attachments)
