"""One copy of the model, as the driver sees it: a placement group of workers, and the requests assigned to them."""

import asyncio
import time
import uuid
from collections.abc import Callable
from typing import Any

import msgspec
import ray
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...actors.activity import Activity
from ...actors.engine.models.identity import ModelIdentity
from ...actors.worker import Worker
from ...params import wire
from ...params.attachments import Holdings
from ...params.config import EngineConfig
from ...params.outputs import TokenCounts
from ..runtime.placement import group_prefix
from ..runtime.secrets import Secrets
from .requests import PendingRequest


class Replica:
    def __init__(self, config: EngineConfig, bundle: dict[str, float], mask_bytes: int, log_level: int) -> None:
        self.bundle = bundle
        self.pid = 0
        self.node_id = ""
        self.ready = False
        self.draining = False
        self.requests: dict[int, PendingRequest] = {}
        self.attached: Holdings[None] = Holdings()
        self.grammars: set[str] = set()
        """The keys of the grammars that the worker holds."""
        self.latency = 0.0
        """The seconds that the replica's last finished request took."""
        self.finished = 0
        self.masks_shipped = 0
        self.counts = TokenCounts()
        self.fallbacks: list[str] = []
        self.context = 0
        self._shares_gpus = config.device == "cuda" and config.tensor_parallel_size > 1
        self._unsent: dict[int, PendingRequest] = {}
        self._aborts: list[int] = []
        self._has_work = asyncio.Event()
        # One bundle puts all ranks on one node, and is what an autoscaler sees as demand.
        prefix = group_prefix(ray.get_runtime_context().current_actor)
        self._group = placement_group([bundle], name=prefix + uuid.uuid4().hex[:8])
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
        """Return a future for the process id and node id of rank 0, which resolves once Ray has placed that worker."""
        return asyncio.wrap_future(self._workers[0].locate.remote().future())

    def is_placed(self) -> bool:
        return bool(placement_group_table(self._group)["state"] == "CREATED")

    async def set_environment(self, secrets: Secrets) -> None:
        if secrets.variables:
            await asyncio.gather(*(worker.set_environment.remote(secrets.variables) for worker in self._workers))
        if self._shares_gpus:
            # Ray shows each rank only its own GPU, and CUDA can check and map a peer's memory only if it sees the peer.
            gpus = await asyncio.gather(*(worker.visible_gpus.remote() for worker in self._workers))
            views = ({"CUDA_VISIBLE_DEVICES": ",".join(gpus[rank:] + gpus[:rank])} for rank in range(len(gpus)))
            await asyncio.gather(
                *(worker.set_environment.remote(view) for worker, view in zip(self._workers, views, strict=True))
            )

    async def identify(self, config: EngineConfig, uses_hub: bool) -> ModelIdentity:
        identity: ModelIdentity = await self._workers[0].identify.remote(config, uses_hub)
        return identity

    async def activity(self) -> Activity:
        """Return the CPU time and I/O of all ranks together, since one rank may be idle waiting for another."""
        ranks = await asyncio.gather(*(worker.activity.remote() for worker in self._workers))
        return Activity(sum(rank.cpu_seconds for rank in ranks), sum(rank.nbytes for rank in ranks))

    async def start(self, config: EngineConfig, pickled_factory: bytes) -> None:
        port = await self._workers[0].open_rendezvous.remote() if len(self._workers) > 1 else None
        ranks = await asyncio.gather(*(worker.start.remote(config, pickled_factory, port) for worker in self._workers))
        self.fallbacks = [fallback for fallbacks in ranks for fallback in fallbacks]
        self.context = await self._workers[0].context.remote()

    async def vocabulary(self) -> bytes:
        return bytes(await self._workers[0].vocabulary.remote())

    async def reset_prefix_cache(self) -> None:
        await self._workers[0].reset_prefix_cache.remote()

    async def serve(self, receive: Callable[["Replica", wire.WorkerReport], None], timeout: float) -> None:
        """Send work to the workers and pass their reports to `receive`, until any rank fails.

        Raises a TimeoutError if a worker does not report within `timeout` seconds.
        """
        loops = [self._send(), *(self._listen(worker, receive, timeout) for worker in self._workers)]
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

    def assign(self, requests: list[PendingRequest]) -> None:
        now = time.monotonic()
        for request in requests:
            self.requests[request.id] = self._unsent[request.id] = request
            request.replicas.append(self)
            request.assigned_at = now
            if request.attachments:
                self.attached.hold(request.id, request.attachments, lambda _: None)
        self._has_work.set()

    def complete(self, request: PendingRequest) -> None:
        del self.requests[request.id]
        if request.attachments:
            self.attached.release(request.id)
        request.replicas.remove(self)
        self.finished += 1
        self.latency = time.monotonic() - request.assigned_at

    def abort(self, request: PendingRequest) -> None:
        del self.requests[request.id]
        self.attached.release(request.id)
        if self._unsent.pop(request.id, None) is None:
            self._aborts.append(request.id)
            self._has_work.set()

    async def _send(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            attached = {each.id: each.attachments for each in self._unsent.values() if each.attachments}
            work, grammars = self._take_work()
            self.grammars.update(grammars)
            self.masks_shipped += len(grammars)
            dropped = await self._workers[0].accept.remote(msgspec.msgpack.encode(work), grammars, attached)
            del attached  # Otherwise the object store would keep the attachments until the next batch.
            self.grammars.difference_update(dropped)

    def _take_work(self) -> tuple[wire.WorkerInput, dict[str, Any]]:
        params: dict[wire.PackedParams, int] = {}
        entries, grammars = [], {}
        for request in self._unsent.values():
            entries.append((request.id, request.body, params.setdefault(request.params, len(params)), request.seed))
            if request.mask is not None and request.mask.key not in self.grammars:
                grammars[request.mask.key] = request.mask.grammar
        work = wire.WorkerInput(entries, list(params), self._aborts)
        self._unsent, self._aborts = {}, []
        return work, grammars

    async def _listen(
        self, worker: Any, receive: Callable[["Replica", wire.WorkerReport], None], timeout: float
    ) -> None:
        while True:
            async with asyncio.timeout(timeout):
                report = msgspec.msgpack.decode(await worker.report.remote(timeout), type=wire.WorkerReport)
            if worker is self._workers[0]:
                self.counts = report.counts
            receive(self, report)
