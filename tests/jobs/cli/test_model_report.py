"""What `rayform check` says of a model, from its config alone."""

import pytest
from transformers import AutoConfig, AutoTokenizer

from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.jobs.cli.model_report import model_report
from rayform.jobs.runner.settings import Settings
from tests.actors.engine.support import save_tiny, small_tokenizer


def report(folder, **arguments):
    settings = Settings.from_arguments({"model": folder, "input": "in", "output": "out", "prompt": "a", **arguments})
    return list(model_report(settings.steps.first, Checkpoint(settings.steps.first.engine)))


def described(folder, model_type, **changes):
    AutoConfig.for_model(model_type, dtype="bfloat16", **changes).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    return folder


def test_llama_2_7b(tmp_path):
    """It has 6.74 billion parameters, and half a MiB of keys and values for each token."""
    assert report(described(tmp_path, "llama")) == [
        "Model: llama, on rayform's fused layers",
        "Layers with a cache: 32 full",
        "Memory in bfloat16: weights 12.6 GiB; one sequence 512.0 MiB at 1,000 tokens and 1.0 GiB at 2,048 tokens",
    ]
    assert (
        "on each of 2 ranks: weights 6.5 GiB; one sequence 256.0 MiB"
        in report(tmp_path, engine={"tensor_parallel_size": 2})[2]
    )


@pytest.mark.parametrize(
    ("model_type", "changes", "caches", "memory"),
    [
        ("qwen3_5_text", {"num_hidden_layers": 4}, "3 recurrent, 1 full", "10.3 MiB at 1,000"),
        ("deepseek_v3", {"num_hidden_layers": 2}, "2 full", "2.2 MiB at 1,000"),  # 576 values a token and layer.
        ("gpt_oss", {"num_hidden_layers": 2}, "1 with a window of 128, 1 full", "2.5 MiB at 1,000"),
    ],
)
def test_each_kind_of_cache(tmp_path, model_type, changes, caches, memory):
    lines = report(described(tmp_path, model_type, **changes))
    assert lines[1].endswith(caches) and f"one sequence {memory}" in lines[2]


def test_a_type_without_a_family(tmp_path):
    lines = report(described(tmp_path, "gpt2"))
    assert "on transformers' layers" in lines[0] and "one sequence 36.0 MiB at 1,000" in lines[2]


def test_the_reasoning_parser_and_whether_the_model_thinks(tmp_path):
    folder = save_tiny(tmp_path, extra_tokens=["<think>", "</think>"])
    assert "Reasoning" not in report(folder)[-1]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template += "<think>{% if enable_thinking is false %}</think>{% endif %}"
    tokenizer.save_pretrained(folder)
    assert report(folder)[-1].startswith("Reasoning parser: qwen3; a constrained answer comes after thinking")
    assert report(folder, chat_template_kwargs={"enable_thinking": False})[-1].endswith("comes at once")
