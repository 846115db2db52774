"""Measures a worker's CPU time and I/O, to tell an engine that is slow to start from one that hangs."""

import resource
from pathlib import Path
from typing import NamedTuple

from ..params.config import EngineConfig


class Activity(NamedTuple):
    cpu_seconds: float = 0
    nbytes: int = 0
    """Bytes read, written, downloaded or made resident so far. Only its growth is meaningful, not its value."""


def measure_activity(config: EngineConfig) -> Activity:
    usages = [resource.getrusage(whose) for whose in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    nbytes = sum(512 * (each.ru_inblock + each.ru_oublock) + 4096 * each.ru_majflt for each in usages)
    return Activity(cpu_seconds, nbytes + 1024 * usages[0].ru_maxrss + _downloaded_bytes(config))


def _downloaded_bytes(config: EngineConfig) -> int:
    """Return the size of the model's files in the Hub cache, whichever process downloads them.

    When replicas share a cache, one downloads a file while the others wait idle.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    try:
        cache = Path(config.download_dir or HF_HUB_CACHE).expanduser()
        files = (cache / f"models--{config.model.replace('/', '--')}" / "blobs").iterdir()
        return sum(512 * file.stat().st_blocks for file in files)
    except OSError:  # The model is a local folder, or a finished download has just been renamed.
        return 0
