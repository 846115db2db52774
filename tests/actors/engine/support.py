"""Running the bare engine, and tiny models to run it on."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rayform import SamplingParams
from rayform.actors.engine.engine import Engine
from rayform.actors.grammar.compiler import compile_grammar
from rayform.actors.grammar.constraint import Constraint
from rayform.params.config import EngineConfig
from rayform.params.requests import ChatPrompt, Request, TextPrompt, TokensPrompt

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
TINY = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def start(model, **arguments):
    cache = 2**28 if model in (SMOL, GPT2) else 2**24  # Claiming memory is much of a tiny model's start.
    defaults = {"dtype": "float32", "device": "cpu", "cpus_per_replica": 1, "kv_cache_memory_bytes": cache}
    return Engine(EngineConfig.from_arguments(model, **defaults | arguments))


@functools.cache
def small_tokenizer():
    """SmolLM2's kind of tokenizer and its chat template, with a few hundred tokens."""
    text = ['{"name": "the answer is yes", "count": 10, "open": true, "tags": [null, false]} no\n\nthinking'] * 4
    return AutoTokenizer.from_pretrained(SMOL).train_new_from_iterator(text, 330, show_progress=False)


def save_tiny(folder, model_type="llama", extra_tokens=(), **changes):
    """A random model in `folder`, whose vocabulary is padded past its tokenizer's."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TINY | changes)).eval()
    with torch.no_grad():  # Norms start as ones and biases as zeros, which would hide a kernel that skips them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += torch.randn_like(parameter) / 8
    model.save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(extra_tokens))
    tokenizer.save_pretrained(folder)
    return str(folder)


def reference_model(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation="eager").eval()


@torch.no_grad()
def reference_logits(model, tokens):
    return model(torch.tensor([tokens]), use_cache=False).logits[0]


def submit(engine, request_id, prompt, params, *, stream=False, uses=1):
    if isinstance(prompt, str):
        prompt = TextPrompt(prompt)
    elif isinstance(prompt, list):
        prompt = ChatPrompt(prompt) if prompt and isinstance(prompt[0], dict) else TokensPrompt(prompt)
    constraint = None
    if params and params.structured_outputs:
        constraint = Constraint(compile_grammar(params.structured_outputs, engine.vocabulary, uses), engine.vocabulary)
    engine.add(request_id, Request(prompt, params, stream=stream), request_id, constraint)


def drain(engine):
    outputs = []
    while engine.busy:
        outputs += engine.step()
    pool = engine.scheduler.pool
    assert pool.available == pool.size, "blocks leaked"
    return outputs


def generate(engine, prompts, params, **options):
    every = params if isinstance(params, list) else [params] * len(prompts)
    for index, (prompt, own) in enumerate(zip(prompts, every, strict=True)):
        submit(engine, index, prompt, own, **options)
    return sorted(drain(engine), key=lambda output: int(output.request_id))


def complete(engine, prompt, uses=1, **fields):
    """The one sample of one request."""
    [output] = generate(engine, [prompt], SamplingParams(**fields), uses=uses)
    [sample] = output.outputs
    return sample


def encode(engine, text):
    """The text's tokens, where <think> and its like are tokens of their own."""
    return engine._inputs._tokenizer.encode(text, add_special_tokens=False)


def script(tokens):
    """A logits processor that makes the model want these tokens, where its mask allows them."""

    def want(output, logits):
        if len(output) < len(tokens):
            logits[tokens[len(output)]] += 1000
        return logits

    return [want]
