"""Configs as publishers write them, and `hf_overrides`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig

from rayform.actors.engine.execution.estimate import MemoryEstimate
from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.params.config import EngineConfig
from tests.actors.engine.images.support import GREEDY, assert_as_transformers, chat, noise
from tests.actors.engine.support import (
    complete,
    generate,
    reference_logits,
    reference_model,
    save_tiny,
    small_tokenizer,
    start,
)

from .support import PROBES, logits_of_ranks
from .zoo import ZOO

YARN = {"factor": 4.0, "original_max_position_embeddings": 512}


def rewrite(folder, **changes):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def described(folder, model_type, **changes):
    AutoConfig.for_model(model_type, **changes).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return EngineConfig(model=folder)


@pytest.mark.parametrize(
    "overrides", [{"rope_parameters": YARN | {"rope_type": "yarn"}}, {"rope_scaling": YARN | {"type": "yarn"}}]
)
def test_yarn_is_turned_on_and_keeps_the_models_theta(tmp_path, overrides):
    rope = {"rope_type": "default", "rope_theta": 50.0}
    model = save_tiny(tmp_path / "model", "qwen3", rope_parameters=rope)
    rewrite(twin := shutil.copytree(model, tmp_path / "twin"), rope_parameters=rope | YARN | {"rope_type": "yarn"})
    expected = torch.stack([reference_logits(reference_model(twin), probe)[-1] for probe in PROBES.tolist()])
    torch.testing.assert_close(logits_of_ranks(model, 1, hf_overrides=overrides)[0], expected, atol=3e-4, rtol=0)
    assert Checkpoint(EngineConfig(model=model, hf_overrides=overrides, max_model_len=-1)).max_model_len == 2048


def test_an_override_is_applied_or_refused_and_never_lost(tmp_path):
    def text_config(**overrides):
        return Checkpoint(EngineConfig(model=tmp_path, hf_overrides=overrides)).text_config

    described(tmp_path, "gemma3")
    assert text_config(num_hidden_layers=2).layer_types == ["sliding_attention"] * 2
    rope = text_config(text_config={"rope_parameters": {"full_attention": {"rope_theta": 7.0}}}).rope_parameters
    assert (rope["full_attention"]["rope_theta"], rope["sliding_attention"]["rope_theta"]) == (7, 10_000)
    for overrides, cause in [
        ({"sliding_windw": 8}, "sets sliding_windw, which its config does not have; did you mean sliding_window"),
        ({"rope_scaling": YARN}, "must give rope_parameters for each of"),
        ({"hidden_size": "wide"}, "hf_overrides gives a config that is not valid"),
        ({"hidden_size": print}, "must be a dict of JSON values"),
    ]:
        with pytest.raises(ValueError, match=cause):
            text_config(**overrides)


@pytest.mark.parametrize(("max_model_len", "length", "context"), [(None, 20, 32), (128, 100, 128)])
def test_longrope_is_scaled_by_max_model_len(tmp_path, max_model_len, length, context):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 100.0}
    model = save_tiny(tmp_path, "phi3", original_max_position_embeddings=32, rope_parameters=rope)
    engine, prompt = start(model, max_model_len=max_model_len, max_num_batched_tokens=16), list(range(9, 9 + length))
    sample = complete(engine, prompt, temperature=0, max_tokens=1, logprobs=0)
    best = reference_logits(reference_model(model), prompt)[-1].log_softmax(-1).max()
    assert (sample.cumulative_logprob, engine._inputs.context) == (pytest.approx(float(best), abs=1e-3), context)


def test_lighton_ocr_under_mistral_3s_type(tmp_path):
    own = ZOO["lighton_ocr"](tmp_path / "own")
    published = shutil.copytree(own, tmp_path / "published")
    settings = json.loads((published / "config.json").read_text())
    settings |= {"model_type": "mistral3", "architectures": ["LightOnOCRForConditionalGeneration"]}
    settings["image_token_index"] = settings.pop("image_token_id")
    (published / "config.json").write_text(json.dumps(settings))
    [output] = generate(start(published), [chat(noise(0))], GREEDY)
    assert_as_transformers(own, output, [noise(0)])
    [output] = generate(start(published, language_model_only=True), [chat(noise(0))], GREEDY)
    assert "takes no images" in output.outputs[0].error


def test_layers_that_differ_on_transformers_own_layers(tmp_path):
    """An activation that the fused layers lack takes Gemma 4 off them."""
    config = described(tmp_path, "gemma4_text", hidden_activation="tanh", num_hidden_layers=6, dtype="bfloat16")
    estimate = MemoryEstimate.of(config, Checkpoint(config))
    windowed, *_, full = estimate.caches
    assert (estimate.is_fused, windowed.kind.window, full.kind.window) == (False, 512, None)
    assert full.block_bytes == 2 * windowed.block_bytes  # Its heads have 512 values, and not 256.


def test_what_cannot_run_is_refused_in_one_sentence(tmp_path):
    config = described(tmp_path, "llava")
    with pytest.raises(ValueError, match=r"\(llava\) is not supported: it is neither a causal language model nor"):
        MemoryEstimate.of(config, Checkpoint(config))
    with pytest.raises(ValueError, match=r"needs a package that is missing: [^.]*timm[^.]*$"):
        MemoryEstimate.of(config, Checkpoint(described(tmp_path, "gemma3n")))
    with pytest.raises(ValueError, match="it has only the draft layers for another model"):
        Checkpoint(
            described(
                tmp_path,
                "gemma4_assistant",
                text_config={
                    "model_type": "gemma4_text",
                    "hidden_size_per_layer_input": 0,
                    "vocab_size_per_layer_input": 0,
                },
            )
        )
    rewrite(tmp_path, model_type="yet_to_come")
    with pytest.raises(ValueError, match=r"does not know its model_type yet_to_come$"):
        Checkpoint(config)
    (file := tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for model in (file, tmp_path, "some/Model-GGUF", "some/Model-GGUF:Q4_K_M"):
        with pytest.raises(ValueError, match="is in the GGUF format, which is not supported"):
            EngineConfig(model=model)
