"""Sets up a command's logging to the terminal."""

import logging
import os
import sys

logger = logging.getLogger("rayform")

QUIET_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # It writes around a progress bar.

        tqdm.write("warning: " * (record.levelno >= logging.WARNING) + self.format(record), sys.stderr)


def set_verbosity(verbose: bool) -> None:
    logger.handlers = [_Terminal()]
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    if not verbose:
        for name, value in QUIET_ENVIRONMENT.items():
            os.environ.setdefault(name, value)
