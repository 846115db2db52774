"""Clusters that rayform joins: with no CPU to spare, with nodes that come and die, and with an autoscaler."""

import itertools
import os
import urllib.request
from contextlib import suppress
from urllib.error import URLError

import pytest
import ray

from tests.cluster.support import ask, deploy, in_order, inspect, prompts, rows, tell_seed, tell_state, texts
from tests.support.clusters import add_node, autoscaling_cluster, fixed_cluster, wait_for
from tests.support.stub import Stub

pytestmark = pytest.mark.slow


def live_nodes():
    return [node for node in ray.nodes() if node["Alive"]]


def metrics():
    url = f"http://127.0.0.1:{live_nodes()[0]['MetricsExportPort']}/metrics"
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"})
    lines = []
    with suppress(URLError), urllib.request.urlopen(request) as response:  # Ray's agent may have yet to listen.
        lines = [line for line in response.read().decode().splitlines() if line.startswith("ray_rayform_")]
    return {line.partition("{")[0]: float(line.rpartition(" ")[2]) for line in lines}


class TestOneNode:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def cluster(cls):
        with fixed_cluster(cpus=2, gpus=2, _system_config={"metrics_report_interval_ms": 1000}):
            yield

    def test_the_counters_are_ray_metrics(self):
        with deploy(device="cpu") as deployment:
            texts(deployment, [ask("four")] * 10)
            wanted = {"ray_rayform_prompt_tokens_total": 40, "ray_rayform_replicas": 1, "ray_rayform_backlog": 0}
            wait_for(lambda: wanted.items() <= metrics().items())

    def test_tasks_run_beside_replicas_that_use_every_cpu_and_the_cluster_outlives_them(self):
        task = ray.remote(num_cpus=1)(lambda: "ran")
        with deploy(device="cpu", replicas=2, cpus_per_replica=1) as deployment:
            assert ray.get(task.remote(), timeout=120) == "ran"
            assert texts(deployment, rows(8)) == prompts(rows(8))
        wait_for(lambda: ray.available_resources().get("CPU") == 2)

    def test_each_replica_sees_its_own_gpu(self):
        with deploy(Stub(on_start=tell_state), replicas=2) as deployment:
            assert inspect(deployment, "engine.config.device") == "cuda"
            question = ask("?__import__('os').environ['CUDA_VISIBLE_DEVICES']")
            assert sorted(texts(deployment, [question] * 2)) == ["0", "1"]

    def test_more_gpus_than_the_cluster_has_are_refused(self):
        with pytest.raises(ValueError, match="has 2 GPU"):
            deploy(tensor_parallel_size=4)


def test_a_late_node_takes_rows_and_those_of_a_dead_node_run_elsewhere():
    with fixed_cluster(cpus=2, gpus=1) as cluster:
        requests = rows(400)
        with deploy(Stub(answer=tell_seed)) as deployment:
            undisturbed = texts(deployment, requests)
        policy = {"grow_seconds": 1, "straggler_seconds": 1}
        # The first two nodes are slow, so that rows are left when one dies. The third finishes the job.
        with deploy(Stub(0.5, tell_seed, on_start=hurry_if_told), policy, replicas=(1, 2)) as deployment:
            outputs = deployment.client.run(requests)
            early = [next(outputs)]
            wait_for(lambda: "PENDING" in {group["state"] for group in ray.util.placement_group_table().values()})
            doomed = add_node(cluster, cpus=2, gpus=1)
            wait_for(
                lambda: [
                    each for each in deployment.stats().replicas if each.node_id == doomed.node_id and each.requests
                ]
            )
            cluster.remove_node(doomed, allow_graceful=False)
            add_node(cluster, cpus=2, gpus=1, resources={"fast": 1})
            assert [sample.text for sample in in_order([*early, *outputs], 400)] == undisturbed
            assert doomed.node_id not in {replica.node_id for replica in deployment.stats().replicas}


def hurry_if_told(engine):
    if "fast" in ray.cluster_resources():
        engine.stub.seconds = 0


def test_the_autoscaler_adds_nodes_for_the_backlog_and_takes_them_away_after_it():
    with autoscaling_cluster(max_workers=2, cpus=1, gpus=1, idle_seconds=2) as addresses:
        ray.init(address=addresses["RAY_ADDRESS"])
        with deploy(Stub(0.01), {"shrink_seconds": 1}, replicas=(0, 2), device="cuda") as deployment:
            assert len(live_nodes()) == 1
            endless = (ask("yes", structured_outputs={"choice": ["yes", "no"]}) for _ in itertools.count())
            for output in deployment.client.run(endless):
                assert output.outputs[0].parsed == "yes"
                if len({replica.node_id for replica in deployment.stats().replicas if replica.requests}) == 2:
                    break
            assert len(live_nodes()) == 3
            wait_for(lambda: len(live_nodes()) == 1)
        with pytest.raises(ValueError, match=r"autoscaler has no further node.*4 GPU.*each"):
            deploy(policy={"placement_seconds": 2}, device="cuda", tensor_parallel_size=4)
