"""What `quantization` costs: the KL divergence of its next tokens from those of transformers in float32.

    python benchmarks/rounding.py [WORKLOAD...] [--workloads FOLDER] [--rows 2]

It is the mean over every position of some rows' prompts, each followed by the answer that transformers gives.
"""

import argparse
import json
from typing import Any
from unittest import mock

import torch
import workloads
from transformers import AutoModelForCausalLM, AutoTokenizer

from rayform import SamplingParams
from rayform.actors.engine.engine import Engine
from rayform.params.config import EngineConfig
from rayform.params.requests import Request, TokensPrompt

ANSWER = 32


def engine_logits(engine: Engine, tokens: list[int]) -> torch.Tensor:
    """After each token but the last. `prompt_logprobs` has the engine compute them, in order."""
    model, steps = engine._runner.model, []
    compute = model.logits

    def record(*arguments: Any) -> torch.Tensor:
        logits = compute(*arguments)
        steps.append(logits.clone())
        return logits

    engine.add(0, Request(TokensPrompt(tokens), SamplingParams(max_tokens=1, prompt_logprobs=0)))
    with mock.patch.object(model, "logits", record):
        while engine.busy:
            engine.step()
    return torch.cat(steps)[: len(tokens) - 1]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    workloads.add_arguments(parser)
    parser.add_argument("--rows", type=int, default=2, help="of each workload")
    parser.add_argument("--dtype", default="auto")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(workloads.MODEL)
    model = AutoModelForCausalLM.from_pretrained(workloads.MODEL, dtype=torch.float32)
    chats = [row["messages"] for rows in workloads.load(arguments).values() for row in rows[: arguments.rows]]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt") for chat in chats]
    texts = [model.generate(**prompt, max_new_tokens=ANSWER, do_sample=False) for prompt in prompts]
    expected = torch.cat([model(text).logits[0, :-1].log_softmax(-1) for text in texts])
    for quantization in ("int8", "fp8"):
        engine = Engine(EngineConfig(model=workloads.MODEL, dtype=arguments.dtype, quantization=quantization))
        actual = torch.cat([engine_logits(engine, text[0].tolist()).log_softmax(-1) for text in texts])
        figures = {
            "tokens": len(actual),
            "kl": round(float((expected.exp() * (expected - actual)).sum(-1).mean()), 4),
            "same_top_token": round(float((expected.argmax(-1) == actual.argmax(-1)).float().mean()), 3),
        }
        print(json.dumps({"quantization": quantization} | figures), flush=True)


if __name__ == "__main__":
    main()
