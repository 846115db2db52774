"""The interpreter accepts much that the compiler does not."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.support.quiet import ROOT

pytest.importorskip("triton")

# sm_86 and sm_89 have less shared memory than sm_80, and run the same code.
SHARED_BYTES = {80: 99 * 1024, 90: 227 * 1024}


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_every_kernel_compiles_and_fits(capability):
    command = [sys.executable, "-m", "tests.kernels.cuda.compile_only", str(capability)]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    binaries = [json.loads(line) for line in done.stdout.splitlines()]

    source = "".join(path.read_text() for path in (ROOT / "kernels/cuda").glob("*.py"))
    assert {binary["name"] for binary in binaries} == set(re.findall(r"@jit\ndef ([a-z]\w+)", source))
    for binary in binaries:
        assert binary["bytes"] and binary["shared"] <= SHARED_BYTES[capability], binary
        if binary["name"] in ("attend", "multiply") and binary["dtype"] != "torch.float32":
            assert binary["matrix_unit"], binary
