"""The entry point that a cluster runs for a submitted job. The job's settings were uploaded inside the package."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import msgspec

from ..runner.settings import SUBMITTED_FILE
from ..runner.submit import CLASS_FILE, receive_secrets
from ..steps.task import restore_class
from ..steps.task_list import step_arguments
from .main import JobCommand, main, rayform, run

PACKAGE = Path(__file__).parents[2]


@rayform.command(cls=JobCommand, hidden=True)
def submitted(_: dict[str, Any]) -> None:
    """Run the uploaded job, after restoring the secrets and Pydantic classes that were sent with its settings."""
    arguments = json.loads((PACKAGE / SUBMITTED_FILE).read_bytes())  # Not as a job file, whose choices are text.
    secrets = receive_secrets(PACKAGE)
    for step, pickled_class in msgspec.msgpack.decode((PACKAGE / CLASS_FILE).read_bytes()).items():
        restore_class(step_arguments(arguments)[step], pickled_class)
    assert run.callback is not None
    with secrets.installed(arguments) as restored:
        run.callback(restored)


if __name__ == "__main__":
    os.chdir(PACKAGE.parent)  # Workers import from this directory first, so it must hold no other rayform.
    main(["submitted", *sys.argv[1:]])
