"""Checks the engine's greedy answers against the same random model in plain torch."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from rayform.actors.engine.execution.tuning_steps import spread_over
from rayform.actors.engine.models.cache import bind, lay_out
from rayform.actors.engine.models.checkpoint import Checkpoint
from rayform.actors.engine.models.loader import Loader
from rayform.actors.engine.models.tensor_parallel import TensorParallel
from rayform.actors.engine.scheduling.cache_kinds import blocks_for
from rayform.kernels.reference import Kernels
from rayform.params.config import EngineConfig

from .isolation import Figures
from .workloads import Load, Setting

MOST_SHORTFALL = 0.25
MOST_RECURRENT_TOKENS = 1024
"""The reference takes a recurrent layer token by token, which would last minutes for a long document."""


@torch.inference_mode()
def check_answers(setting: Setting, texts: dict[Load, list[int]]) -> Iterator[Figures]:
    """Yield the shortfall of each text's answer. A text is a prompt followed by its answer."""
    config = EngineConfig(model=setting.folder, load_format="dummy")
    kernels = Kernels(torch.device(setting.device), getattr(torch, setting.dtype))
    longest = max(map(len, texts.values()))
    model = Loader(config, Checkpoint(config), TensorParallel()).load(kernels, longest)
    layout, places = lay_out(model.caches), blocks_for(longest)
    bind(model.caches, layout, places * len(layout.kinds), kernels)
    for load, text in texts.items():
        length = len(text) - 1
        if length > MOST_RECURRENT_TOKENS and any(kind.recurrent for kind in layout.kinds):
            continue
        inputs = spread_over(places, layout, np.array([text[:length]]), length)
        inputs.logit_rows = np.arange(length - load.answer, length)
        found = shortfall(model.logits(model.forward(model.prepare(inputs)), None), text[-load.answer :])
        figures = {"checked": load.name, "shortfall": round(found, 3)}
        yield figures if found <= MOST_SHORTFALL else figures | {"error": f"wrong answers in {load.name}"}


def shortfall(logits: Tensor, tokens: list[int]) -> float:
    """Measure how far the tokens' logits lie below the best: 0 if all are the best, and about 1 for random tokens.

    Equal tokens would be too strict a test, since rounding turns the many near ties of a random model either way.
    """
    best, chosen = logits.amax(1), logits[range(len(tokens)), tokens]
    return float(((best - chosen) / (best - logits.mean(1))).mean())
