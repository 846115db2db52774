"""Whole engines on quantized weights, with the CPU's kernels and with the GPU's."""

import pytest
import torch

from tests.kernels.cuda.support import use_device

# isort: split
from rayform.actors.engine.execution import cuda_graphs
from rayform.kernels.cuda import check
from rayform.kernels.cuda.backend import CudaKernels
from rayform.kernels.quantized import Scheme
from tests.actors.engine.support import complete, reference_logits, reference_model, save_tiny, start

from .quantize import PROJECTIONS, STACKED_EXPERTS, write

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy, on infinities.

NARROW = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
EXPERTS = NARROW | {"num_experts_per_tok": 2, "intermediate_size": 32}
GPT_OSS = EXPERTS | {"num_local_experts": 3, "layer_types": ["full_attention"]}
PROMPT = list(range(100, 120))


def difference_from(twin, engine):
    """The mean over the whole vocabulary, for a prompt's step and two of decoding."""
    sample = complete(engine, PROMPT, temperature=0, max_tokens=3, ignore_eos=True, logprobs=-1)
    actual = torch.tensor([[entries[token].logprob for token in range(384)] for entries in sample.logprobs])
    expected = reference_logits(reference_model(twin), PROMPT + sample.token_ids[:-1])[-3:].log_softmax(-1)
    return (actual - expected).abs().mean()


@pytest.mark.parametrize(
    ("model_type", "changes", "name", "modules", "tolerance"),
    [
        ("gpt_oss", GPT_OSS, "mxfp4", STACKED_EXPERTS, 1e-4),
        ("mixtral", EXPERTS | {"num_local_experts": 3}, "awq", PROJECTIONS, 1e-4),
        ("llama", NARROW, "fp8-blocks", r"(k|gate|down)_proj\.weight$", 1e-4),
        ("llama", NARROW, "w8a8", PROJECTIONS, 0.06),  # Its activations are rounded too.
    ],
)
def test_on_the_cpu(tmp_path, model_type, changes, name, modules, tolerance):
    quantized, twin = write(save_tiny(tmp_path / "dense", model_type, **changes), name, tmp_path, modules)
    assert difference_from(twin, start(quantized)) < tolerance


@pytest.mark.slow  # Only the tuned kernels multiply by a narrower head.
def test_a_bfloat16_embedding_and_head_are_not_widened(tmp_path):
    model = save_tiny(tmp_path, **NARROW)
    reference_model(model).bfloat16().save_pretrained(model)
    engine = start(model)
    assert difference_from(model, engine) < 1e-4
    decoder = engine._runner.model
    assert decoder._embedding.nbytes == decoder._head.matrix.nbytes == 384 * 64 * 2


@pytest.mark.slow
def test_on_the_gpu_through_graphs(tmp_path, monkeypatch):
    use_device(monkeypatch)
    monkeypatch.setattr(cuda_graphs, "SIZES", (4,))
    checked = []
    monkeypatch.setattr(check, "cases_for", lambda *arguments: checked.extend(arguments[-1]) or [])
    model = save_tiny(tmp_path / "dense", "mixtral", **EXPERTS, num_local_experts=3)
    quantized, twin = write(model, "awq", tmp_path, rf"{PROJECTIONS}|lm_head")
    engine = start(quantized, device="cuda", kv_cache_memory_bytes=2**20, max_num_seqs=4)
    assert isinstance(engine._runner.kernels, CudaKernels) and Scheme("int4", 32, has_zeros=True) in checked
    assert difference_from(twin, engine) < 1e-4
