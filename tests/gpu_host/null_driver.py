"""Runs Python with torch's CUDA build and Triton's compiler on the driver of driver.c.

    python -m tests.gpu_host.null_driver -m pytest tests/gpu_host

It proves control flow and counts, never values or speed. The first call installs that torch in the user's cache.
"""

import os
import re
import runpy
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import numpy as np

COUNTERS = (
    *("launch", "triton", "blas", "sync", "event_sync", "pageable", "malloc", "host_alloc", "replay", "illegal"),
    *("memcpy", "nodes", "nccl", "busy", "idle", "free_at"),
)
SOURCE = Path(__file__).with_name("driver.c")
NVIDIA_FUNCTION = r"(?:__cuda|cu[A-Za-z]|nccl|nvshmem|nvrtc)\w*"


def counters():
    """A record that the driver keeps up to date, for this process and all that it has started."""
    return np.memmap(os.environ["NULL_COUNTS"], [(name, np.int64) for name in COUNTERS], shape=1)[0]


def counted(work):
    """What it asks of the device."""
    before = counters().item()
    work()
    return {name: after - earlier for name, earlier, after in zip(COUNTERS, before, counters().item(), strict=True)}


def install(folder, *requirements):
    """Install packages without their dependencies, unless the folder exists."""
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            output_of(sys.executable, "-m", "pip", "install", "--no-deps", f"--target={scratch}/new", *requirements)
            Path(scratch, "new").rename(folder)


def install_headers(packages, folder):
    """Return the headers of torch's own CUDA version. Triton's may be of another, with other structs and signatures."""
    cuda = runpy.run_path(str(packages / "torch/version.py"))["cuda"]
    install(folder, f"nvidia-cuda-runtime=={cuda}.*", f"nvidia-cuda-crt=={cuda}.*")
    return next(folder.rglob("cuda_runtime_api.h")).parent


def build_driver(packages, folder):
    headers = install_headers(packages, folder.with_name("headers"))
    torch_libraries = list((packages / "torch/lib").glob("*.so"))
    folder.mkdir(exist_ok=True)

    # NVIDIA's libraries only have to exist, since the driver is preloaded and has their functions.
    for name in set(re.findall(r"NEEDED +(lib(?:cu|nccl|nv)\S+)", output_of("objdump", "-p", *torch_libraries))):
        tag = "NVSHMEM" if "nvshmem" in name else name
        (folder / "versions").write_text(f"{tag} {{ global: nothing; }};")
        (folder / "empty.c").write_text("int nothing;")
        link(folder / name, f"-Wl,--version-script={folder / 'versions'}", folder / "empty.c")

    # Every other function that torch or Triton may call returns success, unless the driver has its own.
    wanted = set(re.findall(rf" U ({NVIDIA_FUNCTION})", output_of("nm", "-D", "--undefined-only", *torch_libraries)))
    for name in re.findall(r"CUDAAPI (cu\w+)", (headers / "cuda.h").read_text()):
        wanted |= {name, f"{name}_v2"}
    (folder / "rest.c").write_text("".join(f"__attribute__((weak)) int {name}() {{ return 0; }}\n" for name in wanted))
    link(folder / "libcuda.so.1", "-O1", f"-I{headers}", SOURCE, folder / "rest.c", "-ldl")
    (folder / "libcuda.so").unlink(missing_ok=True)
    (folder / "libcuda.so").symlink_to("libcuda.so.1")


def link(library, *arguments):
    output_of("gcc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-o", library, *arguments)


def output_of(*command):
    return subprocess.check_output(command, text=True)


def main(arguments):
    release = version("torch").partition("+")[0]
    home = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "rayform", f"null-driver-{release}")
    packages, libraries = home / "packages", home / "lib"
    home.mkdir(parents=True, exist_ok=True)
    install(packages, f"torch==={release}")  # Three equals signs rule out a local version, such as +cpu.
    built = libraries / "libcuda.so"
    if not built.exists() or built.stat().st_mtime < SOURCE.stat().st_mtime:
        build_driver(packages, libraries)
    with tempfile.NamedTemporaryFile() as counts:
        counts.truncate(8 * len(COUNTERS))
        variables = {
            "NULL_COUNTS": counts.name,
            "PYTHONPATH": os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")])),
            "LD_PRELOAD": str(libraries / "libcuda.so.1"),
            "LD_LIBRARY_PATH": str(libraries),
            "TRITON_LIBCUDA_PATH": str(libraries),
            "TRITON_CACHE_DIR": str(home / "triton"),  # What is timed here must never choose a real GPU's tiles.
            "TRITON_INTERPRET": "0",
        }
        return subprocess.call([sys.executable, *arguments], env=os.environ | variables)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
