"""The whole engine on the GPU's path gives the tokens of the CPU's, and falls back where it cannot."""

import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from tests.kernels.cuda.support import DEVICE, INTERPRETED, use_device

# isort: split
from rayform import SamplingParams, StructuredOutputsParams
from rayform.actors.engine.execution import cuda_graphs, gpu
from rayform.actors.engine.execution.device import step_tokens
from rayform.actors.engine.execution.ranks import Ranks
from rayform.actors.engine.models import probe
from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.actors.engine.models.loader import Loader
from rayform.actors.engine.sampling import masks
from rayform.kernels.cuda import cases, check
from rayform.kernels.cuda.backend import CudaKernels
from rayform.kernels.cuda.fallback import FALLBACKS
from rayform.kernels.reference import Kernels
from rayform.kernels.specs import Attention, Routing
from rayform.params.config import EngineConfig
from tests.actors.engine.support import generate, save_tiny, start

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter's numpy, on infinities.
]

NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1}  # The interpreter's time goes by the KV heads.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
RECURRENT = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
RECURRENT |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
SHARED_WINDOWS = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", "full_attention", "full_attention"]}
SHARED_WINDOWS |= {"sliding_window": 4, "num_kv_shared_layers": 1, "global_head_dim": 32}
SHARED_WINDOWS |= {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 384}
SCHEMA = {"type": "object", "properties": {"open": {"type": "boolean"}, "count": {"enum": [1, 2]}}}
JSON = StructuredOutputsParams(json=SCHEMA | {"required": ["open", "count"]})
GREEDY = SamplingParams(temperature=0, max_tokens=3)
PREFIX = list(range(100, 170))
MANY_USES = 10**6  # A constraint gets a table.


@pytest.fixture(autouse=True)
def _gpu_path(monkeypatch):
    use_device(monkeypatch)
    monkeypatch.setattr(cuda_graphs, "SIZES", (4, 24))
    monkeypatch.setattr(
        check, "cases_for", lambda *_: [("norms", partial(cases.norms, size=64))]
    )  # The rest have tests of their own.


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("dense"), "qwen3", **NARROW)


def on_gpu(model, **arguments):
    return start(model, device="cuda", **{"kv_cache_memory_bytes": 2**20, "max_num_seqs": 12} | arguments)


def tokens_of(engine, prompts, params, **options):
    outputs = generate(engine, prompts, params, **options)
    assert all(sample.finish_reason != "error" for output in outputs for sample in output.outputs)
    return [sample.token_ids for output in outputs for sample in output.outputs]


def spy(monkeypatch, owner, name):
    """The results of a method's calls."""
    results, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: results.append(method(*arguments)) or results[-1])
    return results


def test_a_mixed_load_through_graphs(dense, monkeypatch, caplog):
    params = [
        SamplingParams(temperature=0.9, top_k=20, top_p=0.9, seed=1, n=8, max_tokens=3),
        SamplingParams(temperature=0, repetition_penalty=1.5, logit_bias={7: 3}, min_tokens=2, max_tokens=4),
        SamplingParams(seed=2, structured_outputs=JSON, max_tokens=40),
    ]
    prompts = [PREFIX, [*PREFIX[:67], 5, 6], "yes"]
    engine = on_gpu(dense)
    plans, replays = spy(monkeypatch, CudaKernels, "plan"), spy(monkeypatch, cuda_graphs.CudaGraphs, "replay")
    assert tokens_of(engine, prompts, params) == tokens_of(start(dense), prompts, params)
    assert len(plans) == 1 and len(replays) >= 3  # Only the prompts are too long for a graph.
    assert not caplog.records


@pytest.mark.parametrize(
    ("model_type", "changes", "arguments"),
    [
        ("qwen3_moe", EXPERTS, {}),
        ("mistral", {"sliding_window": 5}, {"enforce_eager": True}),
        ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 1.0}, {}),
    ],
)
def test_other_models(tmp_path, monkeypatch, caplog, model_type, changes, arguments):
    model, prompts = save_tiny(tmp_path, model_type, **NARROW, **changes), [PREFIX[:20], [9]]
    replays = spy(monkeypatch, cuda_graphs.CudaGraphs, "replay")
    assert tokens_of(on_gpu(model, **arguments), prompts, GREEDY) == tokens_of(start(model), prompts, GREEDY)
    assert bool(replays) == (model_type == "qwen3_moe") and not caplog.records


@pytest.mark.parametrize(("model_type", "changes"), [("qwen3_5_text", RECURRENT), ("gemma4_text", SHARED_WINDOWS)])
def test_several_kinds_of_cache_through_graphs(tmp_path, monkeypatch, caplog, model_type, changes):
    monkeypatch.setattr(cuda_graphs, "SIZES", (3,))
    monkeypatch.setattr(probe, "PROBE_LENGTH", 2)
    model, prompts = save_tiny(tmp_path, model_type, **NARROW, **changes), [PREFIX[:7], [9]]
    replays = spy(monkeypatch, cuda_graphs.CudaGraphs, "replay")
    params = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
    assert tokens_of(on_gpu(model, kv_cache_memory_bytes=2**21), prompts, params) == tokens_of(
        start(model), prompts, params
    )
    assert replays and not caplog.records


@pytest.mark.parametrize("room", [64, 0], ids=["roomy", "always full"])
def test_a_tables_masks_stay_on_the_device(dense, monkeypatch, room):
    monkeypatch.setattr(masks, "KEPT_MASKS", room)
    letters = StructuredOutputsParams(regex="[a-z]+")
    # They share a table, and end on different tokens.
    params = [
        SamplingParams(seed=0, structured_outputs=letters, max_tokens=5, stop_token_ids=stop, logit_bias={3: 50})
        for stop in ([], [], [3])
    ]
    monkeypatch.setattr("tests.actors.engine.support.Constraint", shared_constraint())
    expected = tokens_of(start(dense), [[5], [6], [7]], params, uses=MANY_USES)
    assert [len(tokens) for tokens in expected] == [5, 5, 2]

    fills = spy(monkeypatch, masks.Sample, "fill_mask")
    engine = on_gpu(dense, enforce_eager=True, max_num_seqs=3)
    assert tokens_of(engine, [[5], [6], [7]], params, uses=MANY_USES) == expected
    assert len(fills) == 3 if room else len(fills) > 3


def shared_constraint():
    """As in a worker, requests with one grammar have one Constraint."""
    made = []

    def constraint(grammar, vocabulary):
        made.append(made[0] if made else masks.Constraint(grammar, vocabulary))
        return made[0]

    return constraint


@pytest.mark.parametrize(
    ("model_type", "heads", "experts"),
    [("gpt2", (12, 12), 0), ("opt", (12, 12), 0), ("gemma4_text", (8, 4), 0), ("mixtral", (32, 8), 8)],
)
def test_the_self_check_finds_the_shapes_in_a_config(dense, tmp_path, monkeypatch, caplog, model_type, heads, experts):
    found = []
    monkeypatch.setattr(check, "cases_for", lambda hidden_size, vocab_size, specs: found.extend(specs) or [])
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    config = EngineConfig(model=str(tmp_path), tokenizer=dense)
    kernels = gpu.checked_kernels(DEVICE, torch.float32, Loader(config, Checkpoint(config), Ranks()), Ranks())
    assert type(kernels) is CudaKernels, caplog.text
    assert {(spec.heads, spec.kv_heads) for spec in found if isinstance(spec, Attention)} == {heads}
    assert [len(spec.scales) for spec in found if isinstance(spec, Routing)] == [experts] * bool(experts)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter is too slow for it, and test_kernels.py has its parts")
def test_the_whole_self_check_passes(dense, monkeypatch, caplog):
    monkeypatch.undo()
    assert type(on_gpu(dense, dtype="bfloat16")._runner.kernels) is CudaKernels and not caplog.records


@pytest.mark.parametrize(("method", "case"), [("rms_norm", "norms"), ("_attend", "attention")])
def test_an_operation_that_fails_its_check_falls_back_alone(dense, monkeypatch, caplog, method, case):
    attention = partial(cases.attention, layer=Attention(1, 1, 16, 0.25), chunks=[(0, 2)])
    own_cases = [("norms", partial(cases.norms, size=64)), ("attention", attention)]
    monkeypatch.setattr(check, "cases_for", lambda *_: own_cases)
    monkeypatch.setattr(CudaKernels, method, lambda *_: None)
    monkeypatch.setattr(cuda_graphs, "SIZES", (2,))
    monkeypatch.setattr(probe, "PROBE_LENGTH", 2)
    engine = on_gpu(dense)
    assert f"kernels for {case} failed their self-check" in caplog.text and f"{case} is off by" in caplog.text
    draws, replays = spy(monkeypatch, CudaKernels, "draw"), spy(monkeypatch, cuda_graphs.CudaGraphs, "replay")
    assert tokens_of(engine, [[5, 6]], GREEDY) == tokens_of(start(dense), [[5, 6]], GREEDY)
    assert draws and bool(replays) == (case == "norms")


def test_a_fault_on_another_rank_makes_this_one_fall_back(monkeypatch):
    monkeypatch.setattr(check, "cases_for", lambda *_: [])
    answers = iter([None, *("wrong" if case == "recurrence" else None for case in FALLBACKS)])
    ranks = SimpleNamespace(first_fault=lambda own: next(answers))
    loader = SimpleNamespace(text_config=SimpleNamespace(hidden_size=8, vocab_size=8), specs=lambda dtype: [])
    kernels = gpu.checked_kernels(DEVICE, torch.float32, loader, ranks)
    assert kernels.recur.__func__ is Kernels.recur and not kernels.recordable


def test_without_triton_the_reference_runs(dense, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "rayform.kernels.cuda.backend", None)
    engine = on_gpu(dense)
    assert "failed their self-check" in caplog.text and "ModuleNotFound" in caplog.text
    assert type(engine._runner.kernels) is Kernels and engine._runner.kernels.device == DEVICE
    assert tokens_of(engine, [PREFIX], GREEDY) == tokens_of(start(dense), [PREFIX], GREEDY)


def refuse_to_record(self, launch):
    raise torch.AcceleratorError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(
    ("record", "cause"), [(refuse_to_record, "not permitted"), (lambda self, launch: lambda: None, "other results")]
)
def test_graphs_that_fail_their_check_are_left_out(dense, monkeypatch, caplog, record, cause):
    monkeypatch.setattr(cuda_graphs.Recorder, "record", record)
    engine = on_gpu(dense)
    assert "CUDA graphs failed" in caplog.text and cause in caplog.text
    assert tokens_of(engine, [[5, 6]], GREEDY) == tokens_of(start(dense), [[5, 6]], GREEDY)


@pytest.mark.parametrize(("major", "gibibytes", "tokens"), [(9, 79, 16384), (8, 79, 8192), (12, 31, 8192)])
def test_the_size_of_a_step_suits_the_gpu(monkeypatch, major, gibibytes, tokens):
    facts = SimpleNamespace(major=major, total_memory=gibibytes * 2**30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: facts)
    kernels = Kernels(torch.device("cuda"), torch.bfloat16)
    assert step_tokens(EngineConfig(model="any"), kernels, 4096) == tokens
    assert step_tokens(EngineConfig(model="any", max_num_batched_tokens=500), kernels, 4096) == 500
