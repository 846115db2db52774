"""Which tests run, in what order, and the Ray that they share."""

import gc
import os
import sys
from collections import Counter

import pytest

from tests.support import quick
from tests.support.quiet import ROOT, make_ray_quiet

make_ray_quiet()
os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # Tests share the cores, so a waiting thread should give way.


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="Only the tests that need no Ray and compile no kernel.")


def pytest_collectstart(collector):
    if collector.config.getoption("quick"):
        quick.prepare()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    quick.mark_slow_tests(items)
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]
    yield
    files = {}
    for item in items:
        files.setdefault(item.path, []).append(item)
    items[:] = [item for tests in sorted(files.values(), key=_turn) for item in tests]
    gc.freeze()  # Or every full collection would walk the objects of torch, transformers and Ray.


def _turn(tests):
    """Where a file comes in the run. Long ones go early, or one would end the run alone."""
    if tests[0].path.is_relative_to(ROOT / "tests/kernels"):
        stage = 0  # They fill numba's cache, so that later processes do not all compile at once.
    elif "private_ray" in tests[0].fixturenames:
        stage = 2  # Side by side, so that each hands its Ray to the next.
    elif 2 * sum(bool(test.get_closest_marker("slow")) for test in tests) > len(tests):
        stage = 1
    else:
        stage = 3
    return stage, len(tests), tests[0].path  # The files with the fewest tests are the slowest.


@pytest.fixture(scope="module")
def private_ray():
    """The Ray that rayform starts by itself. A file finds it idle, though others may have used it."""
    from tests.support.clusters import join_private_cluster

    join_private_cluster()


@pytest.fixture(scope="module")
def shared_deployment(private_ray, request):
    """The smallest SmolLM2, started with the test file's ENGINE_ARGUMENTS if it has any."""
    from tests.support.manual import start_model

    with start_model(**getattr(request.module, "ENGINE_ARGUMENTS", {})) as deployment:
        yield deployment


@pytest.fixture
def follow(shared_deployment, tmp_path):
    """A function that carries out a manual's code blocks in a temporary folder. See tests/support/manual.py."""
    from tests.support.manual import following

    with following(shared_deployment, tmp_path) as carry_out:
        yield carry_out


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item, nextitem):
    """Ray outlives a file only if the next one asks for it at once, and nothing is left running on it."""
    try:
        return (yield)
    finally:
        if (ray := sys.modules.get("ray")) and (nextitem is None or nextitem.path != item.path):
            from tests.support.clusters import falls_idle

            if not (nextitem and "private_ray" in nextitem.fixturenames and ray.is_initialized() and falls_idle()):
                ray.shutdown()


def pytest_terminal_summary(terminalreporter, config):
    """`--durations` shows files as well as tests."""
    if config.getoption("durations") is not None:
        seconds = Counter()
        for reports in terminalreporter.stats.values():
            for report in reports:
                if isinstance(report, pytest.TestReport):
                    seconds[report.fspath] += report.duration
        terminalreporter.section("durations of files")
        for path, total in seconds.most_common():
            terminalreporter.line(f"{total:7.1f}s {path}")
