"""For each format of weights: how far a model's logprobs are from its dense twin's, and its memory against its disk.

    PYTHONPATH=. python benchmarks/quantization.py [--formats awq gptq] [--dtypes float32 bfloat16]

The twin holds exactly the values that the codes stand for, and transformers runs it in float32. So the difference is
the engine's error, and not what the format loses. It is the mean over the tokens of some of the workloads' prompts.
"""

import argparse
import gc
import json
import random
import tempfile
from pathlib import Path
from types import FunctionType, ModuleType

import numpy as np
import torch
import workloads
from transformers import AutoModelForCausalLM, AutoTokenizer

from rayform import SamplingParams
from rayform.actors.engine.engine import Engine
from rayform.params.config import EngineConfig
from rayform.params.requests import Request, TokensPrompt
from tests.actors.engine.models.formats import quantize

GROUPS = {"w8a8": 64, "fp8-rows": 64, "fp8-blocks": 128, "w4a16": 64, "awq": 64, "gptq": 64}


def prompts() -> list[list[int]]:
    tokenizer, rng = AutoTokenizer.from_pretrained(workloads.MODEL), random.Random(0)
    rows = [row for kind in (workloads.extract, workloads.classify, workloads.freeform) for row in kind(rng, 2)]
    return [tokenizer.apply_chat_template(row["messages"], return_dict=False) for row in rows]


def write(name: str, folder: str) -> tuple[str, str]:
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(workloads.MODEL).save_pretrained(f"{folder}/dense")
    return quantize.write(f"{folder}/dense", name, folder, group=GROUPS[name])


@torch.no_grad()
def twin_logprobs(twin: str, texts: list[list[int]]) -> torch.Tensor:
    model = AutoModelForCausalLM.from_pretrained(twin, dtype=torch.float32)
    rows = (model(torch.tensor([text])).logits[0].log_softmax(-1) for text in texts)
    return torch.cat([own[range(len(text) - 1), text[1:]] for own, text in zip(rows, texts, strict=True)])


def engine_logprobs(engine: Engine, texts: list[list[int]]) -> torch.Tensor:
    for index, text in enumerate(texts):
        engine.add(index, Request(TokensPrompt(text), SamplingParams(max_tokens=1, prompt_logprobs=0)), index, None)
    outputs = []
    while engine.busy:
        outputs += engine.step()
    outputs.sort(key=lambda output: int(output.request_id))
    pairs = (pair for each in outputs for pair in zip(each.prompt_logprobs, each.prompt_token_ids, strict=True))
    return torch.tensor([entries[token].logprob for entries, token in pairs if entries])


def held_bytes(engine: Engine) -> int:
    """Of every array that the model reaches, apart from its caches and the buffers of a step."""
    model = engine._runner.model
    seen = {id(each) for each in (model.kernels, model.workspace, model._logits, *model.caches)}
    sizes, waiting = {}, [model]
    while waiting:
        each = waiting.pop()
        if id(each) in seen or isinstance(each, type | ModuleType | FunctionType):
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor | np.ndarray):
            sizes[each.data_ptr() if isinstance(each, torch.Tensor) else each.ctypes.data] = each.nbytes
        else:
            waiting += gc.get_referents(each)
    return sum(sizes.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--formats", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16"])
    arguments, texts = parser.parse_args(), prompts()
    for name in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            quantized, twin = write(name, folder)
            expected, on_disk = twin_logprobs(twin, texts), Path(quantized, "model.safetensors").stat().st_size
            for dtype in arguments.dtypes:
                engine = Engine(EngineConfig(model=quantized, dtype=dtype, kv_cache_memory_bytes=2**28))
                figures = {
                    "tokens": len(expected),
                    "logprob_difference": round(float((engine_logprobs(engine, texts) - expected).abs().mean()), 5),
                    "megabytes_on_disk": round(on_disk / 1e6, 1),
                    "memory_over_disk": round(held_bytes(engine) / on_disk, 3),
                }
                print(json.dumps({"format": name, "dtype": dtype} | figures), flush=True)


if __name__ == "__main__":
    main()
