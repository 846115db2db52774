"""The vision model types: how each writes an image into the prompt, and which tensors its vision tower takes.

transformers' processors know the same, but most of them cannot be loaded without torchvision.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class ProcessedPage(NamedTuple):
    """The output of transformers' image processor for one image, with the model's config."""

    outputs: dict[str, Any]
    config: Any
    spell: Callable[[int], str]
    """Returns the text of a token id."""

    def tokens(self, count: int) -> str:
        return self.spell(self.config.image_token_id) * int(count)


class ImageInputs(NamedTuple):
    """One image as the model takes it: the text that replaces its placeholder, and the vision tower's tensors."""

    text: str
    pixels: dict[str, Tensor]
    """The arguments of `get_image_features`. Those of several images are concatenated on their first axis."""
    grid_width: int | None = None


@dataclass(frozen=True)
class VisionType:
    lay_out: Callable[[ProcessedPage], ImageInputs]
    options: Callable[[Any], dict[str, Any]] = lambda config: {}
    """Returns the image processor's options for a model config, as transformers' own processor would pass them."""
    marker: str = "image_token_id"
    """The config attribute that holds the token id of the image placeholder."""
    batched: bool = True


def _tensors(page: ProcessedPage, *names: str) -> dict[str, Tensor]:
    return {name: torch.as_tensor(page.outputs[name]) for name in ("pixel_values", *names)}


def _grid(page: ProcessedPage) -> ImageInputs:
    _, height, width = (page.outputs["image_grid_thw"][0] // page.config.vision_config.spatial_merge_size).tolist()
    return ImageInputs(page.tokens(height * width), _tensors(page, "image_grid_thw"), width)


def _gemma3(page: ProcessedPage) -> ImageInputs:
    config = page.config
    start, end = page.spell(config.boi_token_id), page.spell(config.eoi_token_id)
    text = f"\n\n{start}{page.tokens(config.mm_tokens_per_image)}{end}\n\n"
    if crops := int(page.outputs["num_crops"][0]):
        text = f"Here is the original image {text} and here are some crops to help you see better" + f" {text}" * crops
    return ImageInputs(text, _tensors(page))


def _gemma4(page: ProcessedPage) -> ImageInputs:
    tokens = page.tokens(page.outputs["num_soft_tokens_per_image"][0])
    text = page.spell(page.config.boi_token_id) + tokens + page.spell(page.config.eoi_token_id)
    return ImageInputs(text, _tensors(page, "image_position_ids"))


def _tiles(page: ProcessedPage) -> ImageInputs:
    tower, edge = page.config.vision_config, "<fake_token_around_image>"
    tile = page.tokens((tower.image_size // tower.patch_size // page.config.scale_factor) ** 2)
    rows, columns = (range(1, int(page.outputs[name][0][0]) + 1) for name in ("rows", "cols"))
    tiles = "".join("".join(f"{edge}<row_{row}_col_{column}>{tile}" for column in columns) + "\n" for row in rows)
    # The tiles of one image have no padding, and so need no mask.
    pixels = {"pixel_values": _tensors(page)["pixel_values"].transpose(0, 1)}
    return ImageInputs((tiles and f"{tiles}\n") + f"{edge}<global-img>{tile}{edge}", pixels)


def _merged_patch(config: Any) -> int:
    return int(config.vision_config.patch_size * config.spatial_merge_size)


def _pixtral(row_break: str, end: str) -> Callable[[ProcessedPage], ImageInputs]:
    def lay_out(page: ProcessedPage) -> ImageInputs:
        height, width = (int(side) // _merged_patch(page.config) for side in page.outputs["image_sizes"][0])
        return ImageInputs(row_break.join([page.tokens(width)] * height) + end, _tensors(page, "image_sizes"))

    return lay_out


_GRID = VisionType(_grid)
_TILES = VisionType(_tiles, lambda config: {"return_row_col_info": True, "do_pad": False})
_PAN_AND_SCAN = {
    "pan_and_scan_min_crop_size": 256,
    "pan_and_scan_max_num_crops": 4,
    "pan_and_scan_min_ratio_to_activate": 1.2,
}

VISION_TYPES = {
    "gemma3": VisionType(_gemma3, lambda config: _PAN_AND_SCAN, marker="boi_token_id"),
    "gemma4": VisionType(_gemma4),
    "glm_ocr": _GRID,
    "idefics3": _TILES,
    # Pixtral's tower attends over a whole batch under a mask, which costs the square of its size.
    "lighton_ocr": VisionType(_pixtral("", ""), batched=False),
    "mistral3": VisionType(
        _pixtral("[IMG_BREAK]", "[IMG_END]"), lambda config: {"patch_size": _merged_patch(config)}, batched=False
    ),
    "paddleocr_vl": _GRID,
    "qwen2_5_vl": _GRID,
    "qwen3_5": _GRID,
    "qwen3_5_moe": _GRID,
    "qwen3_vl": _GRID,
    "qwen3_vl_moe": _GRID,
    "smolvlm": _TILES,
}
