"""The driver's limits and timeouts."""

from dataclasses import dataclass

from ...actors.compiler import CompileFunction, real_compile
from ...params.config import EngineConfig


def max_running(config: EngineConfig) -> int:
    """The requests that one engine works on at once. On a GPU that is two steps' worth, which take turns."""
    return config.max_num_seqs * (2 if config.device == "cuda" else 1)


@dataclass(frozen=True)
class Policy:
    """Users do not set these. Tests do, so as not to wait."""

    tick_seconds: float = 1
    """How often the driver looks at what depends on time alone."""
    grow_seconds: float = 5
    """A request that takes longer asks for more replicas."""
    shrink_seconds: float = 30
    """A replica goes once the backlog has not needed it for this long."""
    straggler_seconds: float = 3
    """The least time after which an idle replica runs a copy of another's request."""
    hang_seconds: float = 900
    """A replica counts as dead once it has been silent, or in one step, for this long."""
    start_idle_seconds: float = 900
    """A replica's start hangs once it has neither moved data nor computed for this long."""
    start_busy_seconds: float = 3600
    """Or once it has only computed for this long."""
    placement_seconds: float = 30
    """After this long without room for a replica, the user is told."""
    slow_compile_seconds: float = 1
    """A constraint waits this long behind others before another compiler takes it."""
    compile_deadline_seconds: float = 60
    starts_compiler_early: bool = False
    """Whether one comes up while the first replica loads, so that the first constraint need not wait for a process."""
    compiler_idle_seconds: float = 120
    driver_mask_bytes: int = 512 * 2**20
    remembered_output_bytes: int = 64 * 2**20
    """The outputs of greedy requests that are kept for equal ones."""
    worker_mask_bytes: int = 256 * 2**20
    replica_attached_bytes: int = 128 * 2**20
    """A replica gets no new images while its requests have this many bytes of them."""
    compile_function: CompileFunction = real_compile
