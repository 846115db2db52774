"""A prompt's images, and where they stand among its tokens."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from torch import Tensor

from ....kernels.batch import Integers


@dataclass(eq=False, slots=True)
class Image:
    """One page, which all the requests that show it share. It has pixels until the tower has made them features."""

    identity: int
    """A negative number, from its content and the processor's options. It stands for its tokens in a sequence."""
    marker: str
    """Its placeholder in a prompt."""
    text: str
    """What replaces the placeholder. Besides the image's tokens it may have ordinary ones, such as between tiles."""
    token: int
    tokens: int
    """How many times `token` is in `text`."""
    grid_width: int | None
    """In tokens, for a model that gives each the position of its row and column."""
    pixels: dict[str, Tensor]
    features: Tensor | None = None
    """[tokens, levels, width] on the host: the embeddings, then what is added after each of the first layers."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (*self.pixels.values(), self.features) if part is not None)


@dataclass(frozen=True, slots=True)
class Run:
    """Neighbouring tokens of one image."""

    start: int
    end: int
    image: Image
    first: int
    """How many of the image's tokens come before these."""
    lag: int
    """By how much the rotary positions of the text after it trail the tokens' places."""


@dataclass(frozen=True, slots=True)
class PromptImages:
    runs: list[Run]
    two_way: bool
    """Whether a token also sees the later ones of its run, so that a run must be computed in one step."""

    def keyed(self, prompt: list[int]) -> list[int]:
        """All images have the same tokens, so the prefix cache gets their identities instead."""
        tokens = list(prompt)
        for run in self.runs:
            tokens[run.start : run.end] = [run.image.identity] * (run.end - run.start)
        return tokens

    def within(self, start: int, end: int) -> Iterator[Run]:
        for index in range(self._passed(start), len(self.runs)):
            if self.runs[index].start >= end:
                return
            yield self.runs[index]

    def unbroken(self, place: int) -> range:
        """The tokens that must stay together around this place. It is empty where a step or a prefix may end."""
        run = next(self.within(place, place), None) if self.two_way else None
        return range(run.start, run.end) if run else range(place, place)

    def lag(self, place: int) -> int:
        return self.runs[passed - 1].lag if (passed := self._passed(place)) else 0

    def positions(self, start: int, end: int) -> Integers:
        """[tokens, 3]: the rotary positions in time, rows and columns. Text has one value on all three axes."""
        positions = np.repeat(np.arange(start, end)[:, None], 3, axis=1)
        lag = self.lag(start)
        positions -= lag
        for run in self.within(start, end):
            if width := run.image.grid_width:
                first, last = max(run.start, start), min(run.end, end)
                rows, columns = np.divmod(np.arange(first, last) - run.start, width)
                positions[first - start : last - start] = np.stack([0 * rows, rows, columns], 1) + run.start - lag
                positions[last - start :] -= run.lag - lag
                lag = run.lag
        return positions

    def _passed(self, place: int) -> int:
        return bisect_right(self.runs, place, key=attrgetter("end"))
