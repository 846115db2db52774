"""Images from the caller's objects to the answers of a tiny vision model."""

import base64
import io

import numpy as np
from PIL import Image

from rayform import LLM, SamplingParams
from tests.actors.engine.models.zoo import ZOO
from tests.support.pictures import exif, file_of, noise

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)


def pairs():
    """Files that show the same picture: one as it was stored, and one plain."""
    upright, rgba, indices = noise(0, 3, (64, 32)), noise(1, 4, (64, 32)), noise(2, 1, (64, 32))[..., 0] % 3
    rgba[..., 3] = np.where(rgba[..., 3] < 128, 0, 255)
    palette, colours = Image.fromarray(indices), np.array([[255, 255, 255], [200, 0, 0], [0, 0, 200]], np.uint8)
    palette.putpalette([0, 90, 0, *colours[1:].flat])
    return [
        (file_of(np.rot90(upright), exif=exif(6)), file_of(upright)),
        (file_of(rgba), file_of(np.where(rgba[..., 3:], rgba[..., :3], 255).astype(np.uint8))),
        (file_of(palette, transparency=0), file_of(colours[indices])),
    ]


def asking(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What is it?"}]}]


def as_url(data):
    return asking(
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}
    )


def answer(output):
    return len(output.prompt_token_ids), output.outputs[0].token_ids


def test_a_picture_gets_one_answer_however_it_is_stored_and_passed(private_ray, tmp_path):
    with LLM(ZOO["idefics3"](tmp_path), dtype="float32", cpus_per_replica=1) as llm:
        prompt = llm.get_tokenizer().apply_chat_template(
            asking({"type": "image"}), tokenize=False, add_generation_prompt=True
        )
        logprobs = []
        for files in pairs():
            opened = [Image.open(io.BytesIO(data)) for data in files]
            images = [*files, *opened, *(Image.open(io.BytesIO(data)).copy() for data in files), files[0][:200]]
            prompts = [{"prompt": prompt, "multi_modal_data": {"image": image}} for image in images]
            *outputs, cut_off = llm.generate(prompts, GREEDY, tokenization_kwargs={"add_special_tokens": False})
            outputs += llm.chat([as_url(data) for data in files], GREEDY)
            outputs += llm.chat(asking({"type": "image_pil", "image_pil": opened[0]}), GREEDY)
            assert "damaged or cut off" in cut_off.outputs[0].error
            assert [answer(output) for output in outputs] == [answer(outputs[1])] * 9
            logprobs.append([output.outputs[0].cumulative_logprob for output in outputs])
        assert np.ptp(logprobs, axis=1).max() < 1e-4 < np.diff(np.sort(np.mean(logprobs, axis=1))).min()
