"""The interpreter accepts much that the compiler does not."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.quiet import ROOT

pytest.importorskip("triton")

from .compile_only import GPUS


def compiled(capability, *groups):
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
    binaries = compiled(capability, "qwen3", "families", "large_heads")

    modules = [path for path in (ROOT / "kernels/cuda").glob("*.py") if path.name != "quantized.py"]
    source = "".join(path.read_text() for path in modules)
    assert {binary["name"] for binary in binaries} == set(re.findall(r"@jit\ndef ([a-z]\w+)\([^)]*\) -> None", source))
    for binary in binaries:
        assert binary["spilled"] <= (0 if binary["group"] == "qwen3" else 16), binary


@pytest.mark.parametrize("capability", [75, 89, 120])
def test_the_largest_tiles_fit_in_the_smaller_gpus(capability):
    compiled(capability, "largest_tiles", "large_heads")
