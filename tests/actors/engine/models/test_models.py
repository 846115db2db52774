"""Each supported architecture against transformers, and the refusal of those that do not fit."""

import json
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rayform import SamplingParams
from rayform.actors.engine.models import families
from tests.actors.engine.support import complete, generate, reference_logits, reference_model, save_tiny, start

from .support import PROBES, logits_of_ranks

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
ALTERNATING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 24}
NEMOTRON_EXPERTS = {"n_routed_experts": 4, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 48}
DENSE_GRANITE = {"num_local_experts": 0, "mamba_n_heads": 8, "mamba_d_state": 16, "mamba_proj_bias": True}
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "llama-scaled": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}},
    "llama-stray": {"hidden_activation": "gelu_pytorch_tanh"},
    "llama-gelu": {"hidden_act": "gelu"},
    "mistral": {"sliding_window": 20},
    "qwen2": {"use_sliding_window": True, "tie_word_embeddings": True, **ALTERNATING},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": {"norm_topk_prob": True, "mlp_only_layers": [1], **EXPERTS},
    "qwen3_moe-unnormalized": EXPERTS,
    "qwen2_moe": {"use_sliding_window": True, "shared_expert_intermediate_size": 32, **ALTERNATING, **EXPERTS},
    "mixtral": {"num_local_experts": 4, "sliding_window": 70},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0, **ALTERNATING},
    "gemma3_text": ALTERNATING,
    "phi3": {"partial_rotary_factor": 0.5, "sliding_window": 40},
    "phimoe": {"num_local_experts": 4, "sliding_window": 30},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "llama4_text": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 32, "moe_layers": [1]},
    "deepseek_v3": {"q_lora_rank": None, "rope_interleave": False, "num_key_value_heads": 4, "head_dim": 16, **LATENT},
    "nemotron_h": {"hybrid_override_pattern": "E*", "moe_latent_size": 32, "mlp_bias": True, **NEMOTRON_EXPERTS},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "position_embedding_type": "rope", **DENSE_GRANITE},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logprobs_are_those_of_transformers(name, tmp_path):
    folder = save_tiny(tmp_path, name.partition("-")[0], **ARCHITECTURES[name])
    reference, choose = reference_model(folder), random.Random(0).choices
    shared = choose(range(20, 300), k=75)
    prompts = [shared + choose(range(20, 300), k=length) for length in (1, 9, 70)] + [[25]]
    params = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=-1)
    for output in generate(start(folder, max_num_batched_tokens=50), prompts, params):
        [sample] = output.outputs
        logits = reference_logits(reference, output.prompt_token_ids + sample.token_ids[:-1])[-6:]
        actual = torch.tensor([[entries[token].logprob for token in range(384)] for entries in sample.logprobs])
        torch.testing.assert_close(actual, logits.log_softmax(-1), atol=1e-3, rtol=0)
        assert sample.token_ids == logits.argmax(-1).tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("model_type", ["qwen3", "gemma2"])
def test_half_precision_stays_close(model_type, dtype, tmp_path):
    folder, prompt = save_tiny(tmp_path, model_type), list(range(30, 130))
    sample = complete(start(folder, dtype=dtype), prompt, max_tokens=1, logprobs=-1)
    actual = torch.tensor([sample.logprobs[0][token].logprob for token in range(384)])
    assert (actual - reference_logits(reference_model(folder), prompt)[-1].log_softmax(-1)).abs().mean() < 0.1


@pytest.mark.parametrize(
    ("model_type", "changes", "cause"),
    [
        ("lfm2_moe", {"layer_types": ["conv", "full_attention"]}, "layers of type conv"),
        ("llama4_text", {"num_local_experts": 2, "hidden_act": "gelu"}, "layers of type chunked_attention"),
        ("deepseek_v2", {"first_k_dense_replace": 2, "num_key_value_heads": 4}, "keys and values differ in size"),
        ("bloom", {}, "attention interface"),
    ],
)
def test_a_misfit_is_refused_by_name(model_type, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=rf"\({model_type}\) is not supported: .*{cause}"):
        start(save_tiny(tmp_path, model_type, **changes))


def test_the_probe_catches_a_silent_misfit(tmp_path, monkeypatch):
    from transformers.models.gemma2.modeling_gemma2 import Gemma2RotaryEmbedding

    rotate = Gemma2RotaryEmbedding.forward
    counting_along_the_row = lambda self, x, positions: rotate(self, x, torch.arange(positions.shape[1])[None])  # noqa: E731
    monkeypatch.setattr(Gemma2RotaryEmbedding, "forward", counting_along_the_row)
    with pytest.raises(ValueError, match="its logits differ from its own"):
        start(save_tiny(tmp_path, "gemma2"))


def test_the_probe_crosses_a_long_window(tmp_path, monkeypatch):
    """Here the window is lost on its way to our attention, as it would be if a model kept it in a new place."""
    from transformers import AttentionMaskInterface

    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "rayform_masked", lambda **_: None)
    with pytest.raises(ValueError, match="its logits differ from its own"):
        start(save_tiny(tmp_path, "phimoe", num_local_experts=4, sliding_window=400))


def test_dummy_weights_need_no_file_and_are_the_same_everywhere(tmp_path):
    folder = save_tiny(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="cannot load the weights"):
        start(folder)
    first, second = (complete(start(folder, load_format="dummy"), "yes", temperature=0) for _ in range(2))
    assert first.token_ids == second.token_ids


def test_a_file_that_is_cut_short(tmp_path):
    folder, file = save_tiny(tmp_path), tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(ValueError, match="cannot load the weights"):
        start(folder)


@pytest.mark.parametrize(
    ("model_type", "message"), [("llama", "lack the tensor"), ("gemma2", "lack 1 tensors, such as")]
)
def test_missing_tensors_are_not_made_up(tmp_path, model_type, message):
    folder = save_tiny(tmp_path, model_type)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=rf"{message} model\.layers\.1\.mlp\.up_proj"):
        start(folder)


def test_a_stale_index_loses_to_the_single_file_beside_it(tmp_path):
    folder = save_tiny(tmp_path)
    stale = {name: -tensor for name, tensor in load_file(tmp_path / "model.safetensors").items()}
    save_file(stale, tmp_path / "old.safetensors", {"format": "pt"})
    index = {"metadata": {}, "weight_map": dict.fromkeys(stale, "old.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    expected = reference_logits(reference_model(folder), PROBES[0].tolist())[-1]
    torch.testing.assert_close(logits_of_ranks(folder, 2)[0][0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("zipped", [True, False])
def test_weights_that_torch_saved(tmp_path, zipped):
    folder, file = save_tiny(tmp_path), tmp_path / "model.safetensors"
    expected = logits_of_ranks(folder, 1)
    torch.save(load_file(file), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    file.unlink()
    torch.testing.assert_close(logits_of_ranks(folder, 1), expected)
    with pytest.raises(ValueError, match=r"has no model\.safetensors$"):
        start(folder, load_format="safetensors")


@pytest.mark.parametrize("stored", [["lm_head"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_embedding_under_either_name(tmp_path, stored):
    folder, file = save_tiny(tmp_path, tie_word_embeddings=True), tmp_path / "model.safetensors"
    expected, tensors = logits_of_ranks(folder, 1), {name: each.clone() for name, each in load_file(file).items()}
    embedding = tensors.pop("model.embed_tokens.weight")
    save_file(tensors | {f"{name}.weight": embedding.clone() for name in stored}, file)
    torch.testing.assert_close(logits_of_ranks(folder, 1), expected)


def test_an_activation_that_a_recurrent_kernel_lacks_is_refused(tmp_path):
    with pytest.raises(ValueError, match="recurrent layer with the activation relu2"):
        start(
            save_tiny(tmp_path, "qwen3_5_text", hidden_act="relu2", layer_types=["linear_attention", "full_attention"])
        )


def test_a_tensor_that_no_layer_reads_is_not_passed_over(tmp_path, monkeypatch):
    monkeypatch.setitem(families.FAMILIES, "gemma2", families.FAMILIES["llama"])
    with pytest.raises(ValueError, match=r"have no place for layers\.0\.post_feedforward_layernorm"):
        start(save_tiny(tmp_path, "gemma2"))


def test_code_that_transformers_has_taken_in_is_not_run(tmp_path):
    folder = Path(save_tiny(tmp_path, "phi3"))
    classes = {"AutoConfig": "gone.Config", "AutoModelForCausalLM": "gone.Model"}
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"auto_map": classes})
    )
    assert start(folder, trust_remote_code=True)._runner.model.recordable


def test_the_tokenizer_may_come_from_elsewhere(tmp_path, tiny_folder):
    folder = save_tiny(tmp_path)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(ValueError, match="tokenizer"):
        start(folder)
    assert complete(start(folder, tokenizer=tiny_folder), "yes").valid


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = Path(save_tiny(tmp_path / "model"))
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        start(folder)
    assert complete(start(folder, trust_remote_code=True), "yes").valid


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_model_len": 513}, "max_model_len is 513, but the model's context is 512 tokens"),
        ({"max_model_len": 512, "kv_cache_memory_bytes": 300_000}, "room for 128 tokens"),
        ({"enable_chunked_prefill": False, "max_num_batched_tokens": 64}, "must be at least max_model_len"),
    ],
)
def test_settings_that_cannot_work(tiny_folder, arguments, message):
    with pytest.raises(ValueError, match=message):
        start(tiny_folder, **arguments)


def test_the_models_own_defaults_and_end_tokens(tmp_path):
    folder = save_tiny(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7], "top_k": 1, "max_new_tokens": 5}')
    engine = start(folder)
    [default] = generate(engine, ["yes"], None)
    assert default.outputs[0].token_ids == complete(engine, "yes", temperature=0, max_tokens=5).token_ids
    assert len(generate(start(folder, generation_config="vllm"), ["yes"], None)[0].outputs[0].token_ids) == 16

    for end, stop_reason in [(2, None), (7, 7)]:
        sample = complete(engine, "yes", logit_bias={end: 100})
        assert (sample.token_ids, sample.text, sample.finish_reason, sample.stop_reason) == (
            [end],
            "",
            "stop",
            stop_reason,
        )
        assert complete(engine, "yes", logit_bias={end: 100}, ignore_eos=True).token_ids == [end] * 16
        assert complete(engine, "yes", logit_bias={end: 100}, min_tokens=3).token_ids[3:] == [end]
        choice = complete(engine, "yes", logit_bias={end: 100}, structured_outputs={"choice": ["no", "no way"]})
        assert (choice.text, choice.valid, choice.token_ids[-1]) == ("no", True, end)
