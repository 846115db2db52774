"""Runs of requests against a healthy deployment."""

import gc
import itertools
import logging
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest
import ray

from rayform import SamplingParams
from rayform.params.requests import ChatPrompt, Request, TextPrompt, TokensPrompt
from rayform.sampling_params import RequestOutputKind
from tests.cluster.support import (
    answers,
    ask,
    constrained,
    deploy,
    inspect,
    prompts,
    rows,
    tell_seed,
    tell_state,
    texts,
)
from tests.support.clusters import is_running, live_actors, wait_for
from tests.support.stub import Stub

pytestmark = pytest.mark.usefixtures("private_ray")


@pytest.fixture(scope="module")
def deployment(private_ray):
    with deploy(Stub(on_start=tell_state), max_num_seqs=16, cpus_per_replica=3) as deployment:
        yield deployment


def held_by_engine(deployment):
    return int(inspect(deployment, "len(engine.requests)")) - 1


def test_every_request_is_answered_once(deployment):
    requests = rows(3000)
    assert texts(deployment, requests) == prompts(requests)


def test_no_requests_give_no_outputs(deployment):
    assert list(deployment.client.run([])) == []


def test_requests_are_read_a_bounded_number_ahead(deployment):
    counter = itertools.count()
    outputs = deployment.client.run(ask(str(index)) for index in counter)
    assert len(list(itertools.islice(outputs, 2000))) == 2000
    outputs.close()
    assert next(counter) <= 2000 + 1024


def test_an_engine_holds_twice_its_batch(deployment):
    held = [int(text) for text in texts(deployment, [ask("?len(engine.requests)")] * 500)]
    assert 16 < max(held) <= 32


def test_closing_a_run_frees_its_requests(deployment):
    outputs = deployment.client.run([ask("quick"), *[ask("!hang")] * 600])
    assert next(outputs).outputs[0].text == "quick"
    outputs.close()
    wait_for(lambda: held_by_engine(deployment) == 0)


class Reader:
    def start(self, client):
        self.outputs = client.run([ask("quick"), ask("unread" * 9, stream=True), ask("!hang")])
        next(self.outputs)
        return os.getpid()

    def finish_stream(self):
        return next(output for output in self.outputs if output.finished and output.request_id == "1").outputs[0].text


def open_runs(deployment):
    return ray.get(deployment.client._driver.__ray_call__.remote(lambda driver: len(driver._runs)))


def test_a_killed_client_loses_its_run_and_a_stopped_one_keeps_it(deployment):
    _, stopped = readers = [ray.remote(Reader).options(num_cpus=0).remote() for _ in range(2)]
    killed_pid, stopped_pid = ray.get([reader.start.remote(deployment.client) for reader in readers])
    wait_for(lambda: held_by_engine(deployment) == 2)
    os.kill(stopped_pid, signal.SIGSTOP)
    try:
        os.kill(killed_pid, signal.SIGKILL)
        wait_for(lambda: held_by_engine(deployment) == 1, seconds=60)
        wait_for(lambda: open_runs(deployment) == 1, seconds=60)
    finally:
        os.kill(stopped_pid, signal.SIGCONT)
    assert ray.get(stopped.finish_stream.remote()) == "unread" * 9
    ray.kill(stopped)
    wait_for(lambda: open_runs(deployment) == held_by_engine(deployment) == 0, seconds=60)


def test_an_error_in_the_source_of_requests_frees_them(deployment):
    def source():
        yield from [ask("!hang")] * 512
        raise KeyError("no more")

    with pytest.raises(KeyError):
        list(deployment.client.run(source()))
    wait_for(lambda: held_by_engine(deployment) == 0)


def test_a_request_that_cannot_travel_fails_alone(deployment):
    lock = threading.Lock()
    changed = SamplingParams(n=2)
    changed.top_p = 7
    requests = [
        ask("lone \ud800 surrogate"),
        Request(ChatPrompt([{"role": "user", "content": object()}])),
        Request(TokensPrompt([2**70])),
        ask("processor", logits_processors=[lambda ids, logits: lock]),
        constrained(json={"const": {1, 2}}),
        Request(TextPrompt("changed"), changed),
        Request(TextPrompt("salt"), salt="pepper"),
        ask("fine"),
    ]
    *failed, fine = answers(deployment, requests)
    causes = ["surrogate", "object", "ints", "pickle", "JSON", "top_p", "int"]
    assert [(sample.finish_reason, sample.valid) for sample in failed] == [("error", False)] * len(causes)
    assert [cause in sample.error for cause, sample in zip(causes, failed, strict=True)] == [True] * len(causes)
    assert fine.text == "fine"


def test_a_failed_request_has_all_its_samples(deployment):
    requests = [ask("\ud800", n=3), ask("", n=3, structured_outputs={"regex": "("})]
    assert [[s.index for s in output.outputs] for output in deployment.client.run(requests)] == [[0, 1, 2]] * 2


def test_params_arrive_whole_and_the_callers_are_untouched(deployment):
    params = SamplingParams(seed=2**64 - 1, logit_bias={3: -float("inf")}, stop="x", max_tokens=None, top_k=5)
    question = "?[entry[0].params for entry in engine.requests.values()][0]"
    assert texts(deployment, [Request(TextPrompt(question), params)]) == [str(params)]
    params = SamplingParams(structured_outputs={"choice": ["a"]}, logits_processors=[max])
    before = params.clone()
    texts(deployment, [Request(TextPrompt("a"), params)])
    assert params == before


def test_each_request_gets_its_own_logits_processors(deployment):
    calls = []
    params = SamplingParams(logits_processors=[lambda: calls.append(0) or len(calls)])
    question = "?len({id(request.params.logits_processors[0]) for request, _, _ in engine.requests.values()})"
    assert max(texts(deployment, [Request(TextPrompt(question), params)] * 4)) == "4"


def test_a_stream_arrives_in_order(deployment):
    deltas = deployment.client.run([ask("streamed", stream=True, output_kind=RequestOutputKind.DELTA)])
    assert [(output.outputs[0].text, output.finished) for output in deltas] == [(c, c == "d") for c in "streamed"]


def test_threads_and_tasks_share_a_client(deployment):
    batches = [[ask(f"{thread} {index}") for index in range(200)] for thread in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda batch: texts(deployment, batch), batches)) == list(map(prompts, batches))
    task = ray.remote(lambda client: [output.outputs[0].text for output in client.run([ask("afar")])])
    assert ray.get(task.remote(deployment.client)) == ["afar"]


def test_stats_count_tokens_and_requests(deployment):
    before = deployment.stats()
    texts(deployment, [ask("four", n=2)] * 10)
    after = deployment.stats()
    assert (after.prompt_tokens - before.prompt_tokens, after.generated_tokens - before.generated_tokens) == (40, 80)
    assert after.replicas[0].requests - before.replicas[0].requests == 10
    assert after.replicas[0].pid == int(inspect(deployment, "__import__('os').getpid()"))
    assert after.replicas[0].node_id == ray.get_runtime_context().get_node_id()


def test_ray_neither_limits_nor_starves_the_engine(deployment):
    assert inspect(deployment, "__import__('os').environ['OMP_NUM_THREADS']") == "3"
    assert inspect(deployment, "__import__('os').environ['GOMP_SPINCOUNT']") == os.environ["GOMP_SPINCOUNT"]
    assert inspect(deployment, "__import__('os').nice(0)") == str(os.nice(0))
    assert inspect(deployment, "engine.config.device") == "cpu"


def test_an_engines_warning_is_logged_by_the_caller(deployment, caplog):
    inspect(deployment, "__import__('logging').getLogger('rayform.kernels').warning('slow %s', 'path')")
    wait_for(lambda: ("rayform", logging.WARNING, "slow path") in caplog.record_tuples)


def test_seeds_differ_by_request_and_follow_from_the_engine_seed():
    def seeds(seed):
        with deploy(Stub(answer=tell_seed), seed=seed) as deployment:
            return texts(deployment, [ask("")] * 50) + texts(deployment, [ask("")] * 50)

    first = seeds(1)
    assert len(set(first)) == 100
    assert seeds(1) == first
    assert not set(first) & set(seeds(None))


def test_shutdown_ends_runs_and_processes_and_spares_other_deployments(deployment):
    def all_actors():
        return {pid for name in ("Driver", "Worker", "Compiler") for pid in live_actors(name)}

    earlier = all_actors()  # Those of the test before may not have ended yet.
    other = deploy()
    texts(other, [constrained(choice=["a"])])
    actors = all_actors() - earlier
    assert len(actors) == 3
    outputs = other.client.run([ask("quick"), ask("!hang")])
    next(outputs)
    other.shutdown()
    other.shutdown()
    for call in (lambda: next(outputs), other.stats, lambda: texts(other, rows(1))):
        with pytest.raises(RuntimeError, match="shut down"):
            call()
    wait_for(lambda: not any(map(is_running, actors)))
    assert texts(deployment, [ask("still here")]) == ["still here"]


def test_a_deployment_lasts_as_long_as_its_client():
    client = deploy().client
    gc.collect()
    pid = client.stats().replicas[0].pid
    assert next(client.run([ask("alive")])).outputs[0].text == "alive"
    del client
    wait_for(lambda: not is_running(pid))


def engine_requests(deployment):
    return sum(replica.requests for replica in deployment.stats().replicas)


def test_equal_greedy_requests_run_once_together_or_far_apart(deployment):
    requests = [ask(f"duplicate {number % 3}", temperature=0, seed=number) for number in range(3000)]
    requests[-1].salt = 7
    ran, shared = engine_requests(deployment), deployment.stats().deduplicated_requests
    for _ in range(2):
        assert texts(deployment, requests) == prompts(requests)
    assert engine_requests(deployment) - ran == 3
    assert deployment.stats().deduplicated_requests - shared == 5997


@pytest.mark.parametrize(
    "make",
    [
        lambda _: ask("sampled", seed=1),
        lambda _: ask("streamed", stream=True, temperature=0, output_kind=RequestOutputKind.FINAL_ONLY),
        lambda _: ask("processed", temperature=0, logits_processors=[max]),
        lambda _: ask("!fail", temperature=0),
        lambda number: ask("other params", temperature=0, max_tokens=number + 1),
        lambda number: Request(TextPrompt("other image", images=[bytes(number)]), SamplingParams(temperature=0)),
    ],
)
def test_other_requests_are_never_merged(deployment, make):
    ran = engine_requests(deployment)
    answers(deployment, list(map(make, range(4))))
    assert engine_requests(deployment) - ran == 4


def test_an_output_omits_its_prompt_only_for_the_request_that_asks(deployment):
    whole = ask("the same prompt", temperature=0)
    requests = [msgspec.structs.replace(whole, omits_prompt=True), whole] * 2
    outputs = sorted(deployment.client.run(requests), key=lambda output: output.request_id)
    found = [(each.prompt, bytes(each.prompt_token_ids), each.num_prompt_tokens) for each in outputs]
    assert found == [(None, b"", 15), ("the same prompt", b"the same prompt", 15)] * 2
