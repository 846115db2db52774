"""Tiny random pooling models, and their vectors from the bare engine."""

import json
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from rayform import PoolingParams
from rayform.actors.engine.engine import new_engine
from rayform.params.config import EngineConfig
from rayform.params.requests import Request, TextPrompt

WORDS = ["<s>", "<pad>", "</s>", "<unk>", *"abcdefghijklmnopqrstuvwxyz"]
SIZES = {"vocab_size": len(WORDS), "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
OWN_SETTINGS = {
    "distilbert": {"hidden_dim": 80},
    "modernbert": {"local_attention": 20, "cls_token_id": 0, "sep_token_id": 2, "classifier_pooling": "mean"},
    "qwen3": {"num_key_value_heads": 1, "head_dim": 16},
}


def text_of(length, seed=0):
    return " ".join(np.random.default_rng(seed).choice(WORDS[4:], length))


def tokenizer(has_types=False):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.BertProcessing(("</s>", 2), ("<s>", 0))
    names = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", model_input_names=names)


def save_pooler(folder, model_type="bert", labels=None, files=None, **changes):
    """Save a random model with the JSON `files` of sentence-transformers, and return transformers' own."""
    torch.manual_seed(0)
    settings = SIZES | TOKENS | {"intermediate_size": 80, "max_position_embeddings": 300, "initializer_range": 0.2}
    settings |= OWN_SETTINGS.get(model_type, {}) | ({"num_labels": labels} if labels else {}) | changes
    auto = AutoModelForSequenceClassification if labels else AutoModel
    model = auto.from_config(AutoConfig.for_model(model_type, **settings)).eval()
    with torch.no_grad():  # Norms start as ones and biases as zeros, which would hide a kernel that skips them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += torch.randn_like(parameter) / 8
    model.save_pretrained(folder)
    tokenizer(has_types=model_type == "bert").save_pretrained(folder)
    for name, content in (files or {}).items():
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_text(json.dumps(content))
    return model.requires_grad_(False)


def modules(pooling, *later):
    kinds = ["Transformer", "Pooling", *later]
    listed = [
        {"path": f"{index}_{kind}" if index else "", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    return {"modules.json": listed, "1_Pooling/config.json": pooling}


def states_of(model, text):
    return model.base_model(**tokenizer()(text, return_tensors="pt")).last_hidden_state[0]


def start(folder, **arguments):
    return new_engine(EngineConfig.from_arguments(folder, **{"device": "cpu", "cpus_per_replica": 1} | arguments))


def run(engine, requests):
    for position, request in enumerate(requests):
        engine.add(position, request)
    outputs = []
    while engine.busy:
        outputs += engine.step()
    return sorted(outputs, key=lambda output: int(output.request_id))


def outputs_of(engine, texts, task="embed", **params):
    prompts = [TextPrompt(text) if isinstance(text, str) else text for text in texts]
    return run(engine, [Request(prompt, pooling=PoolingParams(task=task, **params)) for prompt in prompts])


def vectors(engine, texts, task="embed", **params):
    outputs = outputs_of(engine, texts, task, **params)
    assert [output.outputs[0].error for output in outputs] == [None] * len(texts)
    return torch.tensor(np.stack([np.frombuffer(output.pooled, np.float32) for output in outputs]))
