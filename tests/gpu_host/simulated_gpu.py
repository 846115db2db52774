"""The real engine on a null GPU that takes an H100's time for Qwen3-8B, and whose draws spell realistic answers."""

import ctypes
import json
import random
from unittest import mock

import numpy as np

from benchmarks.gpu.roofline import work
from benchmarks.gpu.workloads import MODELS, Load
from rayform.actors.engine.execution.model_runner import ModelRunner
from rayform.actors.engine.models.decoder import Decoder
from rayform.actors.engine.sampling import sampler
from rayform.actors.worker import real_engine
from rayform.kernels.batch import BLOCK_SIZE, NO_BLOCK

SHAPE = MODELS["qwen3-8b"]
FLOPS_PER_SECOND, BYTES_PER_SECOND = 600e12, 2.7e12
"""Three fifths and four fifths of an H100's rated peaks."""
HEAD = SHAPE["hidden_size"] * SHAPE["vocab_size"]
LAYERS = work(SHAPE, Load("one token", requests=1, shared=0, own=1, answer=1))[0] / 2 - HEAD
CACHED_BYTES = 2 * 2 * SHAPE["num_hidden_layers"] * SHAPE["num_key_value_heads"] * SHAPE["head_dim"]

FIELDS = {
    "name": {"type": "string"},
    "kind": {"enum": ["pub", "restaurant", "coffee shop"]},
    "rating": {"type": "integer", "minimum": 1, "maximum": 5},
    "family_friendly": {"type": "boolean"},
    "summary": {"type": "string"},
}
TABLE = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SCHEMAS = {"table": TABLE, "matcher": TABLE | {"properties": FIELDS | {"branch": {"$ref": "#"}}}}
"""No table can hold a recursive schema."""
WORDS = "the old mill by a river serves cheap French food near city centre with good reviews".split()  # noqa: SIM905


def answer(rng):
    values = " ".join(rng.choices(WORDS, k=3)), rng.choice(FIELDS["kind"]["enum"]), rng.randint(1, 5)
    values += rng.random() < 0.5, " ".join(rng.choices(WORDS, k=rng.randint(10, 40)))
    return json.dumps(dict(zip(FIELDS, values, strict=True)))


def product_seconds(weights, rows):
    """The longer of its arithmetic and reading its weights."""
    return max(2 * weights * rows / FLOPS_PER_SECOND, 2 * weights / BYTES_PER_SECOND)


def attention_seconds(batch):
    """It reads each block once."""
    blocks = np.count_nonzero(np.bincount(batch.block_tables.ravel() - NO_BLOCK)[1:])
    return blocks * BLOCK_SIZE * CACHED_BYTES / BYTES_PER_SECOND


def simulated_engine(config):
    engine, rng = real_engine(config), random.Random(0)
    answers = [engine.vocabulary.spell(answer(rng).encode()) for _ in range(97)]
    driver = ctypes.PyDLL("libcuda.so.1")
    forward, logits, deliver = ModelRunner.forward, Decoder.logits, sampler._deliver

    def occupy(seconds):
        driver.null_occupy(ctypes.c_long(int(1e9 * seconds)))

    def timed_forward(runner, inputs, *late):
        """The device starts only once all of it is launched, which for a step with no graph is too late."""
        states = forward(runner, inputs, *late)
        occupy(product_seconds(LAYERS, len(inputs.tokens)) + attention_seconds(*inputs.batches.values()))
        return states

    def timed_logits(model, states, masks):
        occupy(product_seconds(HEAD, len(states)))
        return logits(model, states, masks)

    def deliver_answers(draws, reporting, tokens):
        for sample, row in draws.rows.items():
            if sample.active:
                tokens[row] = answers[sample.request.id % len(answers)][len(sample.output)]
        deliver(draws, reporting, tokens)

    mock.patch.object(ModelRunner, "forward", timed_forward).start()
    mock.patch.object(Decoder, "logits", timed_logits).start()
    mock.patch.object(sampler, "_deliver", deliver_answers).start()
    return engine
