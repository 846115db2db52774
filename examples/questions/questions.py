"""Write questions and answers about a passage or a picture, with the settings in YAML and the model in a subprocess.

Usage: python questions.py [smollm2.yaml | smolvlm.yaml | qwen3-30b-a3b.yaml]
"""

import json
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import yaml
from PIL import Image, ImageDraw

from rayform import LLM, SamplingParams, StructuredOutputsParams

HERE = Path(__file__).parent
INSTRUCTIONS = (
    "Write three questions about the {subject}, with short answers, as a JSON list such as "
    '[{{"qa_number": 1, "question": "What turns the wheel?", "answer": "The river"}}].'
)
PASSAGE = (
    "A canal lock is a chamber with a gate at each end. To raise a boat, the keeper shuts the lower gate and lets "
    "water in from above. When the chamber is level with the upper canal, the upper gate opens and the boat leaves. "
    "A lock needs no pump, since all its water flows downhill."
)


def draw_picture() -> Image.Image:
    picture = Image.new("RGB", (512, 384), "skyblue")
    pen = ImageDraw.Draw(picture)
    pen.ellipse((400, 30, 480, 110), "yellow")
    pen.rectangle((0, 270, 512, 384), "navy")
    pen.polygon([(120, 250), (360, 250), (320, 300), (160, 300)], "red")
    pen.polygon([(240, 70), (240, 240), (340, 240)], "white")
    return picture


def conversation(sees: bool) -> list[dict]:
    if not sees:
        instructions = INSTRUCTIONS.format(subject="passage")
        return [{"role": "system", "content": instructions}, {"role": "user", "content": PASSAGE}]
    picture = {"type": "image_pil", "image_pil": draw_picture()}
    return [{"role": "user", "content": [picture, {"type": "text", "text": INSTRUCTIONS.format(subject="picture")}]}]


def write_questions(settings_file: Path) -> list[dict]:
    settings = yaml.safe_load(settings_file.read_text(encoding="utf-8"))
    schema = StructuredOutputsParams(json=(settings_file.parent / settings["schema"]).read_text(encoding="utf-8"))
    messages = conversation(sees=settings.get("vision", False))
    with LLM(settings["model"], **settings["engine"]) as llm:
        [output] = llm.chat(messages, SamplingParams(**settings["sampling"], structured_outputs=schema), use_tqdm=False)
    [answer] = output.outputs
    if not answer.valid:
        raise RuntimeError(answer.error)
    return answer.parsed


if __name__ == "__main__":
    settings_file = Path(sys.argv[1]) if len(sys.argv) > 1 else HERE / "smollm2.yaml"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as subprocess:
        print(json.dumps(subprocess.submit(write_questions, settings_file).result(), indent=2))
