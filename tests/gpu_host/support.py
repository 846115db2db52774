"""Models of real shapes, whose weights take no memory on the null driver."""

from transformers import AutoConfig, AutoTokenizer

from benchmarks.gpu.workloads import MODELS
from tests.actors.engine.support import SMOL, start


def save_shape(folder, name, tokenizer=SMOL, **changes):
    """The vocabulary is the tokenizer's."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer)
    tokenizer.save_pretrained(folder)
    shape = MODELS[name] | {"vocab_size": len(tokenizer), "dtype": "bfloat16", "max_position_embeddings": 4096}
    AutoConfig.for_model(**shape | changes).save_pretrained(folder)
    return str(folder)


def start_on_gpu(model, **arguments):
    """With the defaults that a user gets."""
    return start(model, **{"device": "cuda", "dtype": "auto", "kv_cache_memory_bytes": None} | arguments)
