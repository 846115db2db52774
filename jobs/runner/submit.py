"""Submits jobs through Ray's Jobs API, so that they outlive the submitting process."""

import json
import logging
import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock
from urllib.parse import urlsplit

import msgspec
from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from ...cluster.runtime import ray_internals
from ...params.errors import InputError, RunError
from ..files.paths import is_uri, without_secrets
from ..sources.source import MissingInput
from .job_secrets import JobSecrets
from .plan import Plan
from .quiet import quiet
from .settings import SUBMITTED_FILE, Settings

logger = logging.getLogger("rayform")

POLL_SECONDS = 1
BAD_INPUT = 2
CLASS_FILE = "classes.msgpack"
SECRETS_KEY_FILE = "secrets.key"
"""The file in the package that holds the name, and only the name, under which the cluster keeps the job's secrets."""

_FOLDERS = ("actors", "cluster", "jobs", "kernels", "params")
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_ADDRESS_VARIABLES = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")


class SubmittedJob:
    """A handle to a job that was submitted to a cluster. Ray's own `ray job` commands accept its `id` too."""

    def __init__(self, client: JobSubmissionClient, address: str, job_id: str) -> None:
        self.id = job_id
        self._client, self._address = client, address

    def status(self) -> JobStatus:
        """Return the job's status: PENDING, RUNNING, SUCCEEDED, FAILED or STOPPED. It also equals that name as text."""
        with _blaming(self._address):
            return self._client.get_job_status(self.id)

    def logs(self) -> str:
        """Return everything that the job has logged so far."""
        with _blaming(self._address):
            return self._client.get_job_logs(self.id)

    def stop(self) -> None:
        """Stop the job. Its finished shards are kept, so submitting it again resumes it."""
        with _blaming(self._address):
            self._client.stop_job(self.id)

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Wait for the job to end.

        Args:
            timeout: The most seconds to wait, or None for no limit.

        Returns:
            SUCCEEDED or STOPPED.

        Raises:
            InputError: The job failed because of its arguments, input or output.
            RunError: The job failed for another reason.
            TimeoutError: The job has not ended within `timeout`.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        while not (status := self.status()).is_terminal():
            if deadline is not None and time.monotonic() > deadline:
                raise TimeoutError(f"the job {self.id} is still {status} after {timeout} s")
            time.sleep(POLL_SECONDS)
        if status == JobStatus.FAILED:
            with _blaming(self._address):
                info = self._client.get_job_info(self.id)
            errors = [line for line in self.logs().splitlines() if line.startswith("error: ")]
            cause = errors[-1].removeprefix("error: ") if errors else info.message
            raise (InputError if info.driver_exit_code == BAD_INPUT else RunError)(f"the job {self.id} failed: {cause}")
        return status


def submit(settings: Settings, address: str) -> SubmittedJob:
    tasks = settings.steps.tasks
    if any(task.sampling_params.logits_processors for task in tasks.values()):
        raise InputError("logits_processors cannot be submitted, since a job's settings travel as data")
    address = address if is_uri(address) else f"http://{address}"
    if not address.startswith(("http://", "https://")):
        raise InputError(f"the address must be a Ray dashboard's, such as http://127.0.0.1:8265, got {address}")
    secrets = JobSecrets.of(settings)
    if secrets and urlsplit(address).scheme == "http" and urlsplit(address).hostname not in _THIS_MACHINE:
        logger.warning("the job's secrets go to %s unencrypted; prefer https or a tunnel", without_secrets(address))
    try:
        Plan(settings)
    except MissingInput as error:
        logger.warning("%s; going on, since the cluster may have it", error)
    job_id = f"rayform-{uuid.uuid4().hex[:12]}"
    verbose = " --verbose" if logger.isEnabledFor(logging.DEBUG) else ""
    with (
        _blaming(address),
        quiet("ray", ray_internals.JOBS_CLIENT_LOGGER),
        tempfile.TemporaryDirectory() as folder,
    ):
        client = _connect(address)
        package = Path(folder, "rayform")
        _copy_package(package)
        (package / SUBMITTED_FILE).write_text(json.dumps(secrets.hide(settings.as_arguments())))
        classes = {name: pickled for name, task in tasks.items() if (pickled := task.pickled_class())}
        (package / CLASS_FILE).write_bytes(msgspec.msgpack.encode(classes))
        if secrets:
            (package / SECRETS_KEY_FILE).write_text(key := f"rayform-{uuid.uuid4().hex}")
            ray_internals.deposit(client, key, msgspec.msgpack.encode(secrets))
        client.submit_job(
            submission_id=job_id,
            entrypoint=f"python -P -m rayform.jobs.cli.submitted{verbose}",
            # Not a working_dir: a new node unpacks that anew, under the workers of any node that shares its disk.
            runtime_env={"py_modules": [str(package)]},
        )
    return SubmittedJob(client, address, job_id)


def receive_secrets(package: Path) -> JobSecrets:
    """Fetch, on the cluster, the secrets of the job that was uploaded with `package`."""
    if not (file := package / SECRETS_KEY_FILE).exists():
        return JobSecrets({}, {})
    if (data := ray_internals.withdraw(file.read_text())) is None:
        raise RunError("the cluster dropped the job's secrets before the job started; submit it again")
    return msgspec.msgpack.decode(data, type=JobSecrets)


def _connect(address: str) -> JobSubmissionClient:
    with mock.patch.dict(os.environ, dict.fromkeys(_ADDRESS_VARIABLES, "")):  # Ray would prefer them to `address`.
        return JobSubmissionClient(address)


def _copy_package(target: Path) -> None:
    """Copy rayform's code to `target` in its installed layout, whether it runs from an install or a checkout."""
    root = Path(__file__).parents[2]
    front_door = root if (root / "__init__.py").exists() else root / "rayform"
    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(front_door, target, ignore=caches)
    if front_door != root:
        for name in _FOLDERS:
            shutil.copytree(root / name, target / name, ignore=caches)


@contextmanager
def _blaming(address: str) -> Iterator[None]:
    shown = without_secrets(address)
    try:
        yield
    except AuthenticationError:
        raise PermissionError(
            f"the cluster at {shown} refused the token, or got none; "
            "set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN to the cluster's token"
        ) from None
    except OSError as error:
        raise ConnectionError(f"cannot reach a Ray dashboard at {shown}: {error}") from None
