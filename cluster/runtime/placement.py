"""Decides which device the replicas use, which resources each reserves, and whether they can fit in the cluster."""

import math
import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import msgspec
import ray
from ray.util.placement_group import PlacementGroup

from ...params.config import EngineConfig
from ...params.errors import InputError
from . import connection, ray_internals

UNLIMITED = 10**6


class Size(NamedTuple):
    """The CPUs and GPUs that a node has, or that a replica needs."""

    cpus: int
    gpus: int = 0


@dataclass(frozen=True)
class Capacity:
    """The CPUs and GPUs of the cluster's live nodes. Ray does not reveal which nodes an autoscaler could add."""

    nodes: list[Size]
    may_grow: bool = False
    private: bool = False

    @classmethod
    def of_cluster(cls) -> Self:
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        nodes = [Size(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in resources]
        if connection.is_private():
            # Ray counts all of the machine's CPUs, including those outside this process's affinity mask.
            usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else UNLIMITED
            return cls([Size(min(nodes[0].cpus, usable), nodes[0].gpus)], private=True)
        return cls(nodes, may_grow=ray_internals.has_autoscaler())

    @property
    def cpus(self) -> int:
        return sum(node.cpus for node in self.nodes)

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    def room(self, replica: Size) -> int:
        """Return how many replicas of this size fit, each on a single node. On a private Ray, CPUs set no limit."""
        by_cpus = [UNLIMITED if self.private else node.cpus // replica.cpus for node in self.nodes]
        by_gpus = [node.gpus // replica.gpus if replica.gpus else UNLIMITED for node in self.nodes]
        return sum(map(min, by_cpus, by_gpus))


def resolve(config: EngineConfig, capacity: Capacity) -> EngineConfig:
    """Return the config with `device` and `cpus_per_replica` filled in for this cluster.

    Raises an InputError if the cluster can never hold the minimum number of replicas.
    """
    device = config.device if config.device != "auto" else "cuda" if capacity.gpus else "cpu"
    default_cpus = config.tensor_parallel_size if device == "cuda" else _even_share(config, capacity)
    config = msgspec.structs.replace(config, device=device, cpus_per_replica=config.cpus_per_replica or default_cpus)
    if not capacity.may_grow and (problem := shortage(config, capacity)):
        raise InputError(problem)
    return config


def shortage(config: EngineConfig, capacity: Capacity) -> str | None:
    """Return why the current nodes cannot hold the minimum number of replicas, or None if they can."""
    size, replicas = _size(config), max(config.replica_range[0], 1)
    if capacity.room(size) >= replicas:
        return None
    if size.gpus and sum(node.gpus // size.gpus for node in capacity.nodes) < replicas:
        unit, each, counts = "GPU", size.gpus, [node.gpus for node in capacity.nodes]
        advice = "lower replicas or tensor_parallel_size" if capacity.gpus else "set device='cpu'"
    else:
        unit, each, counts = "CPU", size.cpus, [node.cpus for node in capacity.nodes]
        advice = "lower replicas or cpus_per_replica"
    return (
        f"{replicas} replica(s) of {each} {unit}(s) each do not fit: "
        f"the cluster has {sum(counts)} {unit}(s), at most {max(counts)} on one node; {advice}, or add nodes"
    )


def reservation(config: EngineConfig, capacity: Capacity, replicas: int, taken_cpus: float) -> dict[str, float] | None:
    """Return the placement group bundle for a new replica beside `replicas` others, or None to wait for a new node."""
    cpus, gpus = size = _size(config)
    if capacity.private:
        cpus = 0  # A private Ray has no other users, and Ray Data and other LLMs must run beside the replica.
    elif replicas < capacity.room(size):
        # Leave the cluster's last CPU free, or the tasks that feed the replicas would wait forever. With several nodes,
        # a replica must reserve something, since reservations are what spread the replicas.
        least = 0 if gpus or (len(capacity.nodes) == 1 and not capacity.may_grow) else 1
        cpus = max(least, min(cpus, math.floor(capacity.cpus - taken_cpus) - 1))
    elif replicas and not gpus and not capacity.may_grow:
        return None  # The new replica might take the cluster's last CPU.
    bundle: dict[str, float] = {name: count for name, count in (("CPU", cpus), ("GPU", gpus)) if count}
    return bundle or {"memory": 1}  # Ray refuses an empty bundle.


def group_prefix(driver: Any) -> str:
    """Return the prefix of the names of a driver's placement groups."""
    return f"rayform-{ray_internals.actor_id(driver)}-"


def remove_groups(prefix: str) -> None:
    for group in ray.util.placement_group_table().values():
        if group["name"].startswith(prefix) and group["state"] != "REMOVED":
            group_id = ray.PlacementGroupID(bytes.fromhex(group["placement_group_id"]))
            ray.util.remove_placement_group(PlacementGroup(group_id))


def _size(config: EngineConfig) -> Size:
    return Size(config.cpus_per_replica or 1, config.tensor_parallel_size if config.device == "cuda" else 0)


def _even_share(config: EngineConfig, capacity: Capacity) -> int:
    """Return the most CPUs per replica with which the maximum number of replicas still fits, and at least 1."""
    for cpus in range(max(node.cpus for node in capacity.nodes), 1, -1):
        if sum(node.cpus // cpus for node in capacity.nodes) >= config.replica_range[1]:
            return cpus
    return 1
