"""`pytest --quick`: the tests that need no Ray and compile no kernel, with engines on plain torch."""

import collections
import functools
import importlib.util
from unittest import mock

import pytest

SLOW_FIXTURES = {"private_ray", "cluster", "smol"}
SWEEP_STRIDE = 5


def mark_slow_tests(items):
    """Add the marker `slow` to the tests that use a slow fixture, and to all but every fifth case of a sweep."""
    cases_seen = collections.Counter()
    for item in items:
        if item.get_closest_marker("sweep"):
            if cases_seen[item.function] % SWEEP_STRIDE:
                item.add_marker("slow")
            cases_seen[item.function] += 1
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker("slow")


@functools.cache
def prepare():
    """Switch to plain kernels, and make a slow test that has no marker fail. Call it before tests are imported."""
    _use_plain_kernels()
    _forbid("ray.init", "starts Ray")
    _forbid("ray.cluster_utils.Cluster.add_node", "starts Ray")
    _forbid("numba.core.dispatcher.Dispatcher.compile", "compiles a numba kernel")
    if importlib.util.find_spec("triton"):
        _forbid("triton.runtime.jit.KernelInterface.__getitem__", "runs a Triton kernel")


def _use_plain_kernels():
    from rayform.kernels.cpu import backend, jit

    from .plain_kernels import PlainKernels

    backend.CpuKernels, jit.HAS_MATRIX_UNIT = PlainKernels, False


def _forbid(target, deed):
    def refuse(*args, **kwargs):
        pytest.fail(f"This test {deed}, which `make quick` does not allow. Mark it with @pytest.mark.slow.")

    mock.patch(target, refuse).start()
