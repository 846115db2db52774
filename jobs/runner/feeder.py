"""The Ray Data actors that feed the engines, for jobs and datasets alike."""

import atexit
import gc
import inspect
import os
from typing import Any

import cloudpickle
import ray.data

from ...cluster.runtime.secrets import Secrets


class Feeder:
    def __init__(self) -> None:
        # Ray's native teardown can deadlock in an actor that lent objects to another, and the process then stays for
        # ever. By the time Python exits, Ray has already reported this actor's end.
        atexit.register(os._exit, 0)
        gc.freeze()  # Rows trigger full GCs, which then need not scan the libraries' long-lived objects.


def map_with_feeder(
    dataset: ray.data.Dataset,
    feeder: type[Feeder],
    arguments: tuple[Any, ...],
    secrets: Secrets,
    *,
    calls_at_once: int,
    batch_size: int | None,
    node: str | None = None,
) -> ray.data.Dataset:
    """Lazily map a dataset with one `feeder` actor, which reserves no CPU since it mostly waits for the engines.

    The actor runs on this node. If `node` is given, it runs there, or on any other node if that one dies.
    """
    if secrets.variables:
        feeder, arguments = _with_secrets(feeder), (secrets, cloudpickle.dumps(arguments))
    here = ray.get_runtime_context().get_node_id()
    # Older releases of Ray take the number of concurrent calls among the actor's options, and newer ones warn of that.
    is_of_pool = "max_concurrent_calls_per_actor" in inspect.signature(ray.data.ActorPoolStrategy).parameters
    of_pool: dict[str, Any] = {"max_concurrent_calls_per_actor": calls_at_once} if is_of_pool else {}
    of_actor: dict[str, Any] = {} if is_of_pool else {"max_concurrency": calls_at_once}
    pool = ray.data.ActorPoolStrategy(
        size=1, max_tasks_in_flight_per_actor=calls_at_once, enable_true_multi_threading=True, **of_pool
    )
    mapped = dataset.map_batches(
        feeder,
        fn_constructor_args=arguments,
        batch_format="pyarrow",
        batch_size=batch_size,
        compute=pool,
        num_cpus=0,
        label_selector={"ray.io/node-id": node or here},
        fallback_strategy=None if node is None else [{"label_selector": {}}],
        **of_actor,
    )
    mapped.context.execution_no_progress_timeout_s = -1  # A machine can take hours to come, and a batch to finish.
    return mapped


def _with_secrets(feeder: Any) -> type[Feeder]:
    """Subclass a feeder actor so that its constructor takes (secrets, pickled arguments).

    It installs the secrets before it unpickles the arguments, since unpickling may need credentials.
    """

    def start(self: Feeder, secrets: Secrets, pickled_arguments: bytes) -> None:
        secrets.install()
        feeder.__init__(self, *cloudpickle.loads(pickled_arguments))

    return type(feeder.__name__, (feeder,), {"__init__": start})
