"""Joins the workers of one replica in torch.distributed's default group."""

import os
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta

import torch
import torch.distributed as dist

from ....params.config import EngineConfig
from ....params.errors import RunError, first_line
from .advice import fallbacks
from .gpu import find_gpu

COLLECTIVE_TIMEOUT = timedelta(minutes=10)
"""The longest wait in a collective, as for a rank that compiles. Waits for work and weights use another group."""
LINK_SECONDS = 120
LINK_VALUES = 2**22
"""The size of the link test: enough for NCCL to use the protocol and all the channels of a large step."""


def join_ranks(config: EngineConfig, rank: int, port: int, listener: socket.socket | None) -> None:
    """Join this rank to its replica's process group, and test the link between GPUs.

    Rank 0 passes its `listener` on `port`. All ranks are on one node, so nothing listens beyond loopback.
    """
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    size = config.tensor_parallel_size
    descriptor = None if listener is None else listener.detach()
    store = dist.TCPStore(  # type: ignore[attr-defined]
        "127.0.0.1", port, size, is_master=rank == 0, wait_for_workers=False, master_listen_fd=descriptor
    )
    if (device := find_gpu(config)) is None:
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
        return

    def link() -> None:
        dist.init_process_group(
            "nccl", store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT, device_id=device
        )
        prove_sum(rank, size, device)

    store.set(f"ready {rank}", "")  # A rank's slow start must not count against the link's deadline.
    store.wait([f"ready {other}" for other in range(size)], COLLECTIVE_TIMEOUT)
    within_deadline(link, size)
    # Every rank sees all the replica's GPUs, with its own first.
    if not all(torch.cuda.can_device_access_peer(0, other) for other in range(1, torch.cuda.device_count())):
        fallbacks.warning(
            "this replica's GPUs have no peer-to-peer link, so every sum across them passes through the host; "
            "if the model fits on one GPU, use replicas in place of tensor_parallel_size"
        )


def prove_sum(rank: int, size: int, device: torch.device) -> None:
    """Check that an all-reduce gives the right sum. A broken peer-to-peer link hangs, or silently drops writes."""
    values = torch.full((LINK_VALUES,), rank + 1.0, device=device)
    dist.all_reduce(values)
    if not (values == size * (size + 1) / 2).all():
        raise ArithmeticError("a sum across them came out wrong")


def within_deadline(link: Callable[[], None], size: int) -> None:
    """Run `link`, and raise RunError if it fails or takes over LINK_SECONDS.

    It runs on its own thread, since a call that hangs in NCCL cannot be interrupted.
    """
    linked: Future[None] = Future()

    def run() -> None:
        try:
            link()
            linked.set_result(None)
        except Exception as error:
            linked.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        linked.result(LINK_SECONDS)
    except Exception as error:
        cause = first_line(error) if linked.done() else f"a sum across them has not ended in {LINK_SECONDS:g} seconds"
        raise RunError(
            f"the {size} GPUs of a replica cannot reach each other over NCCL ({cause}); set NCCL_P2P_DISABLE=1 on the "
            "workers to go through host memory, give their containers 1 GiB of /dev/shm, and see NCCL_DEBUG=INFO"
        ) from error
