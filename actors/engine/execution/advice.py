"""Diagnoses why a GPU cannot be used or runs slower than it could, and words the remedy for the user."""

import importlib.util
import logging
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

fallbacks = logging.getLogger("rayform.fallbacks")
"""The logger for slow paths. Workers keep its messages for `LLM.stats()` and a job's summary, at any log level."""
fallbacks.setLevel(logging.WARNING)

DRIVER_FILE = Path("/proc/driver/nvidia/version")
LEAST_DRIVERS = {12: 525, 13: 580}
"""The oldest NVIDIA driver for each major CUDA version. A driver runs every minor version of its major one."""
CUDA_12_WHEELS = "https://download.pytorch.org/whl/cu126"


def why_no_gpu() -> str:
    """Return a message that explains why torch finds no GPU. `torch.cuda.is_available` only warns, and only once."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} on this worker is built without CUDA; install a CUDA build of torch"
    try:
        torch.cuda.init()
        cause = "no device is visible"
    except RuntimeError as error:
        cause = " ".join(str(error).split())
    if found := re.search(r"too old \(found version (\d+)\)", cause):
        return _old_driver(int(found[1]), torch.version.cuda)
    return f"torch finds no GPU on this worker: {cause}"


def _old_driver(supported: int, needed: str) -> str:
    major, minor = supported // 1000, supported % 1000 // 10
    release = re.search(r"\d{3}\.[\d.]+", DRIVER_FILE.read_text()) if DRIVER_FILE.exists() else None
    least = LEAST_DRIVERS.get(int(needed.partition(".")[0]))
    remedy = f"update the driver to {least} or later" if least else "update the driver"
    if major == 12:
        wanted = f"torch=={torch.__version__.partition('+')[0]}+cu126"
        remedy += f", or install torch's build for CUDA 12: pip install {wanted} --extra-index-url {CUDA_12_WHEELS}"
    return (
        f"this worker's NVIDIA driver{f' {release[0]}' if release else ''} supports CUDA {major}.{minor}, "
        f"and torch {torch.__version__} needs CUDA {needed}; {remedy}"
    )


def remedy_for_kernels() -> str:
    """Return advice for when the GPU kernels fail. Triton needs a C compiler and Python's headers."""
    if not importlib.util.find_spec("triton"):
        return "install Triton on the workers: pip install triton"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "install a C compiler in the workers' image (apt-get install gcc libc6-dev), or set CC to one"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return f"install Python's headers in the workers' image: apt-get install python3.{sys.version_info.minor}-dev"
    return "`python -m benchmarks.gpu --only kernels` shows each kernel's error on this GPU"
