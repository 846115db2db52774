import pickle
import subprocess
import sys

import msgspec
import numpy as np
import pydantic
import pytest

from rayform import CompletionOutput, ConstraintError, RequestOutput, SamplingParams, StructuredOutputsParams
from rayform.params.config import EngineConfig
from rayform.params.wire import decode_output, encode_output
from rayform.sampling_params import GuidedDecodingParams, RequestOutputKind


class Answer(pydantic.BaseModel):
    result: int


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "n": [0, 16385, 1.0, True],
        "presence_penalty": [2.1, "1"],
        "frequency_penalty": [-2.1],
        "repetition_penalty": [0, float("inf")],
        "temperature": [-0.1, None, float("nan")],
        "top_p": [0, 1.1],
        "top_k": [-2, 2.5],
        "min_p": [-0.1, 1.1],
        "seed": ["x", 2**64],
        "stop": ["", [1], 5],
        "stop_token_ids": [[-1], "12", 3],
        "ignore_eos": ["no"],
        "max_tokens": [0, 2.5],
        "min_tokens": [-1, 17],
        "logprobs": [-2],
        "prompt_logprobs": ["all"],
        "logits_processors": [[1], print],
        "truncate_prompt_tokens": [0, -2],
        "output_kind": ["delta"],
        "structured_outputs": ["a|b"],
        "logit_bias": [{"a": 1}, {1: "a"}, [1], {1: float("nan")}],
        "allowed_token_ids": [[], [1.5]],
        "bad_words": [[""]],
        "thinking_token_budget": [-2, True],
    }.items(),
)
def test_a_bad_value_is_refused_by_the_name_of_its_field(field, values):
    for value in values:
        with pytest.raises(ValueError, match=rf"\b{field}\b.* must be"):
            SamplingParams(**{field: value})


def test_fields_that_contradict_each_other_or_are_not_supported():
    with pytest.raises(ValueError, match="n must be 1 at temperature 0"):
        SamplingParams(n=2, temperature=0)
    with pytest.raises(ValueError, match="detokenize"):
        SamplingParams(stop="a", detokenize=False)
    with pytest.raises(TypeError, match="best_of"):
        SamplingParams(best_of=2)


def test_values_are_normalized_as_in_vllm():
    params = SamplingParams(temperature=0, top_p=0.5, top_k=3, min_p=0.1, seed=-1, stop="a", logprobs=True)
    assert params == SamplingParams(temperature=0, stop=["a", "a"], logprobs=1, bad_words=None)
    with pytest.warns(UserWarning, match="0 is greedy"):
        assert SamplingParams(temperature=1e-9).temperature == 0.01
    relaxed = SamplingParams.from_optional(temperature=None, max_tokens=None, logit_bias={"5": 1000})
    assert relaxed == SamplingParams(max_tokens=None, logit_bias={5: 100})


def test_params_cross_as_msgspec_bytes_without_their_defaults():
    assert msgspec.json.encode(SamplingParams()) == b"{}"
    params = SamplingParams(
        top_k=np.int64(3),
        top_p=np.float32(0.5),
        allowed_token_ids=np.arange(3),
        logit_bias={1: -float("inf")},
        output_kind=RequestOutputKind.DELTA,
        structured_outputs=StructuredOutputsParams(json=Answer),
    )
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(params), type=SamplingParams) == params
    assert pickle.loads(pickle.dumps(params)) == params.clone() == params
    assert params.clone().logit_bias is not params.logit_bias


def test_the_older_spelling_moves_into_the_newer():
    params = SamplingParams(guided_decoding=GuidedDecodingParams(json=Answer, backend="outlines"))
    assert params == SamplingParams(structured_outputs=StructuredOutputsParams(json=Answer.model_json_schema()))
    assert GuidedDecodingParams.from_optional(json=None) is None
    assert GuidedDecodingParams.from_optional(json=None, regex="a").regex == "a"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "got none"),
        ({"regex": "a", "choice": ["a"]}, "got regex and choice"),
        ({"choice": []}, "non-empty list"),
        ({"choice": "ab"}, "non-empty list"),
        ({"choice": ["a", 1]}, r"choice\[1\]"),
        ({"json": " "}, "json is empty"),
        ({"json": [1]}, "must be a dict"),
        ({"json_object": False}, "must be True"),
        ({"structural_tag": "{}"}, "structural_tag is not supported"),
        ({"regex": "a", "score_choices": True}, "needs choice"),
    ],
)
def test_a_bad_constraint(fields, message):
    with pytest.raises(ConstraintError, match=message):
        StructuredOutputsParams(**fields)


def test_as_a_field_of_a_pydantic_model():
    class Settings(pydantic.BaseModel):
        sampling: SamplingParams

    settings = Settings(sampling={"temperature": "0.5", "logit_bias": {1: 2}, "structured_outputs": {"choice": ["a"]}})
    assert settings.sampling == SamplingParams(temperature=0.5, logit_bias={1: 2}, structured_outputs={"choice": ["a"]})
    assert Settings.model_validate_json(settings.model_dump_json()) == Settings(sampling=settings.sampling) == settings
    assert Settings(sampling=SamplingParams(top_k=3)).model_dump() == {"sampling": {"top_k": 3}}
    assert "top_p" in Settings.model_json_schema()["properties"]["sampling"]["properties"]
    for fields in ({"top_p": 2}, {"top_k": "many"}, {"topk": 3}):
        with pytest.raises(pydantic.ValidationError, match=next(iter(fields))):
            Settings(sampling=fields)


def test_engine_arguments():
    config = EngineConfig.from_arguments("m", dtype="half", replicas=[0, 2], reasoning_parser="")
    assert (config.dtype, config.replica_range, config.reasoning_parser) == ("float16", (0, 2), None)
    inner = {"backend": "guidance", "disable_any_whitespace": True, "reasoning_parser": "qwen3"}
    config = EngineConfig.from_arguments("m", structured_outputs_config=inner, max_model_len=-1, hf_overrides={})
    assert config == EngineConfig(model="m", reasoning_parser="qwen3")
    assert EngineConfig(model="m", enable_reasoning=False).reasoning_parser == "none"
    for arguments, message in [
        ({"max_model_length": 5}, "did you mean max_model_len"),
        ({"quantization": "bitsandbytes"}, "quantization must be one of"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype is not supported"),
        ({"replicas": (3, 2)}, "maximum of replicas"),
        ({"structured_outputs_config": {"enable_in_reasoning": True}}, "does not support enable_in_reasoning=True"),
        ({"structured_outputs_config": {"backnd": "auto"}}, "each key of structured_outputs_config must be one of"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"enable_reasoning": True}, "reasoning_parser must be one of"),
    ]:
        with pytest.raises(ValueError, match=message):
            EngineConfig.from_arguments("m", **arguments)


@pytest.mark.parametrize("value", [10**30, {"a": [0.1, None]}, "text", False])
def test_any_parsed_value_crosses_unchanged(value):
    output = RequestOutput("0", None, [1], [CompletionOutput(0, "", [2], valid=True, parsed=value)], finished=True)
    assert decode_output(encode_output(output)) == output


def test_importing_loads_neither_torch_nor_ray():
    program = "import sys; from rayform import SamplingParams; print({'torch', 'ray'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"
