"""Images together with the rest of the engine, and what becomes of bad ones."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from rayform import SamplingParams, StructuredOutputsParams
from rayform.actors.engine.execution.estimate import MemoryEstimate
from rayform.actors.engine.images import decoding
from rayform.actors.engine.models.cache import bind, lay_out
from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.actors.engine.models.loader import Loader
from rayform.params.config import EngineConfig
from rayform.params.requests import ChatPrompt, TextPrompt, TokensPrompt
from tests.actors.engine.models.support import KERNELS, team
from tests.actors.engine.models.zoo import ZOO, reference_model
from tests.actors.engine.support import drain, generate, start, submit

from .support import (
    GREEDY,
    QUESTION,
    assert_as_transformers,
    chat,
    encoded,
    noise,
    reference_inputs,
    turn,
)

MARKED = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return ZOO["qwen3_vl"](tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def engine(path):
    return start(path, max_num_batched_tokens=96, max_model_len=400, limit_mm_per_prompt={"image": 7})


def watch(monkeypatch, owner, name):
    """The arguments of each call."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


def tokens_of(outputs):
    assert all(sample.error is None for output in outputs for sample in output.outputs)
    return [sample.token_ids for output in outputs for sample in output.outputs]


def error_of(engine, prompt, params=GREEDY):
    [output] = generate(engine, [prompt], params)
    return output.outputs[0].error


def reference_logprobs(path, pictures, answer=()):
    inputs = reference_inputs(path, [turn(len(pictures))], pictures)
    for name, values in inputs.items():
        if name == "input_ids" or name == "attention_mask" or name.endswith("type_ids"):
            more = answer if name == "input_ids" else [name == "attention_mask"] * len(answer)
            inputs[name] = torch.cat([values, torch.tensor([more], dtype=values.dtype)], 1)
    with torch.no_grad():
        return reference_model(path)(**inputs).logits[0].log_softmax(-1)


def test_text_and_tokens_with_placeholders_are_the_chat(engine):
    [first] = generate(engine, [chat(noise(0))], GREEDY)
    files, tokenizer = [encoded(noise(0))], engine._inputs._tokenizer
    prompts = [
        TextPrompt(first.prompt, images=files),
        TokensPrompt(tokenizer.encode(first.prompt), images=files),
        TokensPrompt(first.prompt_token_ids, images=files),
    ]
    for output in generate(engine, prompts, GREEDY):
        assert (output.prompt_token_ids, tokens_of([output])) == (first.prompt_token_ids, tokens_of([first]))


def test_a_placeholder_in_a_message_stays_text_and_a_stray_one_is_a_token(engine):
    token = engine._inputs._tokenizer.convert_tokens_to_ids("<|image_pad|>")
    insistent = SamplingParams(temperature=0, max_tokens=3, logit_bias={token: 100})
    prompts = [chat(noise(0)), chat(noise(0), text=f"a {MARKED}"), TextPrompt(MARKED)]
    plain, spelled, stray = generate(engine, prompts, insistent)
    assert spelled.prompt_token_ids.count(token) == plain.prompt_token_ids.count(token)
    assert MARKED in spelled.prompt
    assert tokens_of([plain, spelled, stray]) == [[token] * 3] * 3


@pytest.mark.parametrize(
    ("prompt", "error"),
    [
        (TextPrompt("no place", images=[encoded(noise(0))]), "<|image_pad|> 0 time(s), for 1 image(s)"),
        (TextPrompt(MARKED * 2, images=[encoded(noise(0))]), "2 time(s), for 1 image(s)"),
        (TokensPrompt([5, 6], images=[encoded(noise(0))]), "0 time(s), for 1 image(s)"),
        (ChatPrompt([turn(1)]), "1 image part(s) and 0 image(s)"),
        (chat(*[noise(0)] * 8), "limit_mm_per_prompt"),
        (chat(*[noise(0, 256, 256)] * 7), "the images have at least 448 tokens, and max_model_len is 400"),
        (chat(noise(0, 900, 2)), "refused an image of 900 x 2 pixels"),
        (chat(noise(0), processor_options={"pixels": 4}), "mm_processor_kwargs has pixels"),
        (chat(encoded(noise(0))[:900]), "image"),
    ],
)
def test_a_bad_row_fails_alone(engine, prompt, error):
    bad, good = generate(engine, [prompt, chat(noise(0))], GREEDY)
    assert error in bad.outputs[0].error
    assert good.outputs[0].valid
    assert not engine._images._held


def test_truncation_drops_whole_images_or_fails(engine):
    def keeping(count):
        return SamplingParams(temperature=0, max_tokens=4, truncate_prompt_tokens=count)

    alone = TextPrompt(f"{MARKED}yes", images=[encoded(noise(1))])
    both = TextPrompt(f"{MARKED}{MARKED}yes", images=[encoded(noise(0)), encoded(noise(1))])
    [expected] = generate(engine, [alone], keeping(300))
    length = len(expected.prompt_token_ids)
    assert tokens_of(generate(engine, [both], keeping(length))) == tokens_of([expected])
    assert "would cut image 1 in two" in error_of(engine, both, keeping(length + 4))


def test_options_and_pages(engine, path):
    pages = [noise(3, 250, 250), noise(4)]
    tiff = encoded(pages[0], "TIFF", save_all=True, append_images=pages[1:])
    whole, small = generate(engine, [chat(tiff), chat(tiff, processor_options={"max_pixels": 10_000})], GREEDY)
    assert_as_transformers(path, whole, pages)
    assert_as_transformers(path, small, pages, size={"shortest_edge": 64 * 64, "longest_edge": 10_000})


def test_options_that_change_only_pixels_change_the_prefix(engine, path):
    generate(engine, [chat(noise(5))], GREEDY)
    [output] = generate(engine, [chat(noise(5), processor_options={"image_mean": [0.0] * 3})], GREEDY)
    assert_as_transformers(path, output, [noise(5)], image_mean=[0.0] * 3)


def test_rotated_and_transparent_images_are_what_they_show(engine):
    upright, orientation = noise(6, 64, 32), Image.Exif()
    orientation[0x0112] = 6
    is_clear = np.arange(64)[None, :, None].repeat(32, 0) < 20
    flat = Image.fromarray(np.where(is_clear, 255, np.array(upright)).astype(np.uint8))
    layered = Image.fromarray(np.dstack([np.array(upright), np.where(is_clear, 0, 255).astype(np.uint8)]))
    palette = upright.quantize(8)
    on_white = np.where(np.array(palette)[..., None] == 2, 255, np.array(palette.convert("RGB"))).astype(np.uint8)
    for stored, shown in [
        (encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=orientation), upright),
        (encoded(layered), flat),
        (encoded(palette, transparency=2), Image.fromarray(on_white)),
    ]:
        first, second = (output.outputs[0] for output in generate(engine, [chat(stored), chat(shown)], GREEDY))
        assert first.token_ids == second.token_ids
        assert first.cumulative_logprob == pytest.approx(second.cumulative_logprob, abs=1e-4)


def test_a_template_that_reads_only_parts_shows_images_and_text(tmp_path):
    """As SmolVLM's does. There may be a system message of plain text, or none."""
    path = ZOO["idefics3"](tmp_path)
    Path(path, "chat_template.jinja").write_text(
        "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
        "{{ part.text if part.type == 'text' else '<image>' if part.type == 'image' }}{% endfor %}{% endfor %}"
    )
    red, blue = Image.new("RGB", (64, 64), "red"), Image.new("RGB", (64, 64), "blue")
    prompts = [
        chat(red),
        chat(blue),
        ChatPrompt([{"role": "system", "content": "count"}, turn(1)], images=[encoded(red)]),
        ChatPrompt([{"role": "user", "content": QUESTION}]),
    ]
    conversations = [None, None, [turn(0, "count") | {"role": "system"}, turn(1)], None]
    outputs = generate(start(path), prompts, GREEDY)
    for output, pictures, messages in zip(outputs, [[red], [blue], [red], []], conversations, strict=True):
        assert_as_transformers(path, output, pictures, messages)


def test_questions_on_one_image_decode_and_encode_it_once(path, monkeypatch):
    engine = start(path, enable_prefix_caching=False)
    decoded, batches = watch(monkeypatch, decoding, "decode"), watch(monkeypatch, engine._runner.tower, "_run")
    generate(engine, [chat(noise(7), text=text) for text in ("name", "count")], GREEDY)
    generate(engine, [chat(noise(7), text="tags")], GREEDY)
    assert (len(decoded), len(batches)) == (1, 1)
    generate(engine, [chat(noise(8), noise(9, 70, 200))], GREEDY)
    assert [len(images) for (images,) in batches] == [1, 2]


def test_an_image_that_the_prefix_cache_holds_is_not_encoded(engine, monkeypatch):
    monkeypatch.setattr(engine._images, "capacity", 1)
    batches = watch(monkeypatch, engine._runner.tower, "_run")
    assert tokens_of(generate(engine, [chat(noise(10))], GREEDY)) == tokens_of(
        generate(engine, [chat(noise(10))], GREEDY)
    )
    assert len(batches) == 1
    assert not engine._images._files


def test_waiting_requests_hold_no_pixels_and_may_be_aborted(engine, monkeypatch):
    [[image]] = engine._image_processor.read(chat(noise(0)))
    monkeypatch.setattr(engine._images, "capacity", 3 * image.nbytes)
    for index in range(30):
        submit(engine, index, chat(noise(100 + index)), GREEDY)
    engine.abort(0)
    engine.abort(29)
    outputs, most = [], 0
    while engine.busy:
        most = max(most, sum(page.nbytes for file in [*engine._images._files.values()] for page in file.pages))
        outputs += engine.step()
    assert sorted(int(output.request_id) for output in outputs) == list(range(1, 29))
    assert most <= 7 * image.nbytes
    assert not drain(engine)


def test_a_tower_that_fails_on_one_image_fails_only_its_rows(engine, path, monkeypatch):
    run = engine._runner.tower._run

    def fail_on_wide(images):
        if any(image.grid_width == 9 for image in images):
            raise RuntimeError("too wide")
        run(images)

    monkeypatch.setattr(engine._runner.tower, "_run", fail_on_wide)
    wide = noise(11, 288, 64)
    twice = SamplingParams(n=2, max_tokens=2)
    failed, good = generate(engine, [chat(noise(12), wide), chat(noise(12), noise(13))], [twice, GREEDY])
    assert ["too wide" in sample.error for sample in failed.outputs] == [True, True]
    assert_as_transformers(path, good, [noise(12), noise(13)])


def test_constraints_choices_and_penalties(engine, path):
    schema = {"type": "object", "properties": {"open": {"type": "boolean"}}, "required": ["open"]}
    choices = StructuredOutputsParams(choice=["yes", "count"], score_choices=True)
    params = [
        SamplingParams(n=3, seed=1, max_tokens=40, structured_outputs=StructuredOutputsParams(json=schema)),
        SamplingParams(temperature=0, structured_outputs=choices),
        SamplingParams(temperature=0, max_tokens=8, repetition_penalty=1.5, ignore_eos=True),
    ]
    structured, scored, penalized = generate(engine, [chat(noise(14))] * 3, params)
    assert [sample.valid and "open" in json.loads(sample.text) for sample in structured.outputs] == [True] * 3
    scores = []
    for label in choices.choice:
        answer = engine.vocabulary.spell(label.encode())
        scores.append(
            reference_logprobs(path, [noise(14)], answer)[-len(answer) - 1 :][range(len(answer)), answer].sum()
        )
    assert list(scored.outputs[0].probabilities.values()) == pytest.approx(torch.stack(scores).softmax(0), abs=1e-4)
    inputs = reference_inputs(path, [turn(1)], [noise(14)])
    expected = reference_model(path).generate(**inputs, max_new_tokens=8, repetition_penalty=1.5, eos_token_id=None)
    assert penalized.outputs[0].token_ids == expected[0, -8:].tolist()


def test_a_prompt_may_end_with_an_image(engine):
    assert error_of(engine, TextPrompt("<|image_pad|>", images=[encoded(noise(0))])) is None


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4_moe"])
def test_small_steps_prompt_logprobs_and_preemption(name, tmp_path):
    """Gemma's image cannot be split, and is longer than a step and than its rows of logits."""
    path = ZOO[name](tmp_path)
    engine = start(path, max_num_batched_tokens=10, max_num_seqs=4)
    pictures = [noise(0), noise(1, 90, 200)]
    scored = SamplingParams(max_tokens=1, prompt_logprobs=0)
    first, second = generate(engine, [chat(*pictures), chat(pictures[1])], [scored, GREEDY])
    assert_as_transformers(path, second, pictures[1:])
    prompt = first.prompt_token_ids[1:]
    logprobs = [entries[token].logprob for token, entries in zip(prompt, first.prompt_logprobs[1:], strict=True)]
    expected = reference_logprobs(path, pictures)[range(len(prompt)), prompt]
    torch.testing.assert_close(torch.tensor(logprobs), expected, atol=5e-4, rtol=0)

    prompts, long = (
        [chat(noise(seed)) for seed in range(4)],
        SamplingParams(temperature=0, max_tokens=70, ignore_eos=True),
    )
    layout = engine._runner.layout
    cache = layout.page_bytes * layout.pages_for(250, engine._runner.widest)
    crowded = start(path, max_num_batched_tokens=100, max_model_len=250, kv_cache_memory_bytes=cache)
    assert tokens_of(generate(crowded, prompts, long)) == tokens_of(generate(engine, prompts, long))
    assert crowded.scheduler.preemptions


def test_ranks_compute_what_one_engine_does(path, monkeypatch):
    engine = start(path, kv_cache_memory_bytes=2**20)
    steps = watch(monkeypatch, engine._runner, "forward")
    [output] = generate(engine, [chat(noise(0))], SamplingParams(temperature=0, max_tokens=1, logprobs=0))
    config = EngineConfig(model=path, tensor_parallel_size=2)
    shards = [Loader(config, Checkpoint(config), ranks).load(KERNELS, 96) for ranks in team(2)]

    def best_logprob(shard):
        bind(shard.caches, lay_out(shard.caches), engine._runner.pages, KERNELS)
        [(inputs,)] = pickle.loads(pickle.dumps(steps))  # As the first rank sends it.
        return float(shard.logits(shard.forward(shard.prepare(inputs)), None).log_softmax(-1).max())

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(best_logprob, shards)) == pytest.approx(
            [output.outputs[0].cumulative_logprob] * 2, abs=1e-4
        )


def test_models_that_take_no_images_say_why(tiny, path, tmp_path):
    assert "it is a text model" in error_of(tiny, chat(noise(0)))
    assert "Llama 4" in error_of(start(ZOO["llama4"](tmp_path)), chat(noise(0)))
    blind = start(path, limit_mm_per_prompt={"image": 0})
    assert "limit_mm_per_prompt allows none" in error_of(blind, chat(noise(0)))
    assert blind._runner.tower is None


def test_the_tower_counts_as_weights(path):
    configs = [EngineConfig(model=path, limit_mm_per_prompt={"image": limit}) for limit in (1, 0)]
    seeing, blind = (MemoryEstimate.of(config, Checkpoint(config)).weight_bytes for config in configs)
    assert seeing - blind == 4 * reference_model(path).model.visual.num_parameters()


def test_a_tower_on_torchs_attention_keeps_clear_of_cudnn(engine, monkeypatch):
    tower, allowed = engine._runner.tower, []
    monkeypatch.setattr(tower, "_is_tuned", False)  # As on a GPU.
    with tower._model.visual.register_forward_hook(lambda *_: allowed.append(torch.backends.cuda.cudnn_sdp_enabled())):
        assert error_of(engine, chat(noise(4321))) is None
    assert allowed == [False] and torch.backends.cuda.cudnn_sdp_enabled()
