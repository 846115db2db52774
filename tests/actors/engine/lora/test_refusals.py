"""An adapter that cannot be used says why, and costs other requests nothing."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rayform.actors.engine.models.lora.files import AdapterFiles
from rayform.lora.request import LoRARequest
from tests.actors.engine.support import reference_model, save_tiny, start

from .support import assert_each_is_merged, random_prompt, run, save_adapter

QUERIES = "model.layers.0.self_attn.q_proj"
MODULES = {QUERIES: (64, 64)}
KEY = f"base_model.model.{QUERIES}"


@pytest.fixture(scope="module")
def engine(tiny_folder):
    return start(tiny_folder, enable_lora=True)


@pytest.mark.parametrize(
    ("modules", "options", "message"),
    [
        (MODULES, {"r": 32}, "its rank is 32, and max_lora_rank is 16"),
        (MODULES, {"ranks": lambda name: 8}, f"its config gives {QUERIES} the rank 4, but A is [8, 64]"),
        ({QUERIES: (64, 32)}, {}, "it was made for another model"),
        ({"model.layers.7.mlp.up_proj": (96, 64)}, {}, "it adapts layers.7.mlp.up_proj"),
        ({"lm_head": (384, 64)}, {}, "it adapts lm_head"),
        ({}, {"extra": {f"{KEY}.lora_A.weight": torch.ones(4, 64)}}, f"it lacks the tensor {QUERIES}.lora_B"),
        ({}, {}, "it has no lora_A and lora_B"),
        (MODULES, {"size": float("nan")}, "not finite"),
        (MODULES, {"use_dora": True, "extra": {f"{KEY}.lora_magnitude_vector": torch.ones(64)}}, "use_dora=True"),
        (MODULES, {"extra": {"base_model.model.model.norm.weight": torch.ones(64)}}, "replaces norm.weight"),
    ],
)
def test_a_bad_adapter_fails_only_its_own_requests(engine, tiny_folder, tmp_path, modules, options, message):
    bad, good = save_adapter(tmp_path / "bad", modules, **options), save_adapter(tmp_path / "good", MODULES)
    *failed, first, second = run(engine, [random_prompt(9)] * 4, [bad, bad, good, None])
    for output in failed:
        assert output.outputs[0].error.startswith(f"the adapter {bad.path} is unusable: ")
        assert message in output.outputs[0].error
    assert_each_is_merged([first, second], [good, None], reference_model(tiny_folder))


def test_an_adapter_that_overflows_spoils_no_other_request(engine, tiny_folder, tmp_path):
    huge, prompts = save_adapter(tmp_path, MODULES, size=1e30, scales=lambda name: 0), [random_prompt(70, 5)] * 2
    failed, other = run(engine, prompts, [huge, None])
    assert failed.outputs[0].finish_reason == "error"
    later = run(engine, [random_prompt(9, seed) for seed in range(4)], [None] * 4)
    assert_each_is_merged([other, *later], [None] * 5, reference_model(tiny_folder))


def test_weights_that_were_cut_short(engine, tmp_path):
    saved = save_adapter(tmp_path, MODULES)
    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "its weights are damaged" in run(engine, [[5]], [saved])[0].outputs[0].error


def test_an_engine_without_slots(tiny, tmp_path):
    assert "enable_lora=True" in run(tiny, [[5]], [save_adapter(tmp_path, MODULES)])[0].outputs[0].error


@pytest.mark.parametrize(
    "option",
    [
        {"peft_type": "IA3"},
        {"task_type": "SEQ_CLS"},
        {"init_lora_weights": "pissa"},
        {"alora_invocation_tokens": [1]},
        {"layer_replication": [[0, 2]]},
        {"trainable_token_indices": [0]},
        {"lora_bias": True},
        {"use_qalora": True},
        {"yet_to_be_invented": 2},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_is_not_implemented_is_refused_by_name(tmp_path, option):
    with pytest.raises(ValueError, match=f"its option {next(iter(option))}=.* is not implemented"):
        save_adapter(tmp_path, MODULES, **option).read()


def test_files_that_cannot_be_read(tmp_path):
    folder = Path(save_adapter(tmp_path / "checkpoint-9", MODULES).path)
    config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
    for path, spoil, message in [
        (tmp_path / "absent", None, "is not a folder"),
        (tmp_path, None, "has no adapter_config.json, but .*checkpoint-9 has"),
        (weights, None, "is a file; name the folder"),
        (folder, lambda: weights.write_text("version https://git-lfs.github.com/spec/v1"), "run git lfs pull"),
        (folder, lambda: config.write_text('{"r": "four"}'), r"is not valid: .* at `\$\.r`"),
        (folder, lambda: config.write_text('{"r": 0}'), "its rank must be"),
        (folder, lambda: config.write_text('{"rank_pattern": {"(": 2}}'), "is not valid"),
        (folder, lambda: config.write_text("[]"), "is not a JSON object"),
        (folder, lambda: config.write_text("{"), "cannot be read"),
        (folder, weights.unlink, "has no adapter_model.safetensors"),
    ]:
        if spoil:
            spoil()
        with pytest.raises(ValueError, match=f"is unusable: .*{message}"):
            AdapterFiles.find(path).read()


def test_other_ways_to_save_the_same_adapter(engine, tiny_folder, tmp_path):
    saved, base = save_adapter(tmp_path, MODULES, 7), reference_model(tiny_folder)
    config, weights, key = tmp_path / "adapter_config.json", tmp_path / "adapter_model.safetensors", saved.read().key
    options = json.loads(config.read_text()) | {"lora_dropout": 0.1, "lora_alpha": 8.0, "loftq_config": {}}
    config.write_text(json.dumps(options, indent=2), encoding="utf-8-sig", newline="\r\n")
    assert saved.read().key == key

    tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
    untrained = {"visual.fc.lora_A.weight": torch.ones(4, 8), "visual.fc.lora_B.weight": torch.zeros(8, 4)}
    save_file(
        {name.replace(".layers", "._orig_mod.layers"): each for name, each in tensors.items()} | untrained, weights
    )
    assert_each_is_merged(run(engine, [[5, 6]], [saved]), [saved], base)
    weights.unlink()
    torch.save(tensors, tmp_path / "adapter_model.bin")
    assert_each_is_merged(run(engine, [[5, 6]], [saved]), [saved], base)


@pytest.mark.parametrize(("model_type", "tied"), [("llama", False), ("llama", True), ("olmo2", False)])
def test_unchanged_copies_of_the_embeddings_are_no_obstacle(tmp_path, model_type, tied):
    base = reference_model(folder := save_tiny(tmp_path / "base", model_type, tie_word_embeddings=tied))
    engine, names = start(folder, enable_lora=True), ["model.embed_tokens.weight", "lm_head.weight"]

    def saved_with(name, change):
        copies = {f"base_model.model.{each}": change(base.state_dict()[each].clone()) for each in names}
        return save_adapter(tmp_path / name, MODULES, extra=copies, unsloth_training_method="lora")

    copies = [saved_with("same", lambda copy: copy), saved_with("resized", lambda copy: copy[:330].bfloat16())]
    assert_each_is_merged(run(engine, [[5, 6]] * 2, copies), copies, base)
    trained = saved_with("trained", lambda copy: copy.index_fill(0, torch.tensor([329]), 0.5))
    grown = saved_with("grown", lambda copy: torch.cat([copy, copy[:1]]))
    for output in run(engine, [[5, 6]] * 2, [trained, grown]):
        assert "it replaces embed_tokens.weight with other values" in output.outputs[0].error


@pytest.mark.parametrize(("arguments", "field"), [(("a", 0, "path"), "lora_int_id"), (("a", 1), "lora_path")])
def test_a_request_is_checked_when_it_is_made(arguments, field):
    with pytest.raises(ValueError, match=field):
        LoRARequest(*arguments)
