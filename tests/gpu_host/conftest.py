import gc
import os

import pytest

if "NULL_COUNTS" not in os.environ:  # `make test-gpu-host` runs these.
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture(autouse=True, scope="session")
def _no_time_for_tuning():
    """Its steps run, and no other tile is compiled. test_first_start.py gives it time, in other processes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rayform.actors.engine.execution.tuning_steps.TUNING_SECONDS", 0)
        yield


@pytest.fixture(autouse=True)
def _free_the_device():
    import torch

    yield
    gc.collect()
    torch.cuda.empty_cache()
