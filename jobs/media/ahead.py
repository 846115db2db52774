"""Prefetching in threads, with bounded memory."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

MAX_THREADS = 16
AHEAD_BYTES = 64 * 2**20

T = TypeVar("T")
R = TypeVar("R")


def read_ahead(function: Callable[[T], R], items: Iterable[T], size: Callable[[R], int]) -> Generator[R, None, None]:
    """Yield `function(item)` for each item in order, computing ahead in threads.

    The `size` of recent results sets how many are prefetched, so that about AHEAD_BYTES are in flight.
    """
    unread = iter(items)
    pending: deque[Future[R]] = deque()
    sizes = deque([AHEAD_BYTES // 4], maxlen=MAX_THREADS)
    pool = ThreadPoolExecutor(MAX_THREADS, "rayform-media")
    try:
        while True:
            depth = min(max(AHEAD_BYTES // max(*sizes, 1), 2), 2 * MAX_THREADS)
            pending += [pool.submit(function, item) for item in itertools.islice(unread, max(depth - len(pending), 0))]
            if not pending:
                return
            result = pending.popleft().result()
            sizes.append(size(result))
            yield result
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
