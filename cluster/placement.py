"""Which device the replicas use, what each reserves of the cluster, and whether they can ever fit."""

import math
import os
from dataclasses import dataclass
from typing import Self

import msgspec
import ray
from ray._private.state import state

from ..params.config import EngineConfig
from . import runtime

UNLIMITED = 10**6


@dataclass(frozen=True)
class NodeType:
    cpus: int
    gpus: int
    count: int = 1


@dataclass(frozen=True)
class Capacity:
    """The most that the cluster can have: its nodes, or those that its autoscaler may start."""

    node_types: list[NodeType]
    autoscales: bool = False
    private: bool = False

    @classmethod
    def of_cluster(cls) -> Self:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        present = [NodeType(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in nodes]
        if runtime.is_private():
            # Ray counts the machine's CPUs, also those that this process may not run on.
            usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else UNLIMITED
            return cls([NodeType(min(present[0].cpus, usable), present[0].gpus)], private=True)
        autoscaler = state.get_cluster_config()
        possible = [
            NodeType(group.resources.get("CPU", 0), group.resources.get("GPU", 0), group.max_count % UNLIMITED)
            for group in (autoscaler.node_group_configs if autoscaler else ())
            if group.max_count  # -1 is no limit.
        ]
        shapes = {(node.cpus, node.gpus) for node in possible}
        others = [node for node in present if (node.cpus, node.gpus) not in shapes]
        return cls(possible + others, autoscales=bool(possible))

    @property
    def cpus(self) -> int:
        return sum(node.cpus * node.count for node in self.node_types)

    @property
    def gpus(self) -> int:
        return sum(node.gpus * node.count for node in self.node_types)

    @property
    def is_one_machine(self) -> bool:
        return not self.autoscales and len(self.node_types) == 1

    def room(self, cpus: int, gpus: int) -> int:
        """For how many replicas, each of which lies on one node."""
        if self.private and not gpus:
            return UNLIMITED
        return sum(
            node.count * min(UNLIMITED if self.private else node.cpus // cpus, node.gpus // gpus if gpus else UNLIMITED)
            for node in self.node_types
        )


def resolve(config: EngineConfig, capacity: Capacity) -> EngineConfig:
    """The config with its device and CPUs decided. A ValueError if the cluster can never hold its replicas."""
    device = config.device if config.device != "auto" else "cuda" if capacity.gpus else "cpu"
    default_cpus = config.tensor_parallel_size if device == "cuda" else _even_share(config, capacity)
    config = msgspec.structs.replace(config, device=device, cpus_per_replica=config.cpus_per_replica or default_cpus)
    cpus, gpus = _needs(config)
    replicas = max(config.replica_range[0], 1)
    room = capacity.room(cpus, gpus)
    if room >= replicas:
        return config
    if gpus and sum(node.count * (node.gpus // gpus) for node in capacity.node_types) < replicas:
        unit, each, total, setting = "GPU", gpus, capacity.gpus, "tensor_parallel_size"
        largest = max(node.gpus for node in capacity.node_types)
    else:
        unit, each, total, setting = "CPU", cpus, capacity.cpus, "cpus_per_replica"
        largest = max(node.cpus for node in capacity.node_types)
    advice = f"lower replicas or {setting}" if total else "set device='cpu'" if unit == "GPU" else "add a node"
    raise ValueError(
        f"{replicas} replica(s) of {each} {unit}(s) each do not fit: the cluster can have {total} {unit}(s), "
        f"at most {largest} on one node; {advice}"
    )


def reservation(config: EngineConfig, capacity: Capacity, replicas: int, taken_cpus: float) -> dict[str, float] | None:
    """The bundle of a replica that joins `replicas` others, or None if it has to wait for a node to join."""
    cpus, gpus = _needs(config)
    if capacity.private:
        cpus = 0  # There is nobody to keep out, and Ray Data and other LLMs must run beside it.
    elif replicas < capacity.room(cpus, gpus):
        # The cluster's last CPU stays free, or the tasks that feed the replicas would wait for ever.
        # Among several nodes a replica must reserve something, since that is what spreads them.
        least = 0 if gpus or capacity.is_one_machine else 1
        cpus = max(least, min(cpus, math.floor(capacity.cpus - taken_cpus) - 1))
    elif not gpus:
        return None
    bundle: dict[str, float] = {name: count for name, count in (("CPU", cpus), ("GPU", gpus)) if count}
    return bundle or {"memory": 1}  # Ray refuses an empty bundle.


def _needs(config: EngineConfig) -> tuple[int, int]:
    return config.cpus_per_replica or 1, config.tensor_parallel_size if config.device == "cuda" else 0


def _even_share(config: EngineConfig, capacity: Capacity) -> int:
    """The most CPUs each with which the greatest number of replicas fits."""
    largest = max(node.cpus for node in capacity.node_types)
    for cpus in range(largest, 1, -1):
        if sum(node.count * (node.cpus // cpus) for node in capacity.node_types) >= config.replica_range[1]:
            return cpus
    return 1
