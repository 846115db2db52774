"""Each type that takes images, against transformers."""

import pytest

from rayform.actors.engine.images.vision_types import VISION_TYPES
from tests.actors.engine.models.zoo import ZOO
from tests.actors.engine.support import generate, start

from .support import GREEDY, assert_as_transformers, chat, noise

pytestmark = pytest.mark.sweep


@pytest.mark.parametrize("name", [*VISION_TYPES, "gemma4_moe"])
def test_greedy_tokens_are_those_of_transformers(name, tmp_path):
    path = ZOO[name](tmp_path)
    engine = start(path, max_num_batched_tokens=96)
    first, twin, tall = noise(0, 260, 180), noise(1, 260, 180), noise(2, 90, 230)
    # The twins differ only in their pixels. The second batch finds parts of itself in the prefix cache.
    for batch in ([[first], [twin], [tall, first]], [[first, tall], [twin], [tall, twin]]):
        outputs = generate(engine, [chat(*pictures) for pictures in batch], GREEDY)
        for pictures, output in zip(batch, outputs, strict=True):
            assert_as_transformers(path, output, pictures)
    assert max(output.num_cached_tokens for output in outputs) > 16
