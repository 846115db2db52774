"""Keeps Ray Data off the terminal, unless rayform's logger is at DEBUG."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("rayform")

_STDERR = 2
_FALSE_ALARM = b"has constructor arguments in the object store"


@contextmanager
def quiet_ray_data() -> Iterator[None]:
    chatter = logging.getLogger("ray.data")
    level = chatter.level
    if not logger.isEnabledFor(logging.DEBUG):
        chatter.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        chatter.setLevel(level)


@contextmanager
def without_false_alarm() -> Iterator[None]:
    """Ray's native code prints an error whenever Ray Data starts its first actor. All else is only delayed."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(_STDERR), "wb") as stderr:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.writelines(line for line in held if _FALSE_ALARM not in line)
