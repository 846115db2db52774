"""What each rank loads."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.actors.engine.models.loader import Loader
from rayform.kernels.reference import Kernels
from rayform.params.config import EngineConfig
from tests.actors.engine.support import reference_logits, reference_model, save_tiny, start

from .support import KERNELS, PROBES, logits_of_ranks, team

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "intermediate_size": 98}),
        ("mistral", {"sliding_window": 4, "num_key_value_heads": 1}),
        ("mixtral", {"num_local_experts": 4}),
        ("phi3", {}),
        ("qwen2", {"num_attention_heads": 8, "num_key_value_heads": 4}),
        ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    ],
)
def test_four_shards_add_up_to_the_model(tmp_path, model_type, changes):
    model = save_tiny(tmp_path, model_type, **changes)
    expected = torch.stack([reference_logits(reference_model(model), probe)[-1] for probe in PROBES.tolist()])
    for logits in logits_of_ranks(model, 4):
        torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "changes"), [("qwen3", {"tie_word_embeddings": True}), ("mixtral", {"num_local_experts": 4})]
)
def test_the_only_shard_is_the_whole_model(tmp_path, model_type, changes):
    model = save_tiny(tmp_path, model_type, **changes)
    expected = torch.stack([reference_logits(reference_model(model), probe)[-1] for probe in PROBES.tolist()])
    torch.testing.assert_close(logits_of_ranks(model, 1)[0], expected)


def test_a_checkpoint_in_several_files_with_stacked_experts(tmp_path):
    model = save_tiny(tmp_path, "qwen3_moe", **EXPERTS)
    expected, whole = logits_of_ranks(model, 2)[0], reference_model(model)
    whole.save_pretrained(tmp_path / "again", max_shard_size="100KB", save_original_format=False)
    assert len(list(tmp_path.glob("again/*.safetensors"))) > 1
    torch.testing.assert_close(logits_of_ranks(str(tmp_path / "again"), 2, tokenizer=model)[0], expected)


def test_dummy_weights_are_one_model_at_every_size(tmp_path):
    model = save_tiny(tmp_path, "qwen3_moe", **EXPERTS)
    whole, *parts = (logits_of_ranks(model, size, load_format="dummy")[-1] for size in (1, 2, 4))
    torch.testing.assert_close(parts, [whole, whole], atol=1e-4, rtol=0)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_rank_holds_only_its_share_of_the_layers(tmp_path, load_format):
    changes = EXPERTS | {"mlp_only_layers": [0], "num_key_value_heads": 4, "num_experts": 8}
    config = EngineConfig(model=save_tiny(tmp_path, "qwen3_moe", **changes), load_format=load_format)
    packed = []

    class Counting(Kernels):
        def pack(self, matrix, *rest):
            packed.append(matrix.untyped_storage())
            return super().pack(matrix, *rest)

    Loader(config, Checkpoint(config), team(4)[3]).load(Counting(KERNELS.device, KERNELS.dtype), 32)
    whole = dict(reference_model(config.model).named_parameters())
    split = sum(values.nbytes for name, values in whole.items() if "_proj" in name)
    unsplit = whole["lm_head.weight"].nbytes
    assert sum({storage.data_ptr(): storage.nbytes() for storage in packed}.values()) == split // 4 + unsplit


@pytest.mark.parametrize(
    ("model_type", "changes", "size", "message"),
    [
        ("llama", {}, 3, "size 3 does not divide the model's 4 attention heads and 2 KV heads; .* one of 1, 2, 4$"),
        ("qwen3", {"num_attention_heads": 12, "num_key_value_heads": 3}, 2, "one of 1, 3, 6, 12$"),
        ("qwen3_moe", EXPERTS | {"num_experts": 2}, 4, "exceeds its 2 experts; set it to one of 1, 2$"),
        ("qwen3_next", {"linear_num_value_heads": 6, "linear_num_key_heads": 3}, 2, "6 recurrent heads .* one of 1$"),
        ("gemma2", {}, 2, r"\(gemma2\) cannot be split, so tensor_parallel_size must be 1; .* llama"),
    ],
)
def test_sizes_that_do_not_suit_the_model(tmp_path, model_type, changes, size, message):
    with pytest.raises(ValueError, match=message):
        logits_of_ranks(save_tiny(tmp_path, model_type, **changes), size)


def test_checkpoints_that_cannot_be_read(tmp_path):
    model = save_tiny(tmp_path)
    path, name = Path(model, "model.safetensors"), "model.layers.1.mlp.up_proj.weight"
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    for spoil, message in [
        (lambda: save_file(tensors | {name: torch.zeros(2, 2)}, path), r"up_proj.weight has the shape \[2, 2\]"),
        (lambda: save_file({key: tensors[key] for key in tensors.keys() - {name}}, path), f"lack the tensor {name}"),
        (lambda: path.write_bytes(b"cut"), "is damaged"),
        (path.unlink, "has no model.safetensors"),
    ]:
        spoil()
        with pytest.raises(ValueError, match=f"cannot load the weights of .*{message}"):
            logits_of_ranks(model, 2)


def test_an_engine_outside_a_process_group_does_not_wait_for_one(tmp_path):
    with pytest.raises(ValueError, match=r"tensor_parallel_size is 2, but torch\.distributed has 1 process"):
        start(save_tiny(tmp_path), tensor_parallel_size=2)
