"""Reading in threads, a bounded way ahead of whoever takes the results."""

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
    """Like `map`. A result's bytes are known only once it is read, so the last few decide how many are under way."""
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
