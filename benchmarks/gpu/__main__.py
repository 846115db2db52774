"""Checks every GPU kernel against its reference, then times the engine beside transformers and the roofline."""

import argparse
import multiprocessing
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.actors.engine.models.loader import Loader
from rayform.actors.engine.models.tensor_parallel import TensorParallel
from rayform.kernels.cuda import check
from rayform.kernels.cuda.backend import CudaKernels
from rayform.params.config import EngineConfig

from .contestants import time_rayform, time_transformers
from .roofline import Roofline
from .workloads import MODELS, TINY, Load, loads, save_without_weights


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--requests", type=int, default=1024, help="for each load")
    parser.add_argument("--only", choices=["kernels", "speed"])
    parser.add_argument("--rehearse", action="store_true", help="a tiny model on the CPU; its times mean nothing")
    options = parser.parse_args()
    if options.rehearse:
        device, dtypes, side = torch.device("cpu"), [torch.float32], 64
        shapes, own_loads = {"tiny": TINY}, loads(4, shrink=16)
    elif torch.cuda.is_available():
        device, dtypes, side = torch.device("cuda", 0), [torch.bfloat16, torch.float16, torch.float32], 8192
        shapes, own_loads = {name: MODELS[name] for name in options.models}, loads(options.requests)
        print(torch.cuda.get_device_name())
    else:
        parser.error("torch finds no GPU; TRITON_INTERPRET=1 and --rehearse try this command without one")
    print(", ".join(f"{package} {version(package)}" for package in ("torch", "triton", "transformers")), flush=True)

    passed = []
    if options.only != "speed":
        passed += [check_kernels(name, shape, device, dtype) for name, shape in shapes.items() for dtype in dtypes]
    if options.only != "kernels":
        roof = Roofline.measure(device, dtypes[0], side)
        torch.cuda.empty_cache()
        print(f"roofline: {roof.flops_per_second / 1e12:.0f} TFLOP/s, {roof.bytes_per_second / 1e12:.2f} TB/s")
        passed += [compare_speeds(name, shape, own_loads, roof, device, dtypes[0]) for name, shape in shapes.items()]
    print("passed" if all(passed) else "FAILED")
    return 0 if all(passed) else 1


def check_kernels(name: str, shape: dict[str, Any], device: torch.device, dtype: torch.dtype) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        save_without_weights(shape, folder)
        config = EngineConfig(model=folder)
        specs = Loader(config, Checkpoint(config), TensorParallel()).specs(dtype)
    errors: dict[str, float] = {}
    for case_name, case in check.cases_for(shape["hidden_size"], shape["vocab_size"], specs):
        errors[case_name] = max(check.error_of(case, CudaKernels(device, dtype)), errors.get(case_name, 0))
    wrong = [case for case, error in errors.items() if not error <= check.TOLERANCES[dtype]]
    report = ", ".join(f"{case} {error:.0e}{' WRONG' * (case in wrong)}" for case, error in errors.items())
    print(f"{name}, {dtype}: {report}", flush=True)
    return not wrong


def compare_speeds(
    name: str, shape: dict[str, Any], own_loads: list[Load], roof: Roofline, device: torch.device, dtype: torch.dtype
) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        save_without_weights(shape, Path(folder))
        ours, theirs = (run_alone(each, folder, own_loads, device, dtype) for each in (time_rayform, time_transformers))
    for index, load in enumerate(own_loads):
        floor, tokens = roof.seconds(shape, load), load.requests * load.answer
        print(f"{name}, {load.name}: {load.requests} requests, roofline {floor:.2f} s")
        for contestant, times in (("rayform", ours), ("transformers", theirs)):
            seconds = times[index] if times else None
            result = seconds and f"{seconds:7.2f} s {tokens / seconds:8.0f} tokens/s {seconds / floor:6.2f} x roofline"
            print(f"  {contestant:12} {result or 'failed'}", flush=True)
    return bool(ours and theirs)


def run_alone(contestant: Callable[..., list[float]], *arguments: Any) -> list[float] | None:
    """In a process of its own, which leaves the GPU empty for the next however it ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            return process.submit(contestant, *arguments).result()
        except ModuleNotFoundError as error:
            print(f"{error}; docs/gpus.md lists the wheels to bring to a machine with no network", file=sys.stderr)
        except Exception:
            traceback.print_exc()
    return None


if __name__ == "__main__":
    sys.exit(main())
