"""The device that these tests use, and stand-ins for what only a GPU has."""

import pytest
import torch

triton = pytest.importorskip("triton")

INTERPRETED = bool(triton.knobs.runtime.interpret)
if not INTERPRETED and not torch.cuda.is_available():
    pytest.skip("this torch cannot use the machine's GPU; set TRITON_INTERPRET=1", allow_module_level=True)
DEVICE = torch.device("cpu") if INTERPRETED else torch.device("cuda", 0)
# The interpreter's own bfloat16 is wrong, so test_bfloat16.py uses that of strict.py.
DTYPES = [torch.float32, torch.float16, *([] if INTERPRETED else [torch.bfloat16])]


class Relauncher:
    """Like a graph, it keeps every argument as it was recorded, and sees only what has changed in their memory."""

    def record(self, launch):
        return launch


def use_device(monkeypatch):
    """Engines take the GPU's path, if need be on the CPU."""
    monkeypatch.setattr(
        "rayform.actors.engine.execution.gpu.find_gpu", lambda config: DEVICE if config.device == "cuda" else None
    )
    if INTERPRETED:
        monkeypatch.setattr("rayform.actors.engine.execution.cuda_graphs.Recorder", Relauncher)
