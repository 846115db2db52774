"""Suppresses Ray's noisy logging, unless rayform's logger is at DEBUG."""

import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("rayform")

_STDERR = 2
_FALSE_ALARM = b"has constructor arguments in the object store"


@contextmanager
def quiet(*logger_names: str) -> Iterator[None]:
    levels = {chatter: chatter.level for chatter in map(logging.getLogger, logger_names)}
    if not logger.isEnabledFor(logging.DEBUG):
        for chatter in levels:
            chatter.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        for chatter, level in levels.items():
            chatter.setLevel(level)


@contextmanager
def without_false_alarm() -> Iterator[None]:
    """Buffer stderr, and then print it without the spurious error that Ray logs when Ray Data starts an actor."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(_STDERR), "wb") as stderr:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.writelines(line for line in held if _FALSE_ALARM not in line)
