"""The cluster files, read by the code in Ray that reads them."""

import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support.quiet import ROOT


def read(name):
    return yaml.safe_load((ROOT / "cluster/deploy" / name).read_text())


def assert_cpu_head_and_gpu_workers(config):
    validate_config(config)
    head, workers = (config["available_node_types"][name] for name in (config["head_node_type"], "gpu"))
    assert (head["resources"]["CPU"], head["resources"].get("GPU", 0)) == (0, 0)
    assert (workers["resources"]["GPU"], workers["min_workers"], workers["max_workers"]) == (1, 0, 8)


def test_the_ray_up_file():
    assert_cpu_head_and_gpu_workers(prepare_config(read("ray-up.yaml")))


def test_the_kuberay_job():
    cluster = {"metadata": {"name": "rayform", "namespace": "default"}}
    cluster["spec"] = read("kuberay-job.yaml")["spec"]["rayClusterSpec"]
    assert_cpu_head_and_gpu_workers(_derive_autoscaling_config_from_ray_cr(cluster))
