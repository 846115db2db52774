"""Turns an image file into the model's pixel tensors and prompt tokens. Needs no model weights."""

import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any

import PIL.Image

from ....params.config import EngineConfig
from ....params.errors import InputError, first_line
from ....params.requests import Prompt
from ..models.checkpoint import Checkpoint
from ..models.families import family_of
from ..models.hub import optional_file
from ..scheduling.images import Image
from . import decoding
from .vision_types import VISION_TYPES, ProcessedPage

CACHED_OPTIONS = 8

Read = Callable[[], list[Image]]


class ImageProcessor:
    """Preprocesses a prompt's images. Thread-safe. A text-only model has one too, which refuses images."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        self._config, self._checkpoint = config, checkpoint
        self.refusal = _refusal(config, checkpoint)
        """The error message if the model takes no images, or None if it takes them."""
        if self.refusal is None:
            from transformers import AutoImageProcessor  # It takes long to import, and text models need none.

            base = checkpoint.base
            self.type = VISION_TYPES[checkpoint.model_config.model_type]
            options: dict[str, Any] = {"revision": base.revision, "backend": "pil", "trust_remote_code": False}
            try:
                self._stock = AutoImageProcessor.from_pretrained(base.model, **options)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot load the image processor of {config.model}: {first_line(error)}") from error
            self._with_options = functools.lru_cache(CACHED_OPTIONS)(self._new_processor)
            self._with_options(self._options({}))

    def read(
        self, prompt: Prompt, cached: Callable[[bytes, Read], list[Image]] = lambda key, read: read()
    ) -> list[list[Image]]:
        """Return the preprocessed pages of each of a prompt's image files. Raise InputError for a bad file."""
        if not prompt.images:
            return []
        if self.refusal:
            raise InputError(self.refusal)
        decoding.check(prompt.images, self._config.max_images)
        options, files, room = self._options(prompt.processor_options), [], self._checkpoint.max_model_len
        for data in prompt.images:
            key = hashlib.sha256(hashlib.sha256(data).digest() + options.encode()).digest()
            files.append(cached(key, functools.partial(self._read_file, data, key, options)))
            room = self._take_room(room, files[-1])
        return files

    def blank(self, side: int) -> Image:
        return self._process(PIL.Image.new("RGB", (side, side)), b"", self._options({}))

    def _options(self, own: dict[str, Any]) -> str:
        return json.dumps((self._config.mm_processor_kwargs or {}) | own, sort_keys=True)

    def _new_processor(self, options: str) -> Any:
        wanted = json.loads(options)
        if unknown := sorted(wanted.keys() - self._stock.valid_kwargs.__annotations__.keys()):
            raise InputError(f"mm_processor_kwargs has {unknown[0]}, which {self._config.model} does not take")
        settings = self._stock.to_dict() | self.type.options(self._checkpoint.model_config) | wanted
        return type(self._stock).from_dict(settings)

    def _read_file(self, data: bytes, key: bytes, options: str) -> list[Image]:
        pages, room = [], self._checkpoint.max_model_len
        for number, picture in enumerate(decoding.decode(data)):
            pages.append(self._process(picture, b"%b%d" % (key, number), options))
            room = self._take_room(room, pages[-1:])
        return pages

    def _take_room(self, room: int, images: list[Image]) -> int:
        """Subtract the images' tokens from the `room` left in the context, and raise InputError if they do not fit.

        This is checked page by page, since the pixels of too many pages would not fit in memory.
        """
        if (room := room - sum(image.tokens for image in images)) < 0:
            context = self._checkpoint.max_model_len
            raise InputError(
                f"the images have at least {context - room} tokens, and max_model_len is {context}: "
                "send fewer, or make them smaller with mm_processor_kwargs"
            )
        return room

    def _process(self, picture: PIL.Image.Image, key: bytes, options: str) -> Image:
        config, spell = self._checkpoint.model_config, self._checkpoint.tokenizer.backend_tokenizer.id_to_token
        processor, subject = self._with_options(options), f"an image of {picture.width} x {picture.height} pixels"
        try:
            layout = self.type.lay_out(ProcessedPage(processor([picture], return_tensors="pt"), config, spell))
        except Exception as error:  # An odd shape or a bad option can raise anything.
            raise InputError(f"the model's processor refused {subject}: {first_line(error)}") from error
        if not (tokens := layout.text.count(spell(config.image_token_id))):
            raise InputError(f"{subject} is too thin or too small to give the model a token")
        identity = ~(int.from_bytes(hashlib.sha256(key).digest()[:8], "big") >> 1)
        marker = spell(getattr(config, self.type.marker))
        return Image(identity, marker, layout.text, config.image_token_id, tokens, layout.grid_width, layout.pixels)


def _refusal(config: EngineConfig, checkpoint: Checkpoint) -> str | None:
    model = checkpoint.model_config
    if getattr(model, "vision_config", None) is None:
        reason = "it is a text model"
    elif not config.max_images:
        reason = "limit_mm_per_prompt allows none"
    elif model.model_type == "llama4":
        reason = "Llama 4's image processor needs torchvision, which rayform does without"
    elif model.model_type not in VISION_TYPES or family_of(model) is None:
        reason = f"rayform runs only its text half, and shows images to {', '.join(VISION_TYPES)}"
    elif not any(
        optional_file(checkpoint.base.model, name, checkpoint.base.revision)
        for name in ("preprocessor_config.json", "processor_config.json")
    ):
        reason = "it has no preprocessor_config.json"
    else:
        return None
    return f"{config.model} ({model.model_type}) takes no images: {reason}"
