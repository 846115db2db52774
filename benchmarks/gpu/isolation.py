"""Each task gets a process of its own, which leaves the GPU empty for the next however it ends."""

import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from .workloads import Setting

Figures = dict[str, Any]
Task = Callable[[Setting], Iterator[Figures]]

OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


class OutOfTime(Exception):
    pass


def run_alone(task: Task, setting: Setting, deadline: float) -> Iterator[Figures]:
    """Its figures as they come. A failure is a last one, with an `error`."""
    if time.monotonic() >= deadline:
        raise OutOfTime
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run, args=(task, setting, sender))
    process.start()
    sender.close()
    try:
        while receiver.poll(max(deadline - time.monotonic(), 0)):
            if (figures := receiver.recv()) is None:
                return
            yield figures
        raise OutOfTime
    except EOFError:
        process.join()
        yield {"error": f"its process ended with status {process.exitcode}"}
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # With those that vLLM starts.
        process.kill()
        process.join()


def _run(task: Task, setting: Setting, sender: Connection) -> None:
    os.setsid()
    os.environ.update(OFFLINE)
    try:
        for figures in task(setting):
            sender.send(figures)
    except ModuleNotFoundError as error:
        sender.send({"error": f"{error}; docs/gpus.md lists the wheels to bring to a machine with no network"})
    except Exception as error:
        traceback.print_exc()
        sender.send({"error": f"{type(error).__name__}: {error}"})
    sender.send(None)
