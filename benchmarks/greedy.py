"""Compare a model's greedy tokens in float32 with transformers'. Only one copy of it is in memory at a time.

python benchmarks/greedy.py [MODEL]
"""

import gc
import sys

import torch
from transformers import AutoModelForCausalLM

from rayform import SamplingParams
from rayform.actors.engine.engine import Engine
from rayform.params.config import EngineConfig
from rayform.params.requests import ChatPrompt, Request

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
QUESTIONS = [
    "Why does ice float?",
    "Write a Python function that reverses a list.",
    "Translate to French: the parcel arrived two days late.",
    "What is 17 times 23? Show your work.",
]
PARAMS = SamplingParams(temperature=0, max_tokens=32)


def own_tokens(model: str) -> list[tuple[list[int], list[int]]]:
    """Return the tokens of each prompt and of its answer."""
    engine = Engine(EngineConfig(model=model, dtype="float32", max_model_len=256, kv_cache_memory_bytes=2**29))
    for index, question in enumerate(QUESTIONS):
        engine.add(index, Request(ChatPrompt([{"role": "user", "content": question}]), PARAMS))
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return [(output.prompt_token_ids, output.outputs[0].token_ids) for output in outputs]


@torch.inference_mode()
def main(model: str = MODEL) -> int:
    answers = own_tokens(model)
    gc.collect()
    reference, same = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32), 0
    for prompt, answer in answers:  # If each token is the likeliest after those before it, greedy decoding gives them.
        logits = reference(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
        same += int((logits.argmax(-1) == torch.tensor(answer)).sum())
    total = sum(len(answer) for _, answer in answers)
    print(f"{model}: {same} of {total} tokens in {len(answers)} chats are transformers'")
    return same != total


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
