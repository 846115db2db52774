"""`pytest --quick`: the tests that need no Ray and compile no kernel, with engines on plain torch."""

import collections
import functools
import importlib.util
import inspect
from unittest import mock

import pytest

SLOW_TESTS = (
    "tests/kernels/cpu/",
    "tests/kernels/cuda/test_graphs.py",
    "tests/kernels/cuda/test_kernels.py",
    "tests/kernels/cuda/test_quantized.py",
    "tests/actors/engine/images/test_tower_attention.py",
    # These would take minutes on plain torch.
    "tests/actors/engine/test_equality.py",
    "tests/actors/engine/sampling/test_sampling.py::test_frequencies_",
)
# These repeat each test for many seeds or model types. A quick run takes every fifth case.
SWEEPS = (
    "tests/actors/engine/images/test_requests.py::test_small_steps_",
    "tests/actors/engine/images/test_vision_types.py",
    "tests/actors/engine/lora/test_batches.py::test_every_family_",
    "tests/actors/engine/models/test_families.py",
    "tests/actors/engine/requests/test_reasoning_parsers.py",
    "tests/actors/engine/scheduling/test_cache_manager.py::test_every_token_",
    "tests/actors/engine/scheduling/test_scheduling.py::test_any_schedule_",
    "tests/actors/grammar/quotes/test_properties.py",
    "tests/jobs/runner/test_sequences.py",
)
SWEEP_STRIDE = 5
SLOW_FIXTURES = {"private_ray", "smol"}
# No guard can see into another process, so a test that starts one counts as slow.
SLOW_NAMES = {"subprocess", "fixed_cluster", "autoscaling_cluster", "use_device"}


def slow_tests(items):
    swept = collections.defaultdict(list)
    for item in items:
        if item.nodeid.startswith(SWEEPS):
            swept[item.function].append(item)
    skipped = {item for cases in swept.values() for index, item in enumerate(cases) if index % SWEEP_STRIDE}
    return [item for item in items if item in skipped or _is_slow(item)]


def _is_slow(item):
    """By its mark, its place, its fixtures, or a name that it, its fixtures or their helpers use."""
    if item.get_closest_marker("slow") or item.nodeid.startswith(SLOW_TESTS):
        return True
    fixtures = [definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()]
    names = set().union(*map(_names_reached, [item.function, *fixtures]))
    return bool(SLOW_FIXTURES.intersection(item.fixturenames) or SLOW_NAMES & names)


@functools.cache
def _names_reached(function):
    names, seen, waiting = set(), set(), [function]
    while waiting:
        function = inspect.unwrap(waiting.pop())
        if function not in seen and function.__module__.startswith("tests."):
            seen.add(function)
            own = _names_in(function.__code__)
            names |= own
            waiting += filter(inspect.isfunction, map(function.__globals__.get, own))
    return names


def _names_in(code):
    return set(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))


@functools.cache
def prepare():
    """For the rest of the process. It comes before any test module is imported."""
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
