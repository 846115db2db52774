"""The names and forms that programs written for vLLM use."""

import argparse
import copy
import dataclasses
import json
import pickle

import msgspec
import pytest

import rayform
from rayform import EngineArgs, SamplingParams
from rayform.inputs import TextPrompt, TokensPrompt
from rayform.jobs.api.llm_arguments import read_prompts
from rayform.outputs import CompletionOutput, Logprob, RequestOutput
from rayform.params import requests, wire
from rayform.params.config import EngineConfig
from tests.jobs.steps.support import task_of

HARMLESS = {
    "disable_log_stats": True,
    "disable_log_requests": True,
    "swap_space": 4,
    "cpu_offload_gb": 0,
    "tokenizer_mode": "auto",
    "disable_custom_all_reduce": True,
    "distributed_executor_backend": "ray",
    "pipeline_parallel_size": 1,
    "quantization": None,
    "kv_cache_dtype": "auto",
    "enable_lora": False,
    "skip_tokenizer_init": False,
}


@pytest.fixture
def output():
    sample = CompletionOutput(0, "a", [7], -0.5, [{7: Logprob(-0.5, 1, "a")}], "stop", valid=True)
    return wire.decode_output(wire.encode_output(RequestOutput("0", "b", [8], [sample], finished=True)))


def test_outputs_give_their_fields_by_name(output):
    [sample] = output.outputs
    entry = {"logprob": -0.5, "rank": 1, "decoded_token": "a"}
    assert dataclasses.asdict(sample.logprobs[0][7]) == vars(sample.logprobs[0][7]) == entry
    assert dataclasses.asdict(sample) == vars(sample) | {"logprobs": [{7: entry}]}
    assert (vars(sample)["stop_reason"], vars(output)["metrics"], vars(output)["outputs"]) == (None, None, [sample])
    assert json.loads(json.dumps(output, default=vars))["outputs"][0]["logprobs"] == [{"7": entry}]
    assert dataclasses.replace(sample, text="c").text == "c"


def test_outputs_are_still_structs(output):
    assert pickle.loads(pickle.dumps(output)) == copy.deepcopy(output) == output
    assert msgspec.json.decode(msgspec.json.encode(output), type=RequestOutput) == output
    plain = msgspec.to_builtins(msgspec.structs.replace(output.outputs[0], text="c"))
    assert (plain["text"], plain["logprobs"], "error" in plain) == ("c", [{7: [-0.5, 1, "a"]}], False)


def test_harmless_engine_arguments_are_dropped():
    assert EngineConfig.from_arguments("m", **HARMLESS, dtype="half") == EngineConfig(model="m", dtype="float16")


def test_all_other_engine_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="not supported") as refusal:
        EngineConfig.from_arguments("m", **HARMLESS | {"kv_cache_dtype": "fp8", "swap_spce": 1, "max_model_length": 9})
    for part in ("kv_cache_dtype is not supported as 'fp8', only as 'auto'", "mean swap_space?", "mean max_model_len?"):
        assert part in str(refusal.value)


@pytest.mark.parametrize("as_dict", [dataclasses.asdict, vars])
def test_engine_args_are_the_arguments_of_llm(as_dict):
    args = dataclasses.replace(EngineArgs(model="m", replicas=(0, 2), **HARMLESS), max_model_len=64)
    assert EngineConfig.from_arguments(**as_dict(args)) == EngineConfig(model="m", replicas=(0, 2), max_model_len=64)
    assert pickle.loads(pickle.dumps(args)) == args
    with pytest.raises(TypeError, match="max_model_length"):
        EngineArgs(model="m", max_model_length=64)


def test_engine_args_as_flags():
    parser = EngineArgs.add_cli_args(argparse.ArgumentParser())
    parser.set_defaults(model="m")
    assert EngineConfig.from_arguments(**vars(parser.parse_args([]))) == EngineConfig(model="m")
    parser.add_argument("--own")
    flags = "--own 1 --revision 12 --seed 3 --gpu-memory-utilization 0.5 --no-enable-prefix-caching --disable-log-stats"
    args = EngineArgs.from_cli_args(parser.parse_args(flags.split()))
    expected = EngineConfig(model="m", revision="12", seed=3, gpu_memory_utilization=0.5, enable_prefix_caching=False)
    assert EngineConfig.from_arguments(**vars(args)) == expected


def test_max_completion_tokens_takes_the_place_of_max_tokens():
    assert SamplingParams(max_completion_tokens=99, min_tokens=20) == SamplingParams(max_tokens=99, min_tokens=20)
    task = task_of({"prompt": "a", "sampling_params": {"max_completion_tokens": 5}})
    assert task.as_data()["sampling_params"] == {"max_tokens": 5, "seed": 0}
    with pytest.raises(ValueError, match="max_completion_tokens must be at least 1"):
        SamplingParams(max_completion_tokens=0)


def test_vllms_prompt_classes():
    given = read_prompts([TextPrompt(prompt="a"), TokensPrompt(prompt_token_ids=[1])], True, {})
    assert given.prompts == [requests.TextPrompt("a"), requests.TokensPrompt([1])]
    assert (rayform.TokensPrompt, rayform.RequestOutput) == (TokensPrompt, RequestOutput)


def test_odd_arguments_are_value_errors():
    with pytest.raises(ValueError, match="temperature must be a finite number"):
        SamplingParams(temperature=10**400)
    with pytest.raises(ValueError, match="cls is not supported"):
        EngineConfig.from_arguments("m", cls=1)
    with pytest.raises(ValueError, match=r"^secrets must be names [^=]*$"):
        EngineConfig.from_arguments("m", secrets=["HF_TOKEN=abc"])
