"""The part of `rayform check`'s output that describes the model: its layers, memory use and reasoning parser."""

from collections import Counter
from collections.abc import Iterator

from ...actors.engine.execution.estimate import MemoryEstimate
from ...actors.engine.models.checkpoint import Checkpoint
from ...actors.engine.pooling.recipe import require_generative, require_recipe
from ...actors.engine.scheduling.cache_kinds import CacheKind
from ..steps.task import TaskConfig


def model_report(task: TaskConfig, checkpoint: Checkpoint) -> Iterator[str]:
    config, context = task.engine, checkpoint.max_model_len
    if task.embed is not None:
        recipe = require_recipe(config, task.pooling)
        steps = [f"{' and '.join(recipe.modes)} pooling", *["a dense layer"] * len(recipe.dense)]
        yield f"Model: {checkpoint.model_config.model_type}, with {', '.join(steps)}"
        return
    require_generative(checkpoint.base)
    estimate = MemoryEstimate.of(config, checkpoint)
    path = (
        "rayform's fused layers" if estimate.is_fused else "transformers' layers (slower, one device, no CUDA graphs)"
    )
    kinds = Counter(_described(cache.kind) for cache in estimate.caches)
    yield f"Model: {checkpoint.model_config.model_type}, on {path}"
    if estimate.quantization:
        yield f"Weights: {estimate.quantization}"
    yield f"Layers with a cache: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}"
    each = f" on each of {config.tensor_parallel_size} ranks" if config.tensor_parallel_size > 1 else ""
    lengths = sorted({min(context, 1000), context})
    sequences = " and ".join(f"{_size(estimate.sequence_bytes(length))} at {length:,} tokens" for length in lengths)
    yield f"Memory in {estimate.dtype}{each}: weights {_size(estimate.weight_bytes)}; one sequence {sequences}"
    arguments = task.chat_template_kwargs
    if parser := checkpoint.reasoning_parser(arguments):
        when = 'after thinking, unless chat_template_kwargs has {"enable_thinking": false}'
        when = when if checkpoint.thinks(arguments) else "at once"
        yield f"Reasoning parser: {parser}; a constrained answer comes {when}"


def _described(kind: CacheKind) -> str:
    if kind.window or kind.chunk:
        return f"with a {'window' if kind.window else 'chunk'} of {kind.window or kind.chunk:,}"
    return "recurrent" if kind.recurrent else "full"


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
