"""Samples a label from scores that have changed since the engine computed them, as after calibration."""

import numpy as np
import torch

from ....kernels.batch import SAMPLING_ROW
from ....kernels.noise import mix
from ....kernels.reference import Kernels
from ....params.sampling import SamplingParams


def draw_label(logprobs: list[float], params: SamplingParams, salt: int, sample_index: int) -> int:
    """Sample a label's index from `logprobs` as a token is sampled: with temperature, top_k, top_p and min_p."""
    key = mix(mix(mix(0, params.seed or 0), salt), sample_index)
    row = np.array([(key, max(params.top_k, 0), params.temperature, params.top_p, params.min_p)], SAMPLING_ROW)
    return Kernels(torch.device("cpu"), torch.float32).sample(torch.tensor([logprobs]), row)[0]
