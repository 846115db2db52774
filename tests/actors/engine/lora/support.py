"""Random adapters as PEFT saves them, and transformers' model with one merged into it."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers.pytorch_utils import Conv1D

from rayform import SamplingParams
from rayform.actors.engine.models.lora.files import AdapterFiles
from rayform.params.requests import Request, TokensPrompt
from tests.actors.engine.support import drain, reference_logits

WITHOUT_SLOTS = ("lm_head", "gate", "router", "router.proj", "kv_b_proj")


def greedy(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)


GREEDY = greedy(6)


@dataclass
class Saved:
    path: str
    changes: dict[str, torch.Tensor]
    """What it adds to each module's weight."""

    def read(self):
        return AdapterFiles.find(self.path).read()

    def merged(self, model):
        model = copy.deepcopy(model)
        with torch.no_grad():
            for name, change in self.changes.items():
                module = model.get_submodule(name)
                module.weight += change.T if isinstance(module, Conv1D) else change
        return model


def linear_modules(model, *endings):
    """The text decoder's that can have slots, or those of them with one of these endings."""
    own = set(model.get_decoder().modules())
    return {
        name: module.weight.shape[:: -1 if isinstance(module, Conv1D) else 1]
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear | Conv1D) and module in own
        if not f".{name}".endswith(tuple(f".{each}" for each in WITHOUT_SLOTS)) and name.endswith(endings or "")
    }


def save_adapter(folder, modules, seed=0, *, scales=None, ranks=None, extra=None, size=0.1, **options):
    """`scales` and `ranks` are what the options mean for each module, as the test has worked them out."""
    options = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "bias": "none"} | options
    generator, tensors, changes = torch.Generator().manual_seed(seed), {}, {}
    for name, (outputs, inputs) in modules.items():
        rank = ranks(name) if ranks else options["r"]
        a, b = (torch.randn(shape, generator=generator) * size for shape in ((rank, inputs), (outputs, rank)))
        tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        changes[name] = (scales(name) if scales else options["lora_alpha"] / rank) * b @ a
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(tensors | (extra or {}), Path(folder, "adapter_model.safetensors"))
    Path(folder, "adapter_config.json").write_text(json.dumps(options))
    return Saved(str(folder), changes)


def two_adapters(base, folder):
    modules = linear_modules(base)
    return [save_adapter(folder / "one", modules, 1, size=0.05), None, save_adapter(folder / "two", modules, 2, r=3)]


def run(engine, prompts, adapters, params=GREEDY):
    read = {id(saved): saved and saved.read() for saved in adapters}
    for index, (prompt, saved) in enumerate(zip(prompts, adapters, strict=True)):
        engine.add(index, Request(TokensPrompt(prompt), params, adapter=read[id(saved)]))
    return sorted(drain(engine), key=lambda output: int(output.request_id))


def assert_greedy(output, model, tolerance=2e-3):
    """Its tokens and their logprobs are those of transformers' model."""
    [sample], prompt = output.outputs, output.prompt_token_ids
    assert sample.error is None
    logits = reference_logits(model, prompt + sample.token_ids[:-1])[len(prompt) - 1 :]
    assert sample.token_ids == logits.argmax(-1).tolist()
    logprobs = [step[token].logprob for step, token in zip(sample.logprobs, sample.token_ids, strict=True)]
    assert (torch.tensor(logprobs) - logits.log_softmax(-1).amax(-1)).abs().max() < tolerance


def assert_each_is_merged(outputs, adapters, base):
    for output, saved in zip(outputs, adapters, strict=True):
        assert_greedy(output, saved.merged(base) if saved else base)


def random_prompt(length, seed=0):
    return torch.randint(3, 250, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
