"""Adapters on the GPU's kernels."""

import pytest

from tests.actors.engine.support import reference_model, save_tiny, start
from tests.kernels.cuda.support import use_device

from .support import assert_each_is_merged, greedy, random_prompt, run, two_adapters

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy, on infinities.
def test_in_graphs_that_were_recorded_before_the_adapters_came(tmp_path, monkeypatch):
    use_device(monkeypatch)
    model = save_tiny(tmp_path / "model", num_hidden_layers=1)
    adapters = two_adapters(base := reference_model(model), tmp_path)
    sizes = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 4, "max_lora_rank": 4}
    engine = start(model, device="cuda", enable_lora=True, max_loras=2, **sizes)
    assert engine._runner._graphs._sizes[-1] == 4
    assert_each_is_merged(run(engine, [random_prompt(1)] * 3, adapters, greedy(2)), adapters, base)
