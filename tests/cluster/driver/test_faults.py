"""Workers that die, break or cannot start."""

import functools
import os
import signal

import pytest
import ray

from rayform.params.errors import InputError, RunError
from rayform.sampling_params import RequestOutputKind
from tests.cluster.support import answers, ask, deploy, prompts, rows, tell_seed, texts
from tests.support.clusters import is_running, live_actors, wait_for
from tests.support.stub import Stub

pytestmark = pytest.mark.usefixtures("private_ray")


def fail(error, engine):
    raise error


def fail_once_marked(marker, engine):
    if marker.exists():
        raise MemoryError("no room for the cache")


def assert_nothing_is_left():
    wait_for(lambda: not live_actors("Worker") and not live_actors("Driver"))
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}


def test_the_requests_of_a_dead_worker_run_again_with_the_same_seeds(tmp_path):
    requests = rows(24, structured_outputs={"regex": ".+"})
    with deploy(Stub(answer=tell_seed)) as deployment:
        undisturbed = texts(deployment, requests)
    stub = Stub(0.02, tell_seed, kill_once=("Is 9 ", tmp_path / "died"))
    with deploy(stub, replicas=2, cpus_per_replica=1) as deployment:
        pids = {replica.pid for replica in deployment.stats().replicas}
        assert texts(deployment, requests) == undisturbed
        assert 0 < deployment.stats().retried_requests <= 12
        wait_for(lambda: len(deployment.stats().replicas) == 2)
        assert len(pids & {replica.pid for replica in deployment.stats().replicas}) == 1


@pytest.mark.parametrize(("poison", "cause", "replicas"), [("!kill", "died", 1), ("!raise", "MemoryError: the", 2)])
def test_a_row_that_keeps_killing_its_worker_fails_alone(poison, cause, replicas):
    requests = rows(100)
    requests[37] = ask(poison)
    with deploy(replicas=replicas) as deployment:
        samples = answers(deployment, requests)
    killer = samples.pop(37)
    assert killer.finish_reason == "error"
    assert cause in killer.error
    assert [sample.text for sample in samples] == prompts(requests[:37] + requests[38:])


def test_a_row_that_stalls_its_worker_fails_alone():
    with deploy(policy={"hang_seconds": 3}) as deployment:
        stalled, neighbour = answers(deployment, [ask("!stall"), ask("fine")])
    assert "a step has not ended in 3 seconds" in stalled.error
    assert neighbour.text == "fine"


def test_a_frozen_worker_is_replaced_and_an_idle_one_is_not():
    with deploy(policy={"hang_seconds": 3}, replicas=2, cpus_per_replica=1) as deployment:
        frozen, idle = (replica.pid for replica in deployment.stats().replicas)
        os.kill(frozen, signal.SIGSTOP)
        try:
            wait_for(lambda: {replica.pid for replica in deployment.stats().replicas} - {frozen, idle})
            assert idle in {replica.pid for replica in deployment.stats().replicas}
            assert texts(deployment, rows(8)) == prompts(rows(8))
        finally:
            if is_running(frozen):
                os.kill(frozen, signal.SIGKILL)


def test_an_engine_that_breaks_on_every_row_ends_the_run():
    with deploy() as deployment, pytest.raises(RuntimeError, match="fails on every request: MemoryError"):
        list(deployment.client.run([ask("!raise")] * 8))


def test_a_broken_stream_starts_again_unless_it_is_of_deltas():
    text = "x" * 100
    requests = [ask(text, stream=True, output_kind=RequestOutputKind.DELTA), ask(text, stream=True)]
    with deploy(Stub(0.02)) as deployment:
        outputs = deployment.client.run(requests)
        next(outputs)
        os.kill(deployment.stats().replicas[0].pid, signal.SIGKILL)
        last = {output.request_id: output.outputs[0] for output in outputs}
    assert "in mid-stream" in last["0"].error
    assert (last["1"].text, last["1"].valid) == (text, True)


@pytest.mark.parametrize(
    ("on_start", "kind", "message"),
    [
        (functools.partial(fail, MemoryError("no room\nfor it")), RunError, "MemoryError: no room for it"),
        (functools.partial(fail, ValueError("dtype is wrong")), InputError, "dtype is wrong"),
        (lambda engine: os._exit(1), RunError, "its process or node died"),
    ],
)
def test_a_replica_that_cannot_start_gives_its_cause_in_one_line(on_start, kind, message):
    with pytest.raises(kind) as caught:
        deploy(Stub(on_start=on_start), replicas=2, cpus_per_replica=1)
    assert type(caught.value) is kind
    assert str(caught.value) == (message if kind is InputError else f"a replica cannot start: {message}")
    assert_nothing_is_left()


def test_a_run_ends_if_no_replica_can_start_and_the_next_one_tries_again(tmp_path):
    marker = tmp_path / "broken"
    marker.touch()
    with deploy(Stub(on_start=functools.partial(fail_once_marked, marker)), replicas=(0, 1)) as deployment:
        with pytest.raises(RuntimeError, match="no room for the cache"):
            next(deployment.client.run(rows(8)))
        marker.unlink()
        assert texts(deployment, rows(8)) == prompts(rows(8))
        marker.touch()
        with pytest.raises(RuntimeError, match="no room for the cache"):
            next(deployment.client.run([ask("!kill")]))


def test_a_dead_driver_is_an_error_and_takes_its_workers_along():
    with deploy() as deployment:
        outputs = deployment.client.run([ask("quick"), ask("!hang")])
        next(outputs)
        worker = deployment.stats().replicas[0].pid
        [driver] = wait_for(lambda: len(pids := live_actors("Driver")) == 1 and pids)
        os.kill(driver, signal.SIGKILL)
        with pytest.raises(RuntimeError, match="driver has died"):
            next(outputs)
        wait_for(lambda: not is_running(worker))
    assert_nothing_is_left()


def sum_over_ranks(engine):
    """As `on_start`: each answer is the sum of the ranks' numbers, from a real collective."""
    import torch
    import torch.distributed as dist

    def total(*_):
        value = torch.tensor([dist.get_rank() + 1])
        dist.all_reduce(value)
        return str(value.item())

    def follow():
        while True:
            total()

    engine.stub.answer, engine.follow = total, follow


def test_the_ranks_of_a_replica_work_together_and_are_replaced_together():
    with deploy(Stub(0.02, on_start=sum_over_ranks), tensor_parallel_size=2) as deployment:
        ranks = wait_for(lambda: len(pids := live_actors("Worker")) == 2 and set(pids))
        outputs = deployment.client.run(rows(100))
        first = next(outputs)
        os.kill((ranks - {deployment.stats().replicas[0].pid}).pop(), signal.SIGKILL)
        assert [output.outputs[0].text for output in (first, *outputs)] == ["3"] * 100
        assert deployment.stats().retried_requests > 0
        wait_for(lambda: not any(map(is_running, ranks)))
