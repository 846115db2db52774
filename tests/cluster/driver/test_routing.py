"""Which replica gets which request, and how many replicas there are."""

import functools
import os
from collections import Counter, defaultdict

import pytest

from rayform.cluster.driver.policy import Policy
from rayform.cluster.driver.scaling import Scaler
from rayform.params.config import EngineConfig
from tests.cluster.support import answers, ask, deploy, prompts, rows, texts
from tests.support.clusters import is_running, wait_for
from tests.support.stub import Stub

INSTRUCTIONS = "Answer the question about this document. " * 3


def tell_pid(request, seed, sample):
    return str(os.getpid())


def stall_the_first(marker, engine):
    try:
        marker.touch(exist_ok=False)
    except FileExistsError:
        return
    engine.stub.seconds = 3600


def about(document, question):
    return ask(f"{INSTRUCTIONS}{f'Document {document}. ' * 30} Question {question}?")


@pytest.fixture(scope="module")
def pair(private_ray):
    with deploy(Stub(answer=tell_pid), replicas=2) as deployment:
        yield deployment


def test_a_small_job_with_one_prompt_spreads_evenly(pair):
    assert list(Counter(texts(pair, [about(0, 0)] * 64)).values()) == [32, 32]


def test_sharers_of_a_prefix_go_to_one_replica_and_return_to_it(pair):
    homes = defaultdict(set)
    for documents in (range(1, 9), range(8, 0, -1)):
        asked = [(document, question) for question in range(4) for document in documents]
        for (document, _), pid in zip(asked, texts(pair, [about(*each) for each in asked]), strict=True):
            homes[document].add(pid)
    assert [len(pids) for pids in homes.values()] == [1] * 8


def test_sharers_of_a_prefix_reach_the_engine_together(private_ray):
    with deploy() as deployment:
        requests = [about(document, question) for question in range(3) for document in range(3)]
        assert [int(output.request_id) for output in deployment.client.run(requests)] == [0, 3, 6, 1, 4, 7, 2, 5, 8]


def test_a_slow_replica_does_not_hold_up_the_end(private_ray, tmp_path):
    stub = Stub(on_start=functools.partial(stall_the_first, tmp_path / "first"))
    with deploy(stub, {"straggler_seconds": 0.5}, replicas=2) as deployment:
        assert texts(deployment, rows(64)) == prompts(rows(64))
        stats = deployment.stats()
    assert (sorted(replica.requests for replica in stats.replicas), stats.retried_requests) == ([0, 64], 0)


def test_replicas_come_with_the_backlog_and_go_without_it(private_ray):
    policy = {"shrink_seconds": 2, "straggler_seconds": 1}
    with deploy(Stub(0.02, tell_pid), policy, replicas=(0, 2), max_num_seqs=4) as deployment:
        assert deployment.stats().replicas == []
        pids = set()
        for output in deployment.client.run(ask(str(index)) for index in range(10**6)):
            pids.add(int(output.outputs[0].text))
            if len(pids) == 2:
                break
        wait_for(lambda: not any(map(is_running, pids)))
        assert deployment.stats().replicas == []
        assert deployment.stats().prompt_tokens > 0, "the counts of replicas that have gone still count"
        assert answers(deployment, rows(1))[0].valid


def test_the_target_follows_the_backlog():
    scaler = Scaler(EngineConfig(model="m", replicas=(1, 8), max_num_seqs=100), Policy())

    def target(now, backlog, waited, replicas, ready=None):
        return scaler.target(1000 + now, backlog, 1000 + now - waited, replicas, replicas if ready is None else ready)

    assert target(0, backlog=0, waited=0, replicas=1) == 1
    assert target(10, backlog=5, waited=60, replicas=1) == 1, "a few slow requests gain nothing from more"
    assert target(11, backlog=90, waited=6, replicas=1) == 2
    assert target(12, backlog=90, waited=7, replicas=2, ready=1) == 2, "one is still starting"
    assert target(20, backlog=90, waited=15, replicas=2) == 4
    assert target(21, backlog=10**6, waited=0, replicas=4) == 8
    assert target(50, backlog=250, waited=0, replicas=8) == 8, "it shrinks only after a while"
    assert target(52, backlog=0, waited=0, replicas=8) == 3
    assert target(90, backlog=0, waited=0, replicas=3) == 1
