"""Pictures, and what transformers makes of them."""

import functools
import io
import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from rayform import SamplingParams
from rayform.params.requests import ChatPrompt
from tests.actors.engine.models.zoo import reference_model

QUESTION = "the answer is yes"
GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=0)


def noise(seed, width=150, height=100):
    blocks = np.random.default_rng(seed).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.BILINEAR)


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turn(images, text=QUESTION):
    return {"role": "user", "content": [*[{"type": "image"}] * images, {"type": "text", "text": text}]}


def chat(*pictures, text=QUESTION, **fields):
    files = [picture if isinstance(picture, bytes) else encoded(picture) for picture in pictures]
    return ChatPrompt([turn(len(files), text)], images=files, **fields)


@functools.cache
def reference_processor(path):
    """`AutoProcessor` would want torchvision for videos, and SmolVLM's treats images as Idefics3's does."""
    name = json.loads(Path(path, "preprocessor_config.json").read_text())["processor_class"]
    if name == "PixtralProcessor":
        return _pixtral_processor(path)
    stock = getattr(transformers, name.replace("SmolVLM", "Idefics3"))
    unused = {part: "absent" for part in ("video_processor", "feature_extractor") if part in stock.get_attributes()}
    lenient = type(stock.__name__, (stock,), {"check_argument_for_proper_class": lambda *_: None})
    return lenient.from_pretrained(path, **unused)


def _pixtral_processor(path):
    """It cannot be imported without torchvision. LightOn's is the same, but for the ends of rows and the patch."""

    class Pixtral(transformers.LightOnOcrProcessor):
        def replace_image_token(self, image_inputs, image_idx, **kwargs):
            rows, columns = (int(side) // 28 for side in image_inputs["image_sizes"][image_idx])
            return (("[IMG]" * columns + "[IMG_BREAK]") * rows).removesuffix("[IMG_BREAK]") + "[IMG_END]"

    processor = Pixtral.from_pretrained(path)
    processor.image_processor.patch_size = 28
    return processor


def reference_inputs(path, messages, pictures, **options):
    processor = reference_processor(path)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = {"images": [list(pictures)]} if pictures else {}
    return processor(text=[text], return_tensors="pt", add_special_tokens=False, **images, **options)


def assert_as_transformers(path, output, pictures, messages=None, **options):
    inputs = reference_inputs(path, messages or [turn(len(pictures))], pictures, **options)
    [sample] = output.outputs
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist(), sample.error
    expected = reference_model(path).generate(
        **inputs, do_sample=False, max_new_tokens=6, eos_token_id=None, output_logits=True, return_dict_in_generate=True
    )
    assert sample.token_ids == expected.sequences[0, -6:].tolist()
    logprobs = [entries[token].logprob for token, entries in zip(sample.token_ids, sample.logprobs, strict=True)]
    best = torch.cat(expected.logits).log_softmax(-1).amax(-1)
    torch.testing.assert_close(torch.tensor(logprobs), best, atol=5e-4, rtol=0)
