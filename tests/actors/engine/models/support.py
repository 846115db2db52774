"""Ranks that are threads, and whose sum is made by hand."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.actors.engine.models.loader import Loader
from rayform.actors.engine.models.probe import probe_logits
from rayform.actors.engine.models.tensor_parallel import TensorParallel
from rayform.kernels.reference import Kernels
from rayform.params.config import EngineConfig

KERNELS = Kernels(torch.device("cpu"), torch.float32)
PROBES = np.arange(20, 40).reshape(2, 10)


class ThreadRanks(TensorParallel):
    def __init__(self, rank, parts, barrier):
        super().__init__(len(parts), rank)
        self._parts, self._barrier = parts, barrier

    def sum(self, values):
        self._parts[self.rank] = values.clone()
        self._barrier.wait()
        values.copy_(sum(self._parts))
        self._barrier.wait()


def team(size):
    parts, barrier = [None] * size, threading.Barrier(size, timeout=60)
    return [ThreadRanks(rank, parts, barrier) for rank in range(size)]


def logits_of_ranks(model, size, **arguments):
    config = EngineConfig(model=model, tensor_parallel_size=size, **arguments)
    checkpoint = Checkpoint(config)
    shards = [Loader(config, checkpoint, ranks).load(KERNELS, 32) for ranks in team(size)]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(torch.no_grad()(lambda shard: probe_logits(shard, PROBES)), shards))
