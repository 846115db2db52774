"""What tells one model's folder from another."""

import json
import os
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import pytest
from safetensors.numpy import save_file

from rayform.actors.engine.models import identity
from rayform.actors.engine.models.identity import identify
from rayform.params.config import EngineConfig


def save_weights(path, changed=None):
    tensors = {f"layer{index}": np.full(100 if index % 2 else 300_000, index, np.float32) for index in range(40)}
    if changed:
        tensors[changed] += 1
    save_file(tensors, path, metadata={"format": "pt"})


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "model"
    folder.mkdir()
    save_weights(folder / "model.safetensors")
    (folder / "config.json").write_text('{"rope_theta": 1}')
    (folder / "tokenizer.json").write_text('{"a": 1}')
    (folder / "tokenizer_config.json").write_text('{"eos_token": "a", "chat_template": "A"}')
    return folder


def of(folder, **arguments):
    return identify(EngineConfig(model=str(folder), **arguments))


def test_a_copy_with_other_files_beside_it_is_the_same_model(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "a [copy]", copy_function=shutil.copyfile)
    for name in ("README.md", "optimizer.pt", "pytorch_model.bin", "._tokenizer.model", "train.py"):
        (copy / name).write_text("anything")
    (copy / "model.safetensors.index.json").write_text('{"weight_map": {"a": "stale.safetensors"}}')
    assert of(copy) == of(folder)
    assert of(copy, trust_remote_code=True) != of(folder, trust_remote_code=True)


@pytest.mark.parametrize("name", ["preprocessor_config.json", "processor_config.json"])
def test_an_image_processor_counts_once_it_is_recorded(folder, name):
    without = of(folder)
    (folder / name).write_text('{"size": 1}')
    recorded = of(folder)
    assert without.processor is None
    assert without.differences(recorded) == []
    (folder / name).write_text('{"size": 2}')
    assert recorded.differences(of(folder)) == ["the image processor differs"]


@pytest.mark.parametrize(
    ("name", "text", "difference"),
    [
        ("config.json", '{"rope_theta": 2}', "the model's config differs"),
        ("generation_config.json", '{"eos_token_id": 2}', "the model's config differs"),
        ("tokenizer.json", '{"a": 2}', "the tokenizer differs"),
        ("tokenizer_config.json", '{"eos_token": "b", "chat_template": "A"}', "the tokenizer differs"),
        ("tokenizer_config.json", '{"eos_token": "a", "chat_template": "B"}', "the chat template differs"),
        ("chat_template.jinja", "B", "the chat template differs"),
        ("model.safetensors", "damaged", "the weights differ"),
    ],
)
def test_each_part_is_told_apart(folder, name, text, difference):
    before = of(folder)
    (folder / name).write_text(text)
    assert before.differences(of(folder)) == [difference]


@pytest.mark.parametrize("whole_bytes", [identity.WHOLE_WEIGHTS_BYTES, 0])
@pytest.mark.parametrize("sharded", [False, True])
def test_one_small_tensor_replaced_in_a_file_of_the_same_size_and_date(folder, monkeypatch, whole_bytes, sharded):
    monkeypatch.setattr(identity, "WHOLE_WEIGHTS_BYTES", whole_bytes)
    file = folder / "model.safetensors"
    if sharded:
        file = file.rename(folder / "model-1.safetensors")
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"layer0": file.name}}))
    before, status = of(folder), file.stat()
    save_weights(file, changed="layer17")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file.stat().st_size == status.st_size
    assert before.differences(of(folder)) == ["the weights differ"]


def test_one_value_edited_inside_a_large_tensor(folder, monkeypatch):
    monkeypatch.setattr(identity, "WHOLE_WEIGHTS_BYTES", 0)
    before = of(folder)
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(50_000)
        file.write(b"x")
    assert before.differences(of(folder)) == ["the weights differ"]


@pytest.mark.parametrize(
    ("whole_bytes", "digest"),
    [
        (identity.WHOLE_WEIGHTS_BYTES, "3e28ae5d514686ef38f469d4c82de484"),
        (0, "ff1e0863e9805baa9ae242825c984da9"),
    ],
)
def test_an_identity_from_version_0_2_is_compared_by_the_digest_that_it_has(folder, monkeypatch, whole_bytes, digest):
    monkeypatch.setattr(identity, "WHOLE_WEIGHTS_BYTES", whole_bytes)
    recorded = msgspec.structs.replace(of(folder), weights=digest, all_weights=None)
    assert recorded.differences(of(folder)) == []
    save_weights(folder / "model.safetensors", changed="layer17")
    assert recorded.differences(of(folder)) == ["the weights differ"]


def test_a_tokenizer_of_its_own_counts_instead_of_the_models(folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "tokenizer")
    before = of(folder, tokenizer=str(other))
    (folder / "tokenizer.json").write_text("{}")
    assert of(folder, tokenizer=str(other)) == before
    (other / "tokenizer.json").write_text("{}")
    assert of(folder, tokenizer=str(other)) != before


def test_it_needs_neither_torch_nor_transformers():
    code = f"import sys, {identity.__name__}; print({{'torch', 'transformers'}} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
