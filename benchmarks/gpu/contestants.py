"""The seconds that each engine takes for each load, after a warm-up on other prompts."""

import logging
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from .workloads import CONCURRENCY, Load

Answer = Callable[[list[list[int]]], list[int]]
"""From prompts to the lengths of their answers."""


def time_rayform(folder: str, loads: list[Load], device: torch.device, dtype: torch.dtype) -> list[float]:
    # Imported here, so that the rest runs on a machine that lacks the engine's other dependencies.
    from rayform import SamplingParams, StructuredOutputsParams
    from rayform.actors.engine.engine import Engine
    from rayform.actors.grammar.compiler import compile_grammar
    from rayform.actors.grammar.constraint import Constraint
    from rayform.params.config import EngineConfig
    from rayform.params.requests import Request, TokensPrompt

    logging.getLogger("rayform").addHandler(_RaiseWarnings(logging.WARNING))
    settings = {"device": device.type, "dtype": dtype, "max_num_seqs": CONCURRENCY, "max_model_len": 1024}
    engine = Engine(EngineConfig.from_arguments(folder, load_format="dummy", **settings))

    def answer(load: Load, prompts: list[list[int]]) -> list[int]:
        # The pattern takes a mask for every token, forces none, and is not met before max_tokens.
        letters = StructuredOutputsParams(regex=f"[a-z ]{{{load.answer + 1}}}") if load.masked else None
        grammar = letters and compile_grammar(letters, engine.vocabulary, len(prompts))
        constraint = grammar and Constraint(grammar, engine.vocabulary)
        sampling = {"temperature": load.temperature, "top_p": load.top_p, "max_tokens": load.answer}
        params = SamplingParams(**sampling, ignore_eos=True, structured_outputs=letters)
        for index, prompt in enumerate(prompts):
            engine.add(index, Request(TokensPrompt(prompt), params), index, constraint)
        lengths = []
        while engine.busy:
            lengths += [len(output.outputs[0].token_ids) for output in engine.step()]
        return lengths

    return [_seconds(partial(answer, load), load, engine.vocabulary.size) for load in loads]


def time_transformers(folder: str, loads: list[Load], device: torch.device, dtype: torch.dtype) -> list[float]:
    """Its continuous batching, with its defaults. It gets no constraint."""
    with device:
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype).eval()
    # By default it takes most of the memory, which on a CPU is the whole machine's.
    batching = None if device.type == "cuda" else ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256)

    def answer(load: Load, prompts: list[list[int]]) -> list[int]:
        sampling = {"do_sample": True, "temperature": load.temperature, "top_p": load.top_p, "top_k": 0}
        settings = GenerationConfig(max_new_tokens=load.answer, eos_token_id=-1, **sampling if load.temperature else {})
        outputs = model.generate_batch(prompts, settings, batching, progress_bar=False, persistent_manager=True)
        return [len(output.generated_tokens) for output in outputs.values()]

    seconds = []
    for load in loads:
        seconds.append(_seconds(partial(answer, load), load, model.config.vocab_size))
        model.destroy_cached_continuous_batching_manager()  # It would keep this load's way of sampling.
    return seconds


def _seconds(answer: Answer, load: Load, vocab_size: int) -> float:
    answer(load.prompts(vocab_size, seed=1))  # A whole load, since transformers sizes its cache by the first.
    prompts, start = load.prompts(vocab_size, seed=0), time.perf_counter()
    lengths = answer(prompts)
    seconds = time.perf_counter() - start
    if lengths != [load.answer] * load.requests:
        raise RuntimeError(f"{load.name} got {sum(lengths)} tokens, and not {load.answer * load.requests}")
    return seconds


class _RaiseWarnings(logging.Handler):
    """An engine that has fallen back must not pass for the tuned one."""

    def emit(self, record: logging.LogRecord) -> None:
        raise RuntimeError(record.getMessage())
