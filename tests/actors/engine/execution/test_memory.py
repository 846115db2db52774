"""How a GPU's memory is shared out, with made-up readings of it."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from rayform.actors.engine.execution import gpu, model_runner
from rayform.actors.engine.execution import memory as sizing
from rayform.actors.engine.scheduling.cache_kinds import CacheKind, PageLayout
from rayform.kernels.reference import Kernels
from rayform.params.config import EngineConfig
from tests.actors.engine.support import save_tiny, start

GIB = 2**30
ON_GPU = Kernels(torch.device("cuda"), torch.bfloat16)
LAYOUT = PageLayout([CacheKind()], [1], 2**23)


@pytest.fixture
def memory(monkeypatch):
    """A GPU of 80 GiB, with 20 in use."""
    memory = SimpleNamespace(peak=70 * GIB)
    for name, reading in {
        "empty_cache": lambda: None,
        "mem_get_info": lambda: (60 * GIB, 80 * GIB),
        "memory_allocated": lambda: 20 * GIB,
        "max_memory_allocated": lambda: memory.peak,
        "reset_peak_memory_stats": lambda: setattr(memory, "peak", 20 * GIB),
    }.items():
        monkeypatch.setattr(torch.cuda, name, reading)
    return memory


def blocks_with(memory, **arguments):
    def largest_step():
        memory.peak = max(memory.peak, 23 * GIB)

    return sizing.cache_pages(EngineConfig(model="m", **arguments), ON_GPU, LAYOUT, 32768, 8192, largest_step)


def test_the_cache_gets_what_the_largest_step_leaves(memory):
    assert blocks_with(memory, gpu_memory_utilization=0.75) == (60 - 20 - 3) * GIB // 2**23
    assert blocks_with(memory, gpu_memory_utilization=1) == ((60 - 3) * GIB - gpu.LEAST_UNUSED_BYTES) // 2**23
    assert blocks_with(memory, kv_cache_memory_bytes=GIB) == 128


def test_a_cache_too_small_for_max_model_len(memory):
    with pytest.raises(ValueError, match=r"room for 16384 tokens, and max_model_len is 32768.*gpu_memory_utilization"):
        blocks_with(memory, gpu_memory_utilization=25 / 80, max_model_len=32768)


def test_weights_too_large_for_the_gpu(memory):
    sizing.require_room(EngineConfig(model="m"), ON_GPU, 50 * GIB)
    with pytest.raises(ValueError, match=r"needs 60\.0 GiB .*=0\.9 leaves 52\.0 GiB; raise tensor_parallel_size"):
        sizing.require_room(EngineConfig(model="m"), ON_GPU, 60 * GIB)


def test_weights_too_large_for_the_machine_are_refused_unread(tmp_path):
    model = save_tiny(tmp_path)
    AutoConfig.from_pretrained(model, intermediate_size=2**36).save_pretrained(model)
    with pytest.raises(ValueError, match=r"does not fit.*needs 98304\.0 GiB.*set dtype to bfloat16"):
        start(model)


def test_running_out_of_memory_at_the_start_names_the_settings(tmp_path, monkeypatch):
    def allocate(self, blocks):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    monkeypatch.setattr(model_runner.ModelRunner, "_new_cache", allocate)
    with pytest.raises(ValueError, match=r"lower max_num_batched_tokens \(1024\).*2\.00 GiB"):
        start(save_tiny(tmp_path))


@pytest.mark.parametrize(("context", "tokens"), [(40, 100), (300, 100), (300, 3)])
def test_the_largest_step_has_the_most_tokens_at_the_end_of_the_context(tmp_path, monkeypatch, context, tokens):
    own = start(save_tiny(tmp_path), max_model_len=context, max_num_batched_tokens=tokens, max_num_seqs=8)._runner
    steps, prepare = [], own.model.prepare
    monkeypatch.setattr(own.model, "prepare", lambda inputs: steps.append(inputs) or prepare(inputs))
    with torch.inference_mode():
        own._largest_step()
    [step] = steps
    assert (len(step.tokens), step.positions.max(), len(step.logit_rows)) == (tokens, context - 1, min(tokens, 8))


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": GIB}),
        ("0::/pods/pod/container", {"pods/pod/memory.max": GIB, "pods/pod/container/memory.max": "max"}),
        ("5:cpu:/docker/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": GIB}),
    ],
    ids=["container", "pod", "version 1"],
)
def test_memory_is_sized_from_the_containers_limit(tmp_path, monkeypatch, membership, limits):
    for name, content in {"own": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(sizing, "CGROUPS", tmp_path)
    monkeypatch.setattr(sizing, "OWN_CGROUPS", tmp_path / "own")
    on_cpu, config = Kernels(torch.device("cpu"), torch.bfloat16), EngineConfig(model="m")
    assert sizing.cache_pages(config, on_cpu, LAYOUT, 32768, 1024, None) * LAYOUT.page_bytes == GIB // 4
    with pytest.raises(ValueError, match=r"needs 2\.0 GiB for weights, and the machine has 1\.0 GiB"):
        sizing.require_room(config, on_cpu, 2 * GIB)
