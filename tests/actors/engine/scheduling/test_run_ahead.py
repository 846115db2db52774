"""A sequence that is scheduled before the host has seen its token gives the answer of one that waits."""

import random
from threading import Thread

import pytest

from rayform import SamplingParams
from rayform.actors.engine.scheduling.run_ahead import RunAhead
from tests.actors.engine.support import drain, generate, save_tiny, start, submit

from .test_scheduling import overlap_steps

HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
CONSTRAINTS = [
    None,
    {"regex": "([0-9]{3} is the answer, ){1,9}"},
    {"regex": "[a-z]{0,60} is the answer", "finish_within_max_tokens": True},
]


@pytest.mark.parametrize(("model_type", "changes"), [("mistral", {"sliding_window": 5}), ("qwen3_5_text", HYBRID)])
def test_forced_and_dropped_tokens_change_no_answer(tmp_path, monkeypatch, model_type, changes):
    """Thinking that ends on an end token, and an answer that must close, both replace the token that was drawn."""
    model, rng = save_tiny(tmp_path, model_type, ["<think>", "</think>"], **changes), random.Random(0)
    prompts = [f"{'the answer is yes ' * rng.randrange(1, 16)}<think>{rng.choice(['', '</think>'])}" for _ in range(12)]
    params = [
        SamplingParams(
            seed=row, max_tokens=30, logit_bias={2: 4.0 * (row % 2)}, structured_outputs=CONSTRAINTS[row % 3]
        )
        for row in range(len(prompts))
    ]

    def answers():
        engine = start(model, reasoning_parser="qwen3", max_num_seqs=10)
        first = generate(engine, prompts, params)
        # These start from what the first have left in the cache.
        longer = [output.prompt_token_ids + output.outputs[0].token_ids + [5] for output in first]
        second = generate(engine, longer, SamplingParams(temperature=0, max_tokens=3))
        return [output.outputs for output in first + second]

    expected, dropped, confirm = answers(), [], RunAhead.confirm

    def count_dropped(self, chunks, drawn):
        held = confirm(self, chunks, drawn)
        dropped.extend(sequence.active for sequence, _ in set(chunks) - set(held))
        return held

    overlap_steps(monkeypatch)
    monkeypatch.setattr(RunAhead, "confirm", count_dropped)
    assert answers() == expected
    assert set(dropped) == {True, False}


def test_requests_are_tokenized_between_steps_while_enough_wait(tmp_path, monkeypatch):
    overlap_steps(monkeypatch)
    engine, adders, passed = start(save_tiny(tmp_path), max_num_seqs=1), [], []

    def add_from_another_thread(output, logits):
        if len(adders) < 4:
            adders.append(Thread(target=submit, args=(engine, 100 + len(adders), [5], SamplingParams(max_tokens=1))))
            adders[-1].start()
            adders[-1].join(0.1 if len(adders) > 1 else None)
            passed.append(not adders[-1].is_alive())
        return logits

    for row in range(12):
        submit(engine, row, [row], SamplingParams(max_tokens=2, logits_processors=[add_from_another_thread]))
    outputs = drain(engine)
    for adder in adders:
        adder.join()
    assert passed == [True, False, False, False]  # None waited before the first step.
    assert len(outputs + drain(engine)) == 16
