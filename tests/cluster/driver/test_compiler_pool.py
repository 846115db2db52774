"""The compiler pool and the caches of grammars."""

import dataclasses
import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest

from rayform.actors.compiler import real_compile
from rayform.cluster.driver import mask_cache
from rayform.cluster.driver.mask_cache import BACKOFF_SECONDS, ENTRY_BYTES, MaskCache, TransientFailure
from rayform.params.wire import Compiled
from tests.cluster.support import answers, ask, constrained, deploy, in_order, texts
from tests.support.clusters import is_running, live_actors, wait_for

pytestmark = pytest.mark.usefixtures("private_ray")


@dataclasses.dataclass
class Moody:
    """Compiles choices as their first label tells it to, and keeps a log."""

    folder: Path

    def __call__(self, constraint, vocabulary, uses):
        label = (constraint.choice or [""])[0]
        with (self.folder / "log").open("a") as log:
            print(label, uses, os.getpid(), file=log)
        if label == "kill":
            os._exit(1)
        while label.startswith("wait") and not (self.folder / label).exists():
            time.sleep(0.05)
        return real_compile(constraint, vocabulary, uses)

    def calls(self, prefix):
        """The uses and the process of each compilation of a label that starts so."""
        lines = [line.split(" ") for line in (self.folder / "log").read_text().splitlines()]
        return [(int(uses), int(pid)) for label, uses, pid in lines if label.startswith(prefix)]


@pytest.fixture(scope="module")
def moody(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moody")
    (folder / "log").touch()
    return Moody(folder)


@pytest.fixture(scope="module")
def deployment(private_ray, moody):
    with deploy(policy={"compile_function": moody}, replicas=2) as deployment:
        yield deployment


def choosing(*labels):
    return [constrained(choice=[label]) for label in labels]


def test_one_off_constraints_share_one_compiler(moody):
    labels = [f"own{index}" for index in range(200)]
    with deploy(policy={"compile_function": moody, "slow_compile_seconds": 30}) as deployment:
        assert not live_actors("Compiler")
        assert texts(deployment, choosing(*labels)) == labels
    assert len(moody.calls("own")) == 200
    assert len(set(moody.calls("own"))) == 1


def test_a_grammar_is_compiled_once_and_shipped_once_to_each_worker(deployment, moody):
    before = deployment.stats()
    runs = [deployment.client.run(choosing(*["shared"] * 1500)) for _ in range(3)]
    assert {sample.parsed for run in runs for sample in in_order(run, 1500)} == {"shared"}
    after = deployment.stats()
    assert (after.grammars_compiled - before.grammars_compiled, after.masks_shipped - before.masks_shipped) == (1, 2)
    assert len(moody.calls("shared")) == 1


def test_a_large_grammar_reaches_every_worker(deployment):
    labels = [f"label{index}-{os.urandom(16).hex()}" for index in range(3000)]
    assert texts(deployment, [constrained(labels[-1], choice=labels)] * 4) == labels[-1:] * 4


def test_the_size_of_the_job_counts_only_for_a_constraint_that_repeats(deployment, moody):
    answers(deployment, choosing("rare", *["common"] * 9), expected=1000)
    assert [uses for uses, _ in moody.calls("rare") + moody.calls("common")] == [1, 801]


def test_a_schema_travels_exactly(deployment):
    schema = {"type": "object", "properties": {"z": {"const": 2**53}, "é": {"const": "😀"}}, "required": ["z", "é"]}
    (sample,) = answers(deployment, [constrained(json=schema)])
    assert list(sample.parsed.items()) == [("z", 2**53), ("é", "😀")]


def test_a_bad_constraint_fails_only_its_own_requests(deployment):
    for _ in range(2):  # The second time the error is cached.
        bad, good = answers(deployment, [constrained(regex="(a"), constrained(regex="b")])
        assert (bad.finish_reason, good.text) == ("error", "b")
        assert bad.error.startswith("the constraint is unusable: ")


def test_a_slow_compilation_stalls_no_other_request(deployment, moody):
    outputs = deployment.client.run([*choosing("before", "wait-slow", "after"), ask("free")])
    assert {next(outputs).outputs[0].text for _ in range(3)} == {"before", "after", "free"}
    (moody.folder / "wait-slow").touch()
    assert [output.outputs[0].text for output in outputs] == ["wait-slow"]
    assert len(moody.calls("wait-slow")) == len(moody.calls("after")) == 1


def test_the_work_of_a_killed_compiler_is_retried(deployment, moody):
    outputs = deployment.client.run([ask("free"), *choosing("wait-killed")])
    next(outputs)
    [(_, pid)] = wait_for(lambda: moody.calls("wait-killed"))
    os.kill(pid, signal.SIGKILL)
    (moody.folder / "wait-killed").touch()
    assert [output.outputs[0].text for output in outputs] == ["wait-killed"]


def test_a_grammar_that_keeps_killing_compilers_fails_alone(deployment):
    left, killer, right = answers(deployment, choosing("left", "kill", "right"))
    assert (left.text, right.text) == ("left", "right")
    assert "killed 3 compilers" in killer.error


def test_a_compilation_has_a_deadline_and_an_idle_compiler_stops(moody):
    policy = {"compile_function": moody, "compile_deadline_seconds": 5, "compiler_idle_seconds": 1}
    with deploy(policy=policy) as deployment:
        late, punctual = answers(deployment, choosing("wait-forever", "punctual"))
        assert "within 5 seconds" in late.error
        assert punctual.text == "punctual"
        wait_for(lambda: not any(is_running(pid) for _, pid in moody.calls("wait-forever") + moody.calls("punctual")))
        shipped = deployment.stats().masks_shipped
        os.kill(deployment.stats().replicas[0].pid, signal.SIGKILL)
        assert texts(deployment, choosing("punctual", "fresh")) == ["punctual", "fresh"]
        assert len(moody.calls("punctual")) == 1, "a grammar outlives its compiler and its worker"
        assert deployment.stats().masks_shipped >= shipped + 2
        (moody.folder / "wait-forever").touch()
        assert texts(deployment, choosing("wait-forever")) == ["wait-forever"], "the machine may only have been busy"


def test_a_grammar_that_keeps_timing_out_is_tried_ever_more_rarely(monkeypatch):
    cache, tried_at = MaskCache(10 * ENTRY_BYTES, notify=print), []
    with monkeypatch.context() as patch:
        for minute in range(20):
            patch.setattr(mask_cache, "time", mock.Mock(monotonic=lambda minute=minute: minute * BACKOFF_SECONDS))
            if cache.should_compile("slow"):
                tried_at.append(minute)
                mask = cache.acquire("slow")
                assert not cache.should_compile("slow"), "it is compiling already"
                cache.store("slow", TransientFailure(error="late"))
                cache.release(mask)
    assert tried_at == [0, 1, 2, 3, 5, 9, 17]
    assert cache.nbytes == ENTRY_BYTES + len("late")


def test_unenforced_keywords_are_logged_once(caplog):
    schema = {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    with deploy() as deployment:
        for _ in range(2):
            answers(deployment, [constrained("[]", json=schema)] * 5)
    assert ["uniqueItems" in message for message in caplog.messages] == [True]


def test_grammars_past_the_limits_are_dropped_and_come_back_when_needed(moody):
    policy = {"compile_function": moody, "driver_mask_bytes": 20_000, "worker_mask_bytes": 1}
    with deploy(policy=policy) as deployment:
        labels = ["evicted", *[f"filler{index}" for index in range(100)]]
        assert texts(deployment, choosing(*labels)) == labels
        assert texts(deployment, choosing("evicted", "filler98")) == ["evicted", "filler98"]
        stats = deployment.stats()
    assert (stats.grammars_compiled, stats.masks_shipped) == (102, 103)


def test_the_mask_cache_keeps_nothing_for_what_it_has_dropped():
    cache = MaskCache(10 * ENTRY_BYTES, notify=print)
    in_use = cache.acquire("in use")
    cache.store("in use", Compiled(b"grammar"))
    for index in range(10_000):
        mask = cache.acquire(str(index))
        if index % 2:
            cache.store(mask.key, Compiled(error="bad"))
        cache.release(mask)
        if not index % 2:
            assert cache.forget_if_unused(mask.key)
    assert len(cache) < 10
    assert cache.nbytes <= 10 * ENTRY_BYTES
    assert cache.acquire("in use") is in_use
