"""Every model type passes its self-check's control flow, records its graphs and replays them, in one process."""

import pytest
import torch

from rayform import SamplingParams
from rayform.actors.engine.images.tower import Tower
from rayform.kernels.cuda import fp8
from tests.actors.engine.lora import support as lora
from tests.actors.engine.models.formats import quantize
from tests.actors.engine.models.test_families import TYPES
from tests.actors.engine.models.zoo import ZOO, reference_model
from tests.actors.engine.support import generate

from .null_driver import counted
from .support import save_shape, start_on_gpu

SMALL = {"dtype": "bfloat16", "max_num_seqs": 8, "max_num_batched_tokens": 48, "max_model_len": 256}
PROMPTS = [list(range(10, 80)), [*range(10, 60), 5], [9]]
PARAMS = SamplingParams(max_tokens=4, ignore_eos=True)


def assert_replays(model, caplog, run=lambda engine: generate(engine, PROMPTS, PARAMS), **arguments):
    engines, outputs = [], []
    starting = counted(lambda: engines.append(start_on_gpu(model, **SMALL | arguments)))
    running = counted(lambda: outputs.extend(run(engines.pop())))
    assert not [record.message for record in caplog.records if record.name == "rayform.fallbacks"]
    assert [len(output.outputs[0].token_ids) for output in outputs] == [PARAMS.max_tokens] * len(PROMPTS)
    assert running["replay"] >= PARAMS.max_tokens
    assert starting["illegal"] == running["sync"] == running["pageable"] == 0


@pytest.mark.parametrize("name", TYPES)
def test_a_model_type(tmp_path, monkeypatch, caplog, name):
    monkeypatch.setattr(Tower, "rehearse", lambda tower: None)  # transformers' towers read shapes from the device.
    assert_replays(ZOO[name](tmp_path), caplog)


@pytest.mark.parametrize(("name", "scheme"), [("qwen3", "awq"), ("qwen3_moe", "fp8-blocks")])
def test_a_quantized_model(tmp_path, caplog, name, scheme):
    model, _ = quantize.write(ZOO[name](tmp_path / "dense"), scheme, tmp_path)
    assert_replays(model, caplog)


@pytest.mark.parametrize(
    ("arguments", "recipes"),
    [
        ({"quantization": "fp8"}, {"RowWise"}),
        ({"quantization": "fp8", "dtype": "float16"}, {"RowWise"}),
        ({}, {"BlockWise128x128", "BlockWise1x128"}),
    ],
)
def test_fp8_layers_are_recorded_on_the_tensor_cores(tmp_path, monkeypatch, caplog, arguments, recipes):
    """torch checks the shapes and strides of all scales. The heads leave one block of rows half full."""
    shape = {"num_hidden_layers": 1, "hidden_size": 640, "intermediate_size": 256, "num_attention_heads": 8}
    shape |= {"num_key_value_heads": 1, "head_dim": 32}
    recorded, multiply = set(), fp8.multiply

    def spy(inputs, weight):
        if torch.cuda.is_current_stream_capturing():
            recorded.add(weight.recipe.name)
        return multiply(inputs, weight)

    monkeypatch.setattr(fp8, "multiply", spy)
    model = save_shape(tmp_path, "qwen3-8b" if arguments else "qwen3-8b-fp8", **shape)
    assert_replays(model, caplog, load_format="dummy", **arguments)
    assert recorded == recipes


def test_a_model_with_adapters(tmp_path, caplog):
    model = ZOO["qwen3"](tmp_path / "model")
    modules = lora.linear_modules(reference_model(model))
    adapters = [*(lora.save_adapter(tmp_path / str(seed), modules, seed) for seed in range(2)), None]
    assert_replays(model, caplog, lambda engine: lora.run(engine, PROMPTS, adapters, PARAMS), enable_lora=True)
