"""Adapters through `LLM` and jobs, on real Ray."""

import json
import os
import shutil
import signal

import pyarrow.parquet as pq
import pytest
import ray.data
import torch
from transformers import AutoTokenizer

from rayform import LLM, BatchJob
from rayform.jobs.cli.flags import job_arguments, job_flags
from rayform.lora.request import LoRARequest
from tests.actors.engine.lora.support import GREEDY, assert_each_is_merged, linear_modules, random_prompt, save_adapter
from tests.actors.engine.support import reference_model, save_tiny
from tests.support.clusters import wait_for

from .support import numbered, plan, write_input

ENGINE = {"dtype": "float32", "device": "cpu", "kv_cache_memory_bytes": 2**23}
TASK = {"prompt": "{text}", "sampling_params": {"temperature": 0, "max_tokens": 6, "ignore_eos": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def base(model):
    return reference_model(model)


@pytest.fixture(scope="module")
def llm(private_ray, model):
    with LLM(model, enable_lora=True, max_loras=2, cpus_per_replica=1, **ENGINE) as llm:
        yield llm


def answers_of(merged, model, texts):
    tokenizer, answers = AutoTokenizer.from_pretrained(model), []
    for text in texts:
        chat = [{"role": "user", "content": text}]
        prompt = torch.tensor([tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]])
        tokens = merged.generate(prompt, max_new_tokens=6, do_sample=False, eos_token_id=None)[0, prompt.shape[1] :]
        answers.append(tokenizer.decode(tokens, skip_special_tokens=True))
    return answers


def test_adapters_reach_a_replica_and_the_one_that_replaces_it(llm, base, tmp_path):
    adapters = [save_adapter(tmp_path / str(seed), linear_modules(base), seed) for seed in (1, 2)]
    bad = save_adapter(tmp_path / "bad", linear_modules(base), r=17)
    paths = [bad.path, tmp_path / "absent", *(each.path for each in adapters)]
    requests = [*(LoRARequest("one name", 1, path) for path in paths), None]

    def check():
        too_large, absent, *others = llm.generate([random_prompt(20)] * 5, GREEDY, lora_request=requests)
        assert "max_lora_rank is 16" in too_large.outputs[0].error
        assert "absent is not a folder" in absent.outputs[0].error
        assert_each_is_merged(others, [*adapters, None], base)

    check()
    adapters[0] = save_adapter(adapters[0].path, linear_modules(base), 3)  # Trained further, in the same folder.
    check()
    llm.reset_prefix_cache()  # Otherwise equal requests would not reach the new worker.
    os.kill(killed := llm.stats().replicas[0].pid, signal.SIGKILL)
    check()
    wait_for(lambda: llm.stats().replicas[0].pid != killed)


def test_a_call_that_cannot_be_meant(llm, tmp_path):
    for given, message in [
        ("path", "lora_request must be a LoRARequest or a list"),
        ([None], "there are 2 prompts but 1 in lora_request"),
        (LoRARequest("a", 1, tmp_path), "all 2 requests failed; .* has no adapter_config.json"),
    ]:
        with pytest.raises(ValueError, match=message):
            llm.generate(["a", "b"], lora_request=given)


def test_a_dataset(llm, model, base, tmp_path):
    saved, texts = save_adapter(tmp_path, linear_modules(base), 4), numbered(2)["text"]
    rows = llm.map_dataset(ray.data.from_items([{"text": text} for text in texts]), lora=saved.path, **TASK).take_all()
    expected = answers_of(saved.merged(base), model, texts)
    assert {row["text"]: row["generated_text"] for row in rows} == dict(zip(texts, expected, strict=True))


def test_a_job_knows_its_adapter_by_its_content(private_ray, model, base, tmp_path):
    write_input(tmp_path, table := numbered(3))
    saved = save_adapter(tmp_path / "adapter", linear_modules(base), 5, r=24)
    places = {"model": model, "input": tmp_path / "in.parquet", "output": tmp_path / "out"}

    def job(lora):
        return BatchJob(**places, **TASK, lora=lora, engine=ENGINE | {"cpus_per_replica": 1})

    job(saved.path).run(use_tqdm=False)
    expected = answers_of(saved.merged(base), model, table["text"])
    assert pq.read_table(tmp_path / "out")["generated_text"].to_pylist() == expected
    assert expected != answers_of(base, model, table["text"])
    assert json.loads((tmp_path / "out/_manifest.json").read_text())["lora"] == saved.read().key

    moved = shutil.move(saved.path, tmp_path / "moved")
    assert job(moved).run(use_tqdm=False).resumed_rows == 3
    save_adapter(moved, linear_modules(base), 6, r=24)
    for lora, message in [(moved, "the adapter differs"), (None, "lora was .* and is now not set")]:
        with pytest.raises(ValueError, match=message):
            job(lora).run(use_tqdm=False)


def test_a_misfit_is_found_before_any_row_runs(llm, tmp_path):
    write_input(tmp_path, numbered(1))
    saved = save_adapter(tmp_path / "adapter", {"model.layers.0.mlp.up_proj": (8, 8)})
    with pytest.raises(ValueError, match="it was made for another model"):
        plan(tmp_path, lora=saved.path).adapters[saved.path].attach(llm._deployment.client)


def test_the_flag_and_the_key(tmp_path):
    (tmp_path / "adapter").mkdir()
    (file := tmp_path / "job.yaml").write_text("lora: adapter\n")
    unset = {flag.field: None for flag in job_flags()}
    assert job_arguments(file, job_flags(), unset)["lora"] == str(tmp_path / "adapter")
    assert job_arguments(file, job_flags(), unset | {"lora": "other"})["lora"] == "other"


@pytest.mark.parametrize(("lora", "message"), [(3, "must be a folder"), ("s3://k:secret@b/a", "and not a URI$")])
def test_a_lora_that_is_no_place(tmp_path, lora, message):
    with pytest.raises(ValueError, match=message):
        plan(tmp_path, lora=lora)
