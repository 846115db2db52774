"""One copy of the model: a placement group of workers, and the requests that they hold."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import msgspec
import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...actors.worker import Worker
from ...params import wire
from ...params.config import EngineConfig
from ...params.outputs import TokenCounts
from .requests import Ticket


class Replica:
    def __init__(self, config: EngineConfig, bundle: dict[str, float], mask_bytes: int, log_level: int) -> None:
        self.bundle = bundle
        self.pid = 0
        self.node_id = ""
        self.ready = False
        self.draining = False
        self.tickets: dict[int, Ticket] = {}
        self.grammars: set[str] = set()
        """The keys of the grammars that the worker holds."""
        self.turnaround = 0.0
        """The seconds that its last request took."""
        self.finished = 0
        self.masks_shipped = 0
        self.counts = TokenCounts()
        self._unsent: dict[int, Ticket] = {}
        self._aborts: list[int] = []
        self._has_mail = asyncio.Event()
        # One bundle puts all ranks on one node, and is what an autoscaler sees as demand.
        self._group = placement_group([bundle])
        worker = ray.remote(Worker).options(
            num_cpus=0,
            num_gpus=1 if config.device == "cuda" else 0,
            max_concurrency=3,
            scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, 0),
        )
        ranks = range(config.tensor_parallel_size)
        self._workers: list[Any] = [worker.remote(config, rank, mask_bytes, log_level) for rank in ranks]

    @property
    def id(self) -> str:
        return str(self._group.id.hex())

    def place(self) -> asyncio.Future[tuple[int, str]]:
        """The process and node of rank 0, once the cluster has found room for it."""
        return asyncio.wrap_future(self._workers[0].locate.remote().future())

    def is_placed(self) -> bool:
        return bool(placement_group_table(self._group)["state"] == "CREATED")

    async def start(self, pickled_factory: bytes) -> None:
        port = await self._workers[0].open_rendezvous.remote() if len(self._workers) > 1 else None
        await asyncio.gather(*(worker.start.remote(pickled_factory, port) for worker in self._workers))

    async def vocabulary(self) -> bytes:
        return bytes(await self._workers[0].vocabulary.remote())

    async def serve(self, receive: Callable[["Replica", wire.Report], None], patience: float) -> None:
        """Sends work and receives reports, until the first failure of any rank. Silence is a TimeoutError."""
        loops = [self._send(), *(self._listen(worker, receive, patience) for worker in self._workers)]
        tasks = [asyncio.create_task(loop) for loop in loops]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    def release(self) -> None:
        self.ready = False
        for worker in self._workers:
            ray.kill(worker)
        remove_placement_group(self._group)

    def assign(self, tickets: list[Ticket]) -> None:
        now = time.monotonic()
        for ticket in tickets:
            self.tickets[ticket.id] = self._unsent[ticket.id] = ticket
            ticket.holders.append(self)
            ticket.assigned_at = now
        self._has_mail.set()

    def complete(self, ticket: Ticket) -> None:
        del self.tickets[ticket.id]
        ticket.holders.remove(self)
        self.finished += 1
        self.turnaround = time.monotonic() - ticket.assigned_at

    def abort(self, ticket: Ticket) -> None:
        del self.tickets[ticket.id]
        if self._unsent.pop(ticket.id, None) is None:
            self._aborts.append(ticket.id)
            self._has_mail.set()

    async def _send(self) -> None:
        while True:
            await self._has_mail.wait()
            self._has_mail.clear()
            work, grammars = self._take_mail()
            self.grammars.update(grammars)
            self.masks_shipped += len(grammars)
            dropped = await self._workers[0].accept.remote(msgspec.msgpack.encode(work), grammars)
            self.grammars.difference_update(dropped)

    def _take_mail(self) -> tuple[wire.Work, dict[str, Any]]:
        params: dict[wire.PackedParams, int] = {}
        requests, grammars = [], {}
        for ticket in self._unsent.values():
            requests.append((ticket.id, ticket.body, params.setdefault(ticket.params, len(params)), ticket.seed))
            if ticket.mask is not None and ticket.mask.key not in self.grammars:
                grammars[ticket.mask.key] = ticket.mask.grammar
        work = wire.Work(requests, list(params), self._aborts)
        self._unsent, self._aborts = {}, []
        return work, grammars

    async def _listen(self, worker: Any, receive: Callable[["Replica", wire.Report], None], patience: float) -> None:
        while True:
            async with asyncio.timeout(patience):
                report = msgspec.msgpack.decode(await worker.report.remote(patience), type=wire.Report)
            if worker is self._workers[0]:
                self.counts = report.counts
            receive(self, report)
