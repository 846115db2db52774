"""From a checkpoint to a model that is known to run correctly on our KV cache."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModelForCausalLM

from ....kernels.batch import Batch
from ....kernels.reference import Kernels
from ....params.config import EngineConfig
from ....params.errors import first_line
from .checkpoint import Checkpoint
from .fused import FusedModel, can_fuse
from .model import Model, StockModel
from .shards import Shard
from .tensor_parallel import TensorParallel
from .weights import RandomWeights, StoredWeights

PROBE_LENGTH = 12


def load_model(
    config: EngineConfig,
    checkpoint: Checkpoint,
    kernels: Kernels,
    ranks: TensorParallel,
    max_tokens: int,
    require_room: Callable[[int], None],
) -> Model:
    stock = _load_weights(config, checkpoint, kernels, ranks, require_room)
    length = min(PROBE_LENGTH, checkpoint.max_model_len)
    sizes = checkpoint.max_model_len, max(max_tokens, 2 * length), max(config.max_num_seqs, 2)
    if can_fuse(stock) and (ranks.size > 1 or config.load_format == "dummy"):
        # Its own code cannot run a shard, and random weights have no right logits.
        return FusedModel(stock, kernels, ranks, *sizes)

    # Most architectures that do not fit give wrong logits and no error, so only a comparison can tell.
    probes = np.random.default_rng(0).integers(checkpoint.vocab_size, size=(2, length))
    expected = stock(input_ids=torch.from_numpy(probes).to(kernels.device), use_cache=False).logits[:, -1].float()
    misfit = f"{config.model} ({checkpoint.text_config.model_type}) is not supported"
    model: Model
    if can_fuse(stock):
        model = FusedModel(stock, kernels, ranks, *sizes)
    else:
        try:
            model = StockModel(stock, kernels)
        except (ValueError, TypeError, AttributeError, KeyError) as error:
            raise ValueError(f"{misfit}: {first_line(error)}") from error
    actual = _packed_logits(model, kernels, probes)
    tolerance = 1e-3 if kernels.dtype == torch.float32 else 0.25
    if actual.shape != expected.shape or not (actual - expected).norm() <= tolerance * expected.norm():
        raise ValueError(f"{misfit}: on packed tokens and a paged cache, its logits differ from its own")
    return model


def _load_weights(
    config: EngineConfig,
    checkpoint: Checkpoint,
    kernels: Kernels,
    ranks: TensorParallel,
    require_room: Callable[[int], None],
) -> Any:
    options = {"dtype": kernels.dtype, "attn_implementation": "eager", "trust_remote_code": config.trust_remote_code}
    with _reading(config), torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(copy.deepcopy(checkpoint.model_config), **options)
    shard = Shard(skeleton, ranks) if can_fuse(skeleton) else None
    if shard is None and ranks.size > 1:
        raise ValueError(f"{config.model} has its own code or activation, so tensor_parallel_size must be 1")
    require_room(shard.parameter_count if shard else skeleton.num_parameters())
    with _reading(config):
        if shard and config.load_format == "dummy":
            return shard.load(RandomWeights(skeleton.config.initializer_range, kernels.device), kernels.device)
        if shard and (ranks.size > 1 or kernels.device.type == "cuda"):
            if weights := StoredWeights.find(config):
                return shard.load(weights, kernels.device)
            if ranks.size > 1:
                raise ValueError("only safetensors files can be split, so tensor_parallel_size must be 1")
        if config.load_format == "dummy":
            with torch.random.fork_rng(), kernels.device:
                torch.manual_seed(0)  # Every replica must have the same weights.
                return AutoModelForCausalLM.from_config(checkpoint.model_config, **options).eval()
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            config.model,
            config=checkpoint.model_config,
            revision=config.revision,
            use_safetensors=True if config.load_format == "safetensors" else None,
            output_loading_info=True,
            **options,
        )
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers.
        raise ValueError(f"the weights of {config.model} lack {len(missing)} tensors, such as {missing[0]}")
    return model.to(kernels.device).eval()


@contextmanager
def _reading(config: EngineConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise ValueError(f"cannot load the weights of {config.model}: {first_line(error)}") from error


def _packed_logits(model: Model, kernels: Kernels, probes: Any) -> Tensor:
    """The last logits of two sequences that share their steps, and read from the cache in the second."""
    caches = [
        torch.zeros(2, *kernels.block_shape(layer), dtype=kernels.dtype, device=kernels.device)
        for layer in model.layers
    ]
    tables = np.array([[1], [0]], np.int32)
    for positions in np.split(np.arange(probes.shape[1]), [probes.shape[1] - 1]):
        starts = np.arange(3) * len(positions)
        batch = Batch(probes[:, positions].flatten(), np.tile(positions, 2), starts, tables, starts[1:] - 1, [])
        states = model.forward(kernels.plan(batch), caches)
    return model.logits(states, None)
