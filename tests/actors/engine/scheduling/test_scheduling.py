"""Batching, prefix reuse, preemption, aborts and streams change no answer and leak no block."""

import random

import pytest

from rayform import SamplingParams
from rayform.kernels.cpu.backend import CpuKernels
from rayform.sampling_params import RequestOutputKind
from tests.actors.engine.support import drain, encode, generate, script, start, submit

BLOCK_BYTES = 131072


def overlap_steps(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr(CpuKernels, "asynchronous", True)
    monkeypatch.setattr(CpuKernels, "free_tokens", 0)


def tokens_computed(engine, prompts, params):
    computed, launch = [], engine._launch
    engine._launch = lambda chunks: computed.extend(count for _, count in chunks) or launch(chunks)
    generate(engine, prompts, params)
    return sum(computed)


def test_a_common_prefix_is_computed_once_even_in_the_first_batch(tiny_folder):
    prefixes = list(range(20, 170)), list(range(200, 300))
    prompts = [[*prefixes[row % 2], row, 5, 6] for row in range(20)]
    assert tokens_computed(start(tiny_folder), prompts, SamplingParams(max_tokens=1)) == 150 + 100 + 20 * 3


@pytest.mark.parametrize("caching", [True, False])
def test_samples_share_their_prompt(tiny_folder, caching):
    engine, prompt = start(tiny_folder, enable_prefix_caching=caching), list(range(20, 120))
    assert tokens_computed(engine, [prompt], SamplingParams(n=5, max_tokens=1)) == 100 + 4
    assert generate(engine, [prompt], SamplingParams())[0].num_cached_tokens == (99 if caching else 0)


def test_without_chunked_prefill_a_prompt_takes_one_step(tiny_folder):
    engine = start(tiny_folder, enable_chunked_prefill=False, max_num_batched_tokens=512)
    for row in range(3):
        submit(engine, row, [row + 20] * 300, SamplingParams(max_tokens=1))
    assert [len(engine.step()) for _ in range(3)] == [1, 1, 1]


@pytest.mark.parametrize(("rows", "sizes"), [(16, [8] * 10), (9, [8] * 5 + [1] * 5), (3, [3] * 5), (1, [1] * 5)])
def test_every_batch_is_launched_ahead_and_none_is_split_for_it(tiny_folder, monkeypatch, rows, sizes):
    overlap_steps(monkeypatch)
    engine, launches = start(tiny_folder, max_num_seqs=8), []
    launch = engine._launch
    engine._launch = lambda chunks: launches.append((len(chunks), engine._in_flight is not None)) or launch(chunks)
    generate(engine, [[20 + row] for row in range(rows)], SamplingParams(max_tokens=5, ignore_eos=True))
    assert launches == [(size, turn > 0) for turn, size in enumerate(sizes)]


@pytest.mark.sweep
@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize("seed", range(8))
def test_any_schedule_gives_the_answers_of_requests_run_alone(tiny_folder, monkeypatch, seed, overlapped):
    rng = random.Random(seed)
    stems = [rng.choices(range(20, 300), k=200) for _ in range(2)]
    prompts = [rng.choice(stems)[: rng.randrange(1, 200)] + [7] * rng.randrange(3) for _ in range(24)]
    params = [
        SamplingParams(
            n=rng.choice([1, 1, 3]),
            seed=row,
            max_tokens=rng.randrange(1, 90),
            logprobs=0,
            prompt_logprobs=rng.choice([None, None, 0]),
            structured_outputs=rng.choice(
                [
                    None,
                    {"regex": "([0-9] is the answer, ){1,9}"},
                    {"choice": ["a b", "a c", "a"], "score_choices": True},
                ]
            ),
        )
        for row in range(len(prompts))
    ]
    alone = start(tiny_folder, enable_prefix_caching=False)
    alone._runner.kernels.free_tokens = 0
    expected = [generate(alone, [prompt], own)[0] for prompt, own in zip(prompts, params, strict=True)]

    if overlapped:
        overlap_steps(monkeypatch)
    engine = start(
        tiny_folder,
        kv_cache_memory_bytes=rng.choice([5, 7, 40]) * BLOCK_BYTES,
        max_num_seqs=rng.choice([1, 4, 256]),
        max_num_batched_tokens=rng.choice([3, 50, 1000]),
    )
    outputs, aborted = [], set(rng.sample(range(len(prompts)), 4))
    for row, (prompt, own) in enumerate(zip(prompts, params, strict=True)):
        submit(engine, row, prompt, own)
        for _ in range(rng.choice([0, 0, 3])):
            outputs += engine.step()
        if row in aborted:
            engine.abort(row)
    outputs += drain(engine)

    assert len({output.request_id for output in outputs}) == len(outputs)
    assert {int(output.request_id) for output in outputs} >= set(range(len(prompts))) - aborted
    for output in outputs:
        wanted = expected[int(output.request_id)]
        assert (output.outputs, output.prompt_logprobs) == (wanted.outputs, wanted.prompt_logprobs)


@pytest.mark.parametrize("constraint", [None, {"regex": "( the answer is (yes|no)[.])+"}])
def test_right_drafts_save_steps_and_change_nothing(tiny_folder, constraint):
    def run(free_tokens):
        engine, steps = start(tiny_folder), 0
        engine._runner.kernels.free_tokens = free_tokens
        # It likes few tokens, so it repeats itself often, and not always.
        liked = dict.fromkeys(encode(engine, " yes no"), 12.0) | {2: -100.0}
        fields = {"seed": 0, "max_tokens": 150, "logprobs": 2, "presence_penalty": 0.5, "logit_bias": liked}
        submit(engine, 0, "yes", SamplingParams(n=2, structured_outputs=constraint, **fields))
        while not (outputs := engine.step()):
            steps += 1
        return outputs[0].outputs, steps

    (plain, plain_steps), (drafted, drafted_steps) = run(0), run(32)
    assert drafted == plain
    assert drafted_steps < 0.8 * plain_steps


def test_a_prompt_that_the_cache_cannot_hold_fails_alone(tiny_folder):
    engine = start(tiny_folder, kv_cache_memory_bytes=2 * BLOCK_BYTES)
    long, short = generate(engine, [[5] * 200, [5] * 120], SamplingParams(max_tokens=None, ignore_eos=True))
    assert "max_model_len is 128" in long.outputs[0].error
    assert len(short.outputs[0].token_ids) == 8


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_a_stream_adds_up_to_the_final_output(tiny, kind):
    wishes = script(encode(tiny, "the é🙂 answer is no\n\nyes"))
    fields = {"n": 2, "seed": 0, "logits_processors": wishes, "stop": "no\n\n", "max_tokens": 40, "logprobs": 0}
    [final] = generate(tiny, ["yes"], SamplingParams(**fields))
    submit(tiny, 0, "yes", SamplingParams(output_kind=kind, **fields), stream=True)
    updates = drain(tiny)
    assert [update.finished for update in updates] == [False] * (len(updates) - 1) + [True]
    assert (len(updates) == 1) == (kind is RequestOutputKind.FINAL_ONLY)
    for whole in final.outputs:
        assert whole.text == "the é🙂 answer is "
        parts = [sample for update in updates for sample in update.outputs if sample.index == whole.index]
        if kind is RequestOutputKind.DELTA:
            assert "".join(part.text for part in parts) == whole.text
            assert [token for part in parts for token in part.token_ids] == whole.token_ids
            assert [entries for part in parts for entries in part.logprobs] == whole.logprobs
        else:
            assert all(whole.text.startswith(part.text) for part in parts)
            assert parts[-1] == whole
