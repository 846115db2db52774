import sys

import pytest

from tests.support.quiet import make_ray_quiet

make_ray_quiet()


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
