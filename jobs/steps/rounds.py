"""Runs work that takes several rounds of requests, for many batches at once, so that the engines never drain."""

import heapq
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, Generic, Protocol, TypeVar

from ...params.outputs import RequestOutput
from ...params.requests import Request
from .step import Round, Rounds, RowKey

T = TypeVar("T")


class Engines(Protocol):
    """The interface through which steps send requests to the model, as the cluster's `Client` has it."""

    def run(
        self, requests: Iterable[Request | RequestOutput], expected: int | None = None
    ) -> Generator[RequestOutput, None, None]: ...


def drive(
    work: Iterable[Rounds[T]],
    engines: Engines | None,
    expected: int | None = None,
    on_output: Callable[[RowKey], object] | None = None,
) -> list[T]:
    """Run each `Rounds` generator to its end, sending its requests to the engines. Return the results in order.

    Args:
        work: It is read only when the engines have room, and the pieces already begun have nothing to send.
        engines: They answer the requests. Work that makes none needs none.
        expected: How many rows the whole job has, which lets a cluster grow early.
        on_output: Called with the key of each request that the engines have finished.
    """
    if engines is None:
        return [_Piece(rounds).result for rounds in work]
    feed = _Feed(work)
    with closing(engines.run(feed, expected)) as outputs:
        for output in outputs:
            if (key := feed.receive(output)) and on_output is not None:
                on_output(key)
    return [piece.result for piece in feed.pieces]


def together(work: Sequence[Rounds[T]]) -> Rounds[list[T]]:
    """Run several `Rounds` generators over the same rows concurrently, and return their results in order.

    A row's requests are sent one after another, so that the prefix cache computes what they share once.
    """
    pieces = list(map(_Piece, work))
    while running := [piece for piece in pieces if piece.unsent is not None]:
        senders: list[_Piece[T]] = []
        for sender, output in zip(senders, (yield _interleaved(running, senders)), strict=True):
            sender.outputs.append(output)
        for piece in running:
            piece.advance()
    return [piece.result for piece in pieces]


def _interleaved(pieces: list["_Piece[T]"], senders: list["_Piece[T]"]) -> Round:
    """Merge the pieces' requests in row order, and append to `senders` the piece that each request came from."""

    def numbered(piece: _Piece[T]) -> Iterator[tuple[int, _Piece[T], tuple[RowKey, Request | RequestOutput]]]:
        for number, (key, request) in enumerate(piece.unsent or ()):
            yield number if key.row is None else key.row, piece, (key, request)

    for _, piece, keyed in heapq.merge(*map(numbered, pieces), key=lambda entry: entry[0]):
        senders.append(piece)
        yield keyed


class _Piece(Generic[T]):
    """One `Rounds` generator in progress, with the unsent requests and the outputs of its current round."""

    result: T

    def __init__(self, rounds: Rounds[T]) -> None:
        self._rounds = rounds
        self.outputs: Any = None
        self.unanswered = 0
        self.advance()

    def advance(self) -> None:
        """Send the last round's outputs to the generator, and start its next round. `unsent` is None once it ends."""
        try:
            self.unsent: Iterator[tuple[RowKey, Request | RequestOutput]] | None = iter(self._rounds.send(self.outputs))
        except StopIteration as stop:
            self.unsent, self.result = None, stop.value
        self.outputs = []


class _Feed(Iterator[Request | RequestOutput], Generic[T]):
    """An iterator of the requests that are ready to send. After it ends, it can yield more once outputs arrive."""

    def __init__(self, work: Iterable[Rounds[T]]) -> None:
        self.pieces: list[_Piece[T]] = []
        self._work = iter(work)
        self._sending: deque[_Piece[T]] = deque()
        self._running: dict[int, tuple[_Piece[T], int, RowKey | None]] = {}
        self._sent = 0

    def __next__(self) -> Request | RequestOutput:
        while True:
            if not self._sending:
                self.pieces.append(piece := _Piece(next(self._work)))
                self._queue(piece)
            elif keyed := next((piece := self._sending[0]).unsent or iter(()), None):
                key, request = keyed
                if isinstance(request, Request):
                    request.salt, request.omits_prompt = key.identified(request).salt, True
                self._running[self._sent] = piece, len(piece.outputs), key if isinstance(request, Request) else None
                piece.outputs.append(None)
                piece.unanswered += 1
                self._sent += 1
                return request
            else:
                self._count_down(self._sending.popleft())

    def receive(self, output: RequestOutput) -> RowKey | None:
        """Hand an output to its piece, and return its key unless it failed before it reached the engines."""
        piece, place, key = self._running.pop(int(output.request_id))
        piece.outputs[place] = output
        self._count_down(piece)
        return key

    def _queue(self, piece: _Piece[T]) -> None:
        if piece.unsent is not None:
            piece.unanswered = 1  # The end of the round counts as one.
            self._sending.append(piece)

    def _count_down(self, piece: _Piece[T]) -> None:
        piece.unanswered -= 1
        if not piece.unanswered:
            piece.advance()
            self._queue(piece)
