"""Makes text safe for a terminal or a log. Cells, file names and answers may hold secrets and escape codes."""

import json
import logging

from .paths import scrubbed


def printable(line: str) -> str:
    """Remove the credentials and queries of URIs, and escape control characters, line breaks included."""
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in scrubbed(line))


def scrub_record(record: logging.LogRecord) -> bool:
    """Make a log record's message and traceback printable, line by line, before any handler sees them."""
    record.msg, record.args = _printable_lines(record.getMessage()), ()
    if record.exc_info:
        record.exc_text = _printable_lines(logging.Formatter().formatException(record.exc_info))
    return True


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))
