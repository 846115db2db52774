import logging
import os
import shlex
from unittest import mock

import pytest

from rayform.jobs.cli.main import main
from tests.jobs.support import numbered, write_input


@pytest.fixture
def rayform(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder with a small input, and returns its exit status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    write_input(tmp_path, numbered(3) | {"Valid": [True] * 3})
    logger = logging.getLogger("rayform")
    monkeypatch.setattr(logger, "handlers", [])
    level = logger.level

    def command(line):
        try:
            main(shlex.split(line))
        except SystemExit as stopped:
            return stopped.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    with mock.patch.dict(os.environ):
        yield command
    logger.setLevel(level)
