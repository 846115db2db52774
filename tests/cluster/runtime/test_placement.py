"""Devices and reservations, for clusters of any shape."""

import pytest

from rayform.cluster.runtime.placement import Capacity, Size, reservation, resolve
from rayform.params.config import EngineConfig

LAPTOP = Capacity([Size(8)], private=True)
GPU_NODES = Capacity([Size(4), Size(16, 2), Size(16, 2)])
SCALED_TO_ZERO = Capacity([Size(0)], may_grow=True)


def resolved(capacity, **arguments):
    return resolve(EngineConfig(model="m", **arguments), capacity)


def bundles(capacity, count, taken=0, **arguments):
    config, made = resolved(capacity, **arguments), []
    while len(made) < count:
        made.append(reservation(config, capacity, len(made), taken))
        taken += (made[-1] or {}).get("CPU", 0)
    return made


@pytest.mark.parametrize(
    ("capacity", "arguments", "device", "cpus"),
    [
        (LAPTOP, {}, "cpu", 8),
        (LAPTOP, {"replicas": 3}, "cpu", 2),
        (LAPTOP, {"replicas": (0, 4)}, "cpu", 2),
        (LAPTOP, {"replicas": 20}, "cpu", 1),
        (LAPTOP, {"cpus_per_replica": 12}, "cpu", 12),
        (GPU_NODES, {}, "cuda", 1),
        (GPU_NODES, {"tensor_parallel_size": 2, "replicas": 2}, "cuda", 2),
        (GPU_NODES, {"device": "cpu", "replicas": 4}, "cpu", 8),
        (SCALED_TO_ZERO, {"device": "cuda", "tensor_parallel_size": 4}, "cuda", 4),
        (SCALED_TO_ZERO, {"replicas": 2}, "cpu", 1),
    ],
)
def test_the_device_and_cpus_of_a_replica(capacity, arguments, device, cpus):
    config = resolved(capacity, **arguments)
    assert (config.device, config.cpus_per_replica) == (device, cpus)


@pytest.mark.parametrize(
    ("capacity", "arguments", "message"),
    [
        (LAPTOP, {"device": "cuda"}, r"has 0 GPU.*set device='cpu'"),
        (GPU_NODES, {"tensor_parallel_size": 4}, r"of 4 GPU.*has 4 GPU.*at most 2 on one node.*tensor_parallel_size"),
        (GPU_NODES, {"replicas": (5, 9)}, r"^5 replica.*has 4 GPU.*lower replicas"),
        (GPU_NODES, {"cpus_per_replica": 17}, r"of 17 CPU.*at most 16 on one node.*cpus_per_replica"),
    ],
)
def test_replicas_that_can_never_fit_are_refused_with_the_numbers(capacity, arguments, message):
    with pytest.raises(ValueError, match=message):
        resolved(capacity, **arguments)


def test_the_last_cpu_of_a_cluster_stays_free():
    nothing = {"memory": 1}
    assert bundles(Capacity([Size(2)]), 3, replicas=(2, 3)) == [{"CPU": 1}, nothing, None]
    assert bundles(Capacity([Size(2)]), 1, taken=1) == [nothing]
    assert bundles(Capacity([Size(4), Size(4)]), 2, replicas=2) == [{"CPU": 4}, {"CPU": 3}]
    assert bundles(Capacity([Size(2, 2)]), 2, replicas=2) == [{"CPU": 1, "GPU": 1}, {"GPU": 1}]
    assert bundles(LAPTOP, 2, replicas=2) == [nothing, nothing]


def test_a_replica_that_needs_a_new_node_asks_for_all_of_its_share():
    assert bundles(SCALED_TO_ZERO, 2, replicas=2, cpus_per_replica=4) == [{"CPU": 4}] * 2
    assert bundles(Capacity([Size(2, 1)]), 2, replicas=(1, 2)) == [{"CPU": 1, "GPU": 1}] * 2
