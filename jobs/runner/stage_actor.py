"""The Ray Data actor that feeds the engines, for jobs and datasets alike."""

import atexit
import os
from typing import Any

import cloudpickle
import ray.data

from ...cluster.client import Client
from ...cluster.runtime.secrets import Secrets


class StageActor:
    def __init__(self) -> None:
        # Ray's native teardown can deadlock in an actor that lent objects to another, and the process then stays for
        # ever. By the time Python exits, Ray has already reported this actor's end.
        atexit.register(os._exit, 0)


def map_here(
    dataset: ray.data.Dataset,
    stage: type[StageActor],
    arguments: tuple[Client, *tuple[Any, ...]],
    *,
    calls_at_once: int,
    batch_size: int | None,
) -> ray.data.Dataset:
    """Maps with one actor on this node. It only waits for the engines, so it holds no CPU and keeps no node up."""
    client, *others = arguments
    constructor_arguments: tuple[Any, ...] = arguments
    if client.secrets.variables:
        stage, constructor_arguments = _with_secrets(stage), (client.secrets, client, cloudpickle.dumps(others))
    pool = ray.data.ActorPoolStrategy(
        size=1,
        max_concurrent_calls_per_actor=calls_at_once,
        max_tasks_in_flight_per_actor=calls_at_once,
        enable_true_multi_threading=True,
    )
    mapped = dataset.map_batches(
        stage,
        fn_constructor_args=constructor_arguments,
        batch_format="pyarrow",
        batch_size=batch_size,
        compute=pool,
        num_cpus=0,
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    )
    mapped.context.execution_no_progress_timeout_s = -1  # A machine can take hours to come, and a batch to finish.
    return mapped


def _with_secrets(stage: Any) -> type[StageActor]:
    """Its other arguments come pickled, since a file system looks for its keys when it is unpickled."""

    def start(self: StageActor, secrets: Secrets, client: Client, pickled_arguments: bytes) -> None:
        secrets.install()
        stage.__init__(self, client, *cloudpickle.loads(pickled_arguments))

    return type(stage.__name__, (stage,), {"__init__": start})
