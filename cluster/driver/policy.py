"""The driver's limits and timeouts."""

from dataclasses import dataclass

from ...actors.compiler import CompileFunction, real_compile
from ...params.config import EngineConfig


def max_running(config: EngineConfig) -> int:
    """Return how many requests one engine runs at once: `max_num_seqs`, or twice that on a GPU, where steps overlap."""
    return config.max_num_seqs * (2 if config.device == "cuda" else 1)


@dataclass(frozen=True)
class Policy:
    """The driver's internal timeouts and limits. Users do not set them, but tests shorten them."""

    tick_seconds: float = 1
    """The interval at which the driver rescales, checks for stragglers and records metrics."""
    grow_seconds: float = 5
    """More replicas are requested once a request has been open for this long."""
    shrink_seconds: float = 30
    """A replica is removed once the backlog has not needed it for this long."""
    straggler_seconds: float = 3
    """The minimum time that a request must have run before an idle replica runs a copy of it (hedging)."""
    hang_seconds: float = 900
    """A replica counts as dead once it has been silent, or in one step, for this long."""
    start_idle_seconds: float = 900
    """A starting replica counts as hung once it has done neither I/O nor computation for this long."""
    start_busy_seconds: float = 3600
    """A starting replica also counts as hung once it has computed without any I/O for this long."""
    placement_seconds: float = 30
    """The user is warned once a replica has waited this long for room in the cluster."""
    slow_compile_seconds: float = 1
    """A constraint waits this long behind others before another compiler takes it."""
    compile_deadline_seconds: float = 60
    starts_compiler_early: bool = False
    """Whether a compiler starts while the first replica loads, so that the first constraint need not wait for one."""
    compiler_idle_seconds: float = 120
    driver_mask_bytes: int = 512 * 2**20
    remembered_output_bytes: int = 64 * 2**20
    """The size of the cache of greedy requests' outputs, which answers equal requests that come later."""
    worker_mask_bytes: int = 256 * 2**20
    replica_attached_bytes: int = 128 * 2**20
    """A replica gets no new images while its open requests hold this many bytes of attachments."""
    compile_function: CompileFunction = real_compile
