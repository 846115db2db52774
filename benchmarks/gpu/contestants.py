"""The seconds that each engine takes to start, and for each load after a warm-up on other prompts.

Each imports its own engine, so that the others run on a machine that lacks it.
"""

import gc
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from .isolation import Figures
from .workloads import CONCURRENCY, MAX_MODEL_LEN, Load, Setting

Answer = Callable[[Load, list[list[int]]], list[list[int]]]
"""From prompts to their answers."""

WARM_UP_REQUESTS = 64


def time_rayform(setting: Setting) -> Iterator[Figures]:
    """Time each load, and then check the last answer of each greedy load that has no mask."""
    from .answers import check_answers

    texts: dict[Load, list[int]] = {}
    yield from _time_engine(setting, texts)
    gc.collect()  # The reference needs the engine's memory.
    yield from check_answers(setting, texts)


def _time_engine(setting: Setting, texts: dict[Load, list[int]]) -> Iterator[Figures]:
    from rayform import SamplingParams, StructuredOutputsParams
    from rayform.actors.engine.engine import Engine
    from rayform.actors.grammar.compiler import compile_grammar
    from rayform.actors.grammar.constraint import Constraint
    from rayform.params.config import EngineConfig
    from rayform.params.requests import Request, TokensPrompt

    logging.getLogger("rayform").addHandler(_RefuseFallbacks(logging.WARNING))
    start = time.perf_counter()
    engine = Engine(EngineConfig.from_arguments(setting.folder, device=setting.device, **_arguments(setting)))
    yield {"start_seconds": round(time.perf_counter() - start, 1)}

    def answer(load: Load, prompts: list[list[int]]) -> list[list[int]]:
        pattern = StructuredOutputsParams(regex=load.pattern) if load.masked else None
        grammar = pattern and compile_grammar(pattern, engine.vocabulary, len(prompts))
        constraint = grammar and Constraint(grammar, engine.vocabulary)
        params = SamplingParams(**load.sampling, structured_outputs=pattern)
        for index, prompt in enumerate(prompts):
            engine.add(index, Request(TokensPrompt(prompt), params), index, constraint)
        answers = {}
        while engine.busy:
            answers |= {int(output.request_id): list(output.outputs[0].token_ids) for output in engine.step()}
        if not (load.masked or load.temperature):
            texts[load] = prompts[-1] + answers[len(prompts) - 1]
        return list(answers.values())

    for load in setting.loads:
        yield _time(answer, load, engine.vocabulary.size, WARM_UP_REQUESTS)


def time_vllm(setting: Setting) -> Iterator[Figures]:
    import vllm
    from vllm.sampling_params import StructuredOutputsParams

    start = time.perf_counter()
    llm = vllm.LLM(setting.folder, **_arguments(setting))
    yield {"version": vllm.__version__, "start_seconds": round(time.perf_counter() - start, 1)}

    def answer(load: Load, prompts: list[list[int]]) -> list[list[int]]:
        pattern = StructuredOutputsParams(regex=load.pattern) if load.masked else None
        params = vllm.SamplingParams(**load.sampling, structured_outputs=pattern)
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    for load in setting.loads:
        yield _time(answer, load, llm.llm_engine.model_config.get_vocab_size(), WARM_UP_REQUESTS)


def time_transformers(setting: Setting) -> Iterator[Figures]:
    """Time transformers' continuous batching at its defaults, with no constraint, logprobs or long documents."""
    from transformers import AutoConfig, AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

    with torch.device(setting.device):
        config = AutoConfig.from_pretrained(setting.folder)
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, setting.dtype)).eval()
    # By default it takes most of the memory, which on a CPU is the whole machine's.
    batching = None if setting.device == "cuda" else ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=256)

    def answer(load: Load, prompts: list[list[int]]) -> list[list[int]]:
        sampling = {"do_sample": True, "temperature": load.temperature, "top_p": load.top_p, "top_k": 0}
        settings = GenerationConfig(max_new_tokens=load.answer, eos_token_id=-1, **sampling if load.temperature else {})
        outputs = model.generate_batch(prompts, settings, batching, progress_bar=False, persistent_manager=True)
        return [output.generated_tokens for output in outputs.values()]

    for load in setting.loads:
        if load.name in ("extract", "freeform"):
            yield _time(answer, load, config.vocab_size, load.requests)  # It sizes its cache by the first load.
            model.destroy_cached_continuous_batching_manager()  # It would keep this load's way of sampling.


def _arguments(setting: Setting) -> dict[str, object]:
    return {"load_format": "dummy", "dtype": setting.dtype, "max_num_seqs": CONCURRENCY, "max_model_len": MAX_MODEL_LEN}


def _time(answer: Answer, load: Load, vocab_size: int, warm_up: int) -> Figures:
    answer(load, replace(load, requests=min(warm_up, load.requests)).prompts(vocab_size, seed=1))
    prompts, start = load.prompts(vocab_size, seed=0), time.perf_counter()
    lengths = list(map(len, answer(load, prompts)))
    seconds = time.perf_counter() - start
    if lengths != [load.answer] * load.requests:
        raise RuntimeError(f"{load.name} got {sum(lengths)} tokens, and not {load.answer * load.requests}")
    return {"load": load.name, "seconds": seconds}


class _RefuseFallbacks(logging.Handler):
    """An engine that has failed a self-check must not pass for the tuned one."""

    def emit(self, record: logging.LogRecord) -> None:
        if "self-check" in record.getMessage():
            raise RuntimeError(record.getMessage())
        print(record.getMessage(), flush=True)
