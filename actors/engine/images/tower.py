"""The vision tower (image encoder) of a model. It runs transformers' implementation, on rank 0 only."""

import copy
import math
from collections.abc import Iterable, Iterator
from typing import Any, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForImageTextToText

from ....kernels.reference import Kernels
from ....params.config import EngineConfig
from ....params.errors import InputError, first_line
from ..models.checkpoint import Checkpoint
from ..models.formats.registry import Quantization
from ..models.lora.merging import AdapterMerge, MergedWeights
from ..models.matrix import placed
from ..models.weights import RandomWeights, TowerWeights, Weights
from ..scheduling.images import Image
from .processor import ImageProcessor
from .tower_attention import TowerAttention
from .tower_linear import pack_linear_layers

BATCH_BYTES = {"cpu": 2**22, "cuda": 2**27}
"""The most bytes of pixels in a batch. A CPU gains nothing from a batch whose activations outgrow its caches."""
LARGEST_SIDE = 4096
PIXELS_PER_TOKEN = 28 * 28
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Every backend but cuDNN, which torch prefers on an H100 but which builds a plan for each new image size."""


class Tower:
    """A model's vision encoder, which turns pixels into embeddings. It has no weights until `load` is called."""

    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, processor: ImageProcessor) -> None:
        self._config, self._checkpoint, self._processor = config, checkpoint, processor
        with torch.device("meta"):
            whole = cast(Any, AutoModelForImageTextToText).from_config(
                copy.deepcopy(checkpoint.model_config), attn_implementation="sdpa", dtype=torch.float32
            )
        self._model, decoder = whole.model, whole.get_decoder()
        for name, part in list(self._model.named_children()):
            if part is decoder or "audio" in name:
                setattr(self._model, name, None)
        self.parameter_count = int(self._model.num_parameters())

    def load(self, kernels: Kernels) -> None:
        self._kernels, model = kernels, self._model.eval().requires_grad_(False)
        stored = model.state_dict()
        # Compute the buffers that checkpoints lack, such as rotary frequencies, while the weights are still meta
        # tensors.
        for name, buffer in list(model.named_buffers()):
            if name not in stored:
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, torch.empty_like(buffer, device=kernels.device))
        model.initialize_weights()
        base, adapter = self._checkpoint.base, self._checkpoint.adapter
        is_dummy = self._config.load_format == "dummy"
        try:
            layout = Quantization.of(self._checkpoint.quantization_config, None).format
            weights: Weights = RandomWeights(0.02, kernels.device) if is_dummy else TowerWeights(base, layout)
            if adapter:
                weights = MergedWeights(weights, AdapterMerge(adapter.read(), model, only_its_own=True))
            tensors = {name: placed(weights.read(name, tuple(meta.shape)), kernels) for name, meta in stored.items()}
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot load the vision tower of {self._config.model}: {first_line(error)}; "
                'limit_mm_per_prompt={"image": 0} runs without it'
            ) from error
        model.load_state_dict(tensors, assign=True)
        del tensors
        self._is_tuned = kernels.device.type == "cpu" and type(kernels) is not Kernels
        if self._is_tuned:
            pack_linear_layers(model, kernels)

    def encode(self, images: Iterable[Image]) -> dict[Image, str]:
        """Replace each image's pixels by its features. Return an error message for each image that failed."""
        failures: dict[Image, str] = {}
        for batch in self._batches(images):
            try:
                self._run(batch)
                continue
            except Exception as error:  # Whatever is wrong with one image must cost the others nothing.
                cause = f"the vision tower failed on an image: {type(error).__name__}: {first_line(error)}"
            if len(batch) == 1:
                failures[batch[0]] = cause
            else:
                for image in batch:
                    failures |= self.encode([image])
        return failures

    def rehearse(self) -> None:
        """Encode a full batch of the largest images that fit the context, so that peak memory can be measured."""
        image = self._processor.blank(min(LARGEST_SIDE, math.isqrt(self._checkpoint.max_model_len * PIXELS_PER_TOKEN)))
        self._run([image] * max(self._batch_bytes() // image.nbytes, 1))

    def _batch_bytes(self) -> int:
        return BATCH_BYTES[self._kernels.device.type] if self._processor.type.batched else 0

    def _batches(self, images: Iterable[Image]) -> Iterator[list[Image]]:
        by_shape: dict[torch.Size, list[Image]] = {}
        for image in images:
            batch = by_shape.setdefault(image.pixels["pixel_values"].shape[1:], [])
            if batch and sum(other.nbytes for other in (*batch, image)) > self._batch_bytes():
                yield batch[:]
                batch.clear()
            batch.append(image)
        yield from by_shape.values()

    def _run(self, images: list[Image]) -> None:
        device = self._kernels.device
        inputs = {name: torch.cat([image.pixels[name].to(device) for image in images]) for name in images[0].pixels}
        inputs["pixel_values"] = inputs["pixel_values"].to(self._kernels.dtype)
        with TowerAttention(self._kernels) if self._is_tuned else sdpa_kernel(ATTENTION_BACKENDS):
            output = self._model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([torch.cat(list(level)) for level in levels], dim=1)
        for image, own in zip(images, features.split([image.tokens for image in images]), strict=True):
            image.features, image.pixels = own.to("cpu", copy=True), {}
