import os
import sys
from collections import Counter

import pytest

from tests.support.quiet import make_ray_quiet

make_ray_quiet()
os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # Tests share the cores, so a waiting thread should give way.


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The files with the fewest tests are the slowest. They go first, or one would end the run alone."""
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda item: (sizes[item.path], item.path))


@pytest.fixture(scope="module")
def private_ray():
    """The Ray that rayform starts by itself, shared by a module's tests."""
    from tests.support.clusters import private_cluster

    with private_cluster():
        yield


@pytest.fixture(scope="module", autouse=True)
def _no_ray_outlives_its_module():
    yield
    if ray := sys.modules.get("ray"):
        ray.shutdown()
