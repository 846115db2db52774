"""The interpreter accepts much that the compiler does not."""

import functools
import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.quiet import ROOT

pytest.importorskip("triton")

from .compile_only import GPUS

pytestmark = pytest.mark.slow

EVERY_KERNEL, LARGEST = ("qwen3", "families", "large_heads"), ("largest_tiles", "large_heads")
GROUPS = {
    75: LARGEST,
    80: (*EVERY_KERNEL, "quantized"),
    89: (*LARGEST, "quantized"),
    90: (*EVERY_KERNEL, "quantized"),
    120: LARGEST,
}


@functools.cache
def compiled(capability):
    """Return the facts of each binary in this GPU's groups. One process compiles them all."""
    groups = GROUPS[capability]
    command = [sys.executable, "-m", "tests.kernels.cuda.compile_only", str(capability), *groups]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    binaries = [json.loads(line) for line in done.stdout.splitlines()]
    assert {binary["group"] for binary in binaries} == set(groups)
    for binary in binaries:
        assert binary["shared"] <= GPUS[capability].shared_bytes, binary
        if capability >= 80 and binary["name"] in ("attend", "multiply", "score_experts"):
            assert binary["matrix_unit"] and binary["prefetches"], binary
    return binaries


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_those_of_qwen3_do_not_spill(capability):
    binaries = [binary for binary in compiled(capability) if binary["group"] in EVERY_KERNEL]

    modules = [path for path in (ROOT / "kernels/cuda").glob("*.py") if path.name != "quantized.py"]
    source = "".join(path.read_text() for path in modules)
    assert {binary["name"] for binary in binaries} == set(re.findall(r"@jit\ndef ([a-z]\w+)\([^)]*\) -> None", source))
    for binary in binaries:
        assert binary["spilled"] <= (0 if binary["group"] == "qwen3" else 16), binary


@pytest.mark.parametrize("capability", [75, 89, 120])
def test_the_largest_tiles_fit_in_the_smaller_gpus(capability):
    compiled(capability)


@pytest.mark.parametrize("capability", [80, 89, 90])
def test_the_quantized_kernels_compile_for_the_matrix_unit_without_spills(capability):
    binaries = [binary for binary in compiled(capability) if binary["group"] == "quantized"]
    names = {"multiply_quantized", "add_parts", "expand", *(["round_to_fp8"] if capability >= 89 else [])}
    assert {binary["name"] for binary in binaries} == names
    for binary in binaries:
        assert not binary["spilled"], binary
        assert binary["name"] != "multiply_quantized" or (binary["matrix_unit"] and binary["prefetches"]), binary
