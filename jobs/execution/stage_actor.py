"""The Ray Data actor that feeds the engines, for jobs and datasets alike."""

import atexit
import os
from typing import Any

import ray.data


class StageActor:
    def __init__(self) -> None:
        # Ray's native teardown can deadlock in an actor that lent objects to another, and the process then stays for
        # ever. By the time Python exits, Ray has already reported this actor's end.
        atexit.register(os._exit, 0)


def map_here(
    dataset: ray.data.Dataset,
    stage: type[StageActor],
    arguments: tuple[Any, ...],
    *,
    calls_at_once: int,
    batch_size: int | None,
) -> ray.data.Dataset:
    """Maps with one actor on this node. It only waits for the engines, so it holds no CPU and keeps no node up."""
    pool = ray.data.ActorPoolStrategy(
        size=1,
        max_concurrent_calls_per_actor=calls_at_once,
        max_tasks_in_flight_per_actor=calls_at_once,
        enable_true_multi_threading=True,
    )
    mapped = dataset.map_batches(
        stage,
        fn_constructor_args=arguments,
        batch_format="pyarrow",
        batch_size=batch_size,
        compute=pool,
        num_cpus=0,
        label_selector={"ray.io/node-id": ray.get_runtime_context().get_node_id()},
    )
    mapped.context.execution_no_progress_timeout_s = -1  # A machine can take hours to come, and a batch to finish.
    return mapped
