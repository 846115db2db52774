"""The cluster files, read by the code in Ray that reads them."""

import re
import tomllib

import yaml
from packaging.requirements import Requirement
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


def pins(path):
    return dict(line.split("==") for line in path.read_text().splitlines() if "==" in line and line[0] != "#")


def test_the_pins_are_versions_that_the_package_allows_and_tests():
    pinned = pins(ROOT / "cluster/deploy/constraints.txt")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for requirement in map(Requirement, project["dependencies"]):
        assert pinned[requirement.name] in requirement.specifier
    assert {name: pins(ROOT / "constraints.txt")[name] for name in ("torch", "triton")}.items() <= pinned.items()
    wheel = f"rayform-{project['version']}-py3-none-any.whl"
    for name in ("ray-up.yaml", "Dockerfile"):
        text = (ROOT / "cluster/deploy" / name).read_text()
        assert re.search(rf"pip install .*--constraint \S+constraints.txt \S+/{wheel}", text)
        assert re.findall(r"rayproject/ray:(\S+)", text) == [f"{pinned['ray']}-py311-cu130"]
    assert read("kuberay-job.yaml")["spec"]["rayClusterSpec"]["rayVersion"] == pinned["ray"]


def test_both_clusters_have_a_token_and_ray_up_a_machine_image_and_enough_open_files():
    assert read("kuberay-job.yaml")["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    config = read("ray-up.yaml")
    assert config["auth_mode"] == "token"
    assert all("ImageId" in kind["node_config"] for kind in config["available_node_types"].values())
    assert "--ulimit nofile=65536:65536" in config["docker"]["run_options"]
    for node in ("head", "worker"):
        assert config[f"{node}_start_ray_commands"][-1].startswith("ulimit -n 65536; ray start")
