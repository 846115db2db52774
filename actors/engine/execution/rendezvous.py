"""Joins the workers of one replica in torch.distributed's default group."""

import os
import socket
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from ....params.config import EngineConfig

# An idle rank waits in a collective for as long as the replica lives. It is the driver that notices a dead one.
NEVER = timedelta(days=3650)


def join_ranks(config: EngineConfig, rank: int, port: int, listener: socket.socket | None) -> None:
    """Rank 0 has the `listener` on `port`. All ranks are on one node, so nothing listens beyond loopback."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    size = config.tensor_parallel_size
    descriptor = None if listener is None else listener.detach()
    store = dist.TCPStore(  # type: ignore[attr-defined]
        "127.0.0.1", port, size, is_master=rank == 0, wait_for_workers=False, master_listen_fd=descriptor
    )
    backend, device = ("nccl", torch.device("cuda", 0)) if config.device == "cuda" else ("gloo", None)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=NEVER, device_id=device)
