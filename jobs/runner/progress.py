"""Shows a job's progress on stderr: a bar on a terminal, and otherwise a periodic line of text."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from tqdm import tqdm

from ...params.outputs import Stats

REFRESH_SECONDS = 1
LINE_SECONDS = 30
SPEED_WINDOW = 120
"""Speeds are averaged over this many refreshes, so that they keep up with a growing pool of replicas."""


class Progress:
    def __init__(self, stats: Callable[[], Stats], total: int, resumed: int, *, shown: bool, per_row: int) -> None:
        """Track progress to `total` rows. `per_row` is the requests per row, or 0 to count rows only once written."""
        self._per_row = per_row
        self._stats, self._total, self._resumed = stats, total, resumed
        self._unsent = self._committed = 0
        before = stats() if shown else Stats()  # The engines may have worked for others.
        self._earlier_requests = sum(replica.requests for replica in before.replicas) + before.deduplicated_requests
        self._answered: dict[tuple[str, int], int] = {}  # By replica, so that those that have left still count.
        self._history = deque([(time.monotonic(), resumed, before.generated_tokens)], maxlen=SPEED_WINDOW)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._show, name="rayform-progress", daemon=True) if shown else None

    def __enter__(self) -> Self:
        if self._thread is not None:
            self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        if self._thread is not None:
            self._thread.join()

    def shard_committed(self, rows: int, requests: int) -> None:
        self._committed += rows
        self._unsent += rows - requests // max(self._per_row, 1)

    def _show(self) -> None:
        next_line = 0.0
        layout = "{percentage:3.0f}%|{bar}| {desc}"
        bar = tqdm(total=self._total, bar_format=layout, disable=None, leave=False, dynamic_ncols=True)
        with bar, suppress(RuntimeError):  # If the driver has gone, the job itself says so.
            while not self._stopped.wait(REFRESH_SECONDS):
                bar.n, line = self._status()
                if not bar.disable:
                    bar.set_description_str(line)
                elif time.monotonic() >= next_line:
                    print(line, file=sys.stderr, flush=True)
                    next_line = time.monotonic() + LINE_SECONDS

    def _status(self) -> tuple[int, str]:
        stats = self._stats()
        self._answered |= {(replica.node_id, replica.pid): replica.requests for replica in stats.replicas}
        requests = sum(self._answered.values()) + stats.deduplicated_requests - self._earlier_requests
        answered = requests // self._per_row if self._per_row else 0
        rows = min(self._total, self._resumed + max(self._committed, self._unsent + answered))
        now, tokens = time.monotonic(), stats.generated_tokens
        since, rows_before, tokens_before = self._history[0]
        if rows == self._resumed and tokens == tokens_before:
            self._history.clear()  # The wait for a first replica says nothing of the speed.
        self._history.append((now, rows, tokens))
        parts = [
            f"{rows:,}/{self._total:,} rows",
            f"{(tokens - tokens_before) / (now - since):,.0f} tokens/s",
            f"{len(stats.replicas)} replica{'s' * (len(stats.replicas) != 1)}",
        ]
        if rows > rows_before:
            parts.append(f"{tqdm.format_interval((self._total - rows) * (now - since) / (rows - rows_before))} left")
        return rows, ", ".join(parts)
