"""An adapter's folder as the model, against transformers with the same changes made to its weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from rayform.actors.engine.images.processor import ImageProcessor
from rayform.actors.engine.images.tower import Tower
from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.actors.engine.models.identity import identify
from rayform.actors.engine.models.lora.files import AdapterFiles
from rayform.params.config import EngineConfig
from tests.actors.engine.models import zoo
from tests.actors.engine.models.formats import quantize
from tests.actors.engine.models.support import KERNELS, PROBES, logits_of_ranks
from tests.actors.engine.support import reference_logits, reference_model, save_tiny, start

from .support import assert_each_is_merged, linear_modules, random_prompt, run, save_adapter

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def assert_loads_as(folder, model, size=1):
    expected = torch.stack([reference_logits(model, probe)[-1] for probe in PROBES.tolist()])
    torch.testing.assert_close(logits_of_ranks(str(folder), size), [expected] * size, atol=2e-4, rtol=0)


def saved_as(tensors):
    return {f"base_model.model.{name}": tensor for name, tensor in tensors.items()}


def normal(*shape):
    return torch.randn(shape) / 8


@pytest.mark.parametrize(("model_type", "size"), [("llama", 1), ("phi3", 2), ("gpt2", 1)])
def test_the_base_is_loaded_and_the_adapter_merged(tmp_path, model_type, size):
    base = reference_model(model := save_tiny(tmp_path / "base", model_type))
    saved = save_adapter(tmp_path / "adapter", linear_modules(base), base_model_name_or_path=model)
    assert_loads_as(saved.path, saved.merged(base), size)


def test_dora(tiny_folder, tmp_path):
    modules = linear_modules(base := reference_model(tiny_folder))
    lengths = {name: torch.rand(outputs) + 1 for name, (outputs, _) in modules.items()}
    extra = saved_as({f"{name}.lora_magnitude_vector": each for name, each in lengths.items()})
    merged = save_adapter(tmp_path, modules, extra=extra, use_dora=True, base_model_name_or_path=tiny_folder).merged(
        base
    )
    for name, each in lengths.items():
        weight = merged.get_submodule(name).weight.data
        weight *= (each / weight.norm(dim=1))[:, None]
    assert_loads_as(tmp_path, merged)


@pytest.mark.parametrize("model_type", ["llama", "gemma2"])
def test_an_update_of_a_tied_embedding_leaves_the_head(tmp_path, model_type):
    base = reference_model(model := save_tiny(tmp_path / "base", model_type, tie_word_embeddings=True))
    a, b, norm = normal(4, 384), normal(64, 4), normal(64) + 1
    extra = {"model.embed_tokens.lora_embedding_A": a, "model.embed_tokens.lora_embedding_B": b}
    save_adapter(tmp_path, {}, extra=saved_as(extra | {"model.norm.weight": norm}), base_model_name_or_path=model)
    embedding = base.model.embed_tokens
    embedding.weight, base.model.norm.weight.data = torch.nn.Parameter(embedding.weight + 2 * (b @ a).T), norm
    assert_loads_as(tmp_path, base)


def test_tokens_that_the_training_added(tiny_folder, tmp_path):
    base, tokenizer = reference_model(tiny_folder), AutoTokenizer.from_pretrained(tiny_folder)
    tokenizer.add_tokens([f"<label {number}>" for number in range(60)])
    tokenizer.save_pretrained(tmp_path)
    base.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    extra = saved_as({name: base.get_parameter(name).data for name in ("model.embed_tokens.weight", "lm_head.weight")})
    saved = save_adapter(tmp_path, linear_modules(base), extra=extra, base_model_name_or_path=tiny_folder)
    assert Checkpoint(EngineConfig(model=saved.path)).tokenizer.encode("<label 59>") == [len(tokenizer) - 1]
    assert_loads_as(tmp_path, saved.merged(base))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_stacks_of_experts(tmp_path, is_stacked):
    base = reference_model(model := save_tiny(tmp_path / "base", "qwen3_moe", **EXPERTS))
    base.save_pretrained(model, save_original_format=not is_stacked)
    extra = {}
    for module, stack, rank, alpha in (("experts.base_layer", "gate_up_proj", 8, 24), ("experts", "down_proj", 4, 8)):
        weight = base.get_parameter(f"model.layers.1.mlp.experts.{stack}").data
        count, outputs, inputs = weight.shape
        a, b = normal(count, rank, inputs), normal(outputs, rank, count)
        weight += alpha / rank * torch.einsum("ore,eri->eoi", b, a)
        name = f"model.layers.1.mlp.{module}"
        extra |= {f"{name}.lora_A.weight": a.flatten(0, 1), f"{name}.lora_B.weight": b.flatten(1)}
    options = {"rank_pattern": {r".*\.gate_up_proj": 8}, "alpha_pattern": {r".*\.gate_up_proj": 24}}
    options["target_parameters"] = ["down_proj", "gate_up_proj"]
    save_adapter(tmp_path, {}, extra=saved_as(extra), base_model_name_or_path=model, **options)
    assert_loads_as(tmp_path, base, 2)


def test_a_vision_tower_is_merged_too(tmp_path):
    base = zoo.reference_model(model := zoo.ZOO["smolvlm"](tmp_path / "base"))
    modules = {name: module.weight.shape for name, module in base.named_modules() if name.endswith("q_proj")}
    saved = save_adapter(tmp_path, modules, base_model_name_or_path=model)
    checkpoint = Checkpoint(config := EngineConfig(model=saved.path))
    tower = Tower(config, checkpoint, ImageProcessor(config, checkpoint))
    tower.load(KERNELS)
    merged = saved.merged(base)
    torch.testing.assert_close(tower._model.vision_model.state_dict(), merged.model.vision_model.state_dict())
    assert_loads_as(tmp_path, merged)


def test_on_a_quantized_base_it_runs_beside_the_weights_and_under_other_adapters(tiny_folder, tmp_path):
    quantized, twin = quantize.write(tiny_folder, "gptq", tmp_path, modules=r"mlp\..*_proj")
    modules = linear_modules(base := reference_model(twin))
    fixed = save_adapter(tmp_path / "fixed", modules, 1, r=12, base_model_name_or_path=quantized)
    assert_loads_as(fixed.path, fixed.merged(base), 2)
    adapters = [None, save_adapter(tmp_path / "other", modules, 2)]
    outputs = run(start(fixed.path, enable_lora=True, max_lora_rank=4), [random_prompt(9)] * 2, adapters)
    assert_each_is_merged(outputs, adapters, fixed.merged(base))


def test_what_a_quantized_base_has_no_room_for_is_refused(tmp_path):
    model = save_tiny(tmp_path / "base", "qwen3_moe", **EXPERTS)
    quantized, _ = quantize.write(model, "awq", tmp_path)
    expert, attention = "model.layers.0.mlp.experts.1.up_proj", "model.layers.0.self_attn.q_proj"
    save_adapter(tmp_path, {expert: (32, 64)}, base_model_name_or_path=quantized)
    with pytest.raises(ValueError, match=r"experts\.1\.up_proj only where that is not quantized"):
        logits_of_ranks(str(tmp_path), 1)
    extra = saved_as({f"{attention}.lora_magnitude_vector": torch.ones(64)})
    save_adapter(tmp_path, {attention: (64, 64)}, extra=extra, use_dora=True, base_model_name_or_path=quantized)
    with pytest.raises(ValueError, match="use_dora=True only where that is not quantized"):
        logits_of_ranks(str(tmp_path), 1)


@pytest.mark.parametrize(
    ("modules", "options", "message"),
    [
        ({"model.layers.9.mlp.up_proj": (96, 64)}, {}, r"adapts layers\.9\.mlp\.up_proj, which this model lacks"),
        (
            {"model.layers.0.mlp.up_proj": (96, 32)},
            {},
            r"another model: .* is \[96, 32\], and this one's is \[96, 64\]",
        ),
        ({"lm_head": (384, 64)}, {"extra": saved_as({"score.weight": torch.ones(2, 64)})}, r"has no score\.weight"),
        ({}, {"layer_replication": [[0, 2]]}, "layer_replication=.* is not implemented"),
        ({}, {"base_model_name_or_path": None}, "has no base_model_name_or_path"),
        ({}, {"base_model_name_or_path": "/gone/model"}, "its base /gone/model is not a model folder; correct"),
    ],
)
def test_a_misfit_is_refused(tiny_folder, tmp_path, modules, options, message):
    save_adapter(tmp_path, modules, **{"base_model_name_or_path": tiny_folder} | options)
    with pytest.raises(ValueError, match=message):
        logits_of_ranks(str(tmp_path), 1)


def test_folders_as_trainers_leave_them(tiny_folder, tmp_path):
    base = reference_model(model := shutil.copytree(tiny_folder, tmp_path / "models/base"))
    saved = save_adapter(tmp_path / "runs/last", linear_modules(base), base_model_name_or_path="./models/base")
    shutil.copy(model / "config.json", saved.path)
    assert_loads_as(saved.path, saved.merged(base))
    saved.merged(base).save_pretrained(saved.path)  # The adapter beside it must not count twice.
    AutoTokenizer.from_pretrained(model).save_pretrained(saved.path)
    assert_loads_as(saved.path, saved.merged(base))


def test_an_adapter_on_the_hub_is_pinned_to_its_commit(tiny_folder, tmp_path, monkeypatch):
    snapshots, commits = tmp_path / "models--someone--adapter/snapshots", ["a" * 40, "b" * 40]
    modules = linear_modules(base := reference_model(tiny_folder))
    older, newer = (
        save_adapter(snapshots / commit, modules, seed, base_model_name_or_path=tiny_folder)
        for seed, commit in enumerate(commits)
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (main := snapshots.parent / "refs/main").parent.mkdir()
    main.write_text(commits[0])
    identity = identify(config := EngineConfig(model="someone/adapter"))
    main.write_text(commits[1])
    assert identify(identity.pin(config)) == identity
    assert Checkpoint(identity.pin(config)).adapter.read().key == older.read().key
    assert AdapterFiles.find("someone/adapter").read().key == newer.read().key
    assert_loads_as("someone/adapter", newer.merged(base))


def test_its_identity_is_that_of_the_adapter_and_of_the_base(tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "base")

    def identity(seed):
        saved = save_adapter(tmp_path / "adapter", {"lm_head": (384, 64)}, seed, base_model_name_or_path=str(model))
        return identify(EngineConfig(model=saved.path))

    first = identity(0)
    assert first.differences(identity(0)) == []
    assert first.differences(identity(1)) == ["the adapter differs"]
    Path(model, "generation_config.json").write_text(json.dumps({"temperature": 0.5}))
    assert first.differences(identity(0)) == ["the model's config differs"]
