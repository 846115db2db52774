"""A prompt's images, and their positions among its tokens."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from torch import Tensor

from ....kernels.batch import Integers


@dataclass(eq=False, slots=True)
class Image:
    """One image or page, shared by all requests that contain it. The vision tower turns its pixels into features."""

    identity: int
    """A negative hash of the content and the processor's options. It replaces the image's tokens in a sequence."""
    marker: str
    """The image's placeholder in a prompt."""
    text: str
    """What replaces the placeholder. Besides the image's tokens it may have ordinary ones, such as between tiles."""
    token: int
    tokens: int
    """How many times `token` is in `text`."""
    grid_width: int | None
    """The image's width in tokens, for models that encode each token's row and column (M-RoPE)."""
    pixels: dict[str, Tensor]
    features: Tensor | None = None
    """[tokens, levels, width], on the host: the embeddings, then what is added after each of the first layers."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.pixels.values(), self.features) if part is not None)


@dataclass(frozen=True, slots=True)
class ImageSpan:
    """A span of consecutive prompt tokens that all belong to one image."""

    start: int
    end: int
    image: Image
    first: int
    """How many of the image's tokens come before this span."""
    lag: int
    """For the text after this span: a token's index minus its rotary position."""


@dataclass(frozen=True, slots=True)
class PromptImages:
    spans: list[ImageSpan]
    two_way: bool
    """Whether attention within a span of image tokens is bidirectional, so that one step must compute it whole."""

    def keyed(self, prompt: list[int]) -> list[int]:
        """Return the prompt with image tokens replaced by their image's identity.

        All images use the same token id, so the prefix cache could not otherwise tell them apart.
        """
        tokens = list(prompt)
        for span in self.spans:
            tokens[span.start : span.end] = [span.image.identity] * (span.end - span.start)
        return tokens

    def within(self, start: int, end: int) -> Iterator[ImageSpan]:
        for index in range(self._passed(start), len(self.spans)):
            if self.spans[index].start >= end:
                return
            yield self.spans[index]

    def unbroken(self, place: int) -> range:
        """Return the bidirectional image span that a cut at `place` would split, or an empty range if it is safe."""
        span = next(self.within(place, place), None) if self.two_way else None
        return range(span.start, span.end) if span else range(place, place)

    def lag(self, place: int) -> int:
        return self.spans[passed - 1].lag if (passed := self._passed(place)) else 0

    def positions(self, start: int, end: int) -> Integers:
        """Return [tokens, 3] rotary positions: time, row and column. Text has the same value on all three axes."""
        positions = np.repeat(np.arange(start, end)[:, None], 3, axis=1)
        lag = self.lag(start)
        positions -= lag
        for span in self.within(start, end):
            if width := span.image.grid_width:
                first, last = max(span.start, start), min(span.end, end)
                rows, columns = np.divmod(np.arange(first, last) - span.start, width)
                positions[first - start : last - start] = np.stack([0 * rows, rows, columns], 1) + span.start - lag
                positions[last - start :] -= span.lag - lag
                lag = span.lag
        return positions

    def _passed(self, place: int) -> int:
        return bisect_right(self.spans, place, key=attrgetter("end"))
