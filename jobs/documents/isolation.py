"""A pool of child processes for parsers, so that a crash, a hang or a huge allocation fails only one document."""

import atexit
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar, cast

from ...params.errors import InputError, RunError
from . import limits

PROCESSES = min(len(os.sched_getaffinity(0)), 16)

T = TypeVar("T")


class _Child:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                process_group=0,  # Ctrl-C is for the parent to handle.
            )
        try:
            self._connection.recv()
        except EOFError:
            raise RunError(f"a document parser did not start (exit status {self.process.wait()})") from None

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Call the function in the child process. Return its result, or the exception for the caller to raise."""
        try:
            self._connection.send((function, arguments, limits.MAX_CPU_SECONDS))
            if self._connection.poll(limits.MAX_WAIT_SECONDS):
                return self._connection.recv()
            cause = f"the parser did not answer within {limits.MAX_WAIT_SECONDS} s"
        except (EOFError, ConnectionError):
            if (status := self.process.wait()) == -signal.SIGPROF:
                cause = f"parsing it takes more than the limit of {limits.MAX_CPU_SECONDS} s"
            else:
                how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
                cause = f"it crashed the parser ({how}); it may be damaged, or need {_MEMORY_LIMIT}"
        except BaseException:
            self.close()
            raise
        self.close()
        return InputError(cause)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._connection.close()


_MEMORY_LIMIT = f"more than the limit of {limits.MAX_MEMORY_BYTES // 2**30} GiB of memory"
_slots = threading.Semaphore(PROCESSES)
_idle: list[_Child] = []


def isolated(function: Callable[..., T], *arguments: Any) -> T:
    """Call a module-level function in a child process and return its result.

    Raises InputError with the cause if the call fails, or RunError if the parser is missing or does not start.
    """
    with _slots:
        child = _take_idle() or _Child()
        result = child.call(function, arguments)
        _idle.append(child)
    if isinstance(result, Exception):
        raise result
    return cast(T, result)


def _take_idle() -> _Child | None:
    with suppress(IndexError):
        while (child := _idle.pop()).process.poll() is not None:
            child.close()
        return child
    return None


@atexit.register
def _close_idle() -> None:
    while child := _take_idle():
        child.close()


def serve() -> None:
    """Run the child process's main loop: answer the parent's calls until the connection closes."""
    with suppress(ValueError):  # The process has a lower limit already.
        resource.setrlimit(resource.RLIMIT_AS, (limits.MAX_MEMORY_BYTES, limits.MAX_MEMORY_BYTES))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    sys.setrecursionlimit(10_000)  # The converters recurse a few times for each level of markup.
    parent = Connection(sys.stdin.fileno())
    with suppress(EOFError, ConnectionError):
        parent.send(None)
        while True:
            parent.send(_outcome(*parent.recv()))


def _outcome(function: Callable[..., Any], arguments: tuple[Any, ...], cpu_seconds: float) -> Any:
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)  # The signal ends the process, even inside native code.
    try:
        return function(*arguments)
    except InputError as error:
        return InputError(str(error))
    except ImportError as error:
        return RunError(f"a document parser is not installed: {error}")
    except MemoryError:
        return InputError(f"parsing it needs {_MEMORY_LIMIT}")
    except RecursionError:
        return InputError("it is nested too deeply")
    except Exception as error:  # The libraries raise anything on a damaged file.
        return InputError(f"it is damaged ({type(error).__name__}: {error!s:.200})")
