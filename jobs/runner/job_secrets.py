"""A submitted job's secrets. They are sent apart from its package and settings, which the whole cluster can read."""

import contextlib
import copy
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import msgspec

from ...cluster.runtime.secrets import Secrets
from ...params.errors import InputError
from ..files.paths import without_secrets
from ..steps.task_list import step_arguments
from .settings import Settings

KEY_FILE_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
"""The variable that holds the path of Google's key file. The file itself is sent too, since the cluster lacks it."""

_MEDIA = "allowed_local_media_path"


class JobSecrets(msgspec.Struct):
    variables: dict[str, str]
    locations: dict[str, str]
    """The job's input, output and image folder URIs that contain credentials or a query, by setting."""
    key_file: bytes | None = None

    @classmethod
    def of(cls, settings: Settings) -> Self:
        engines = {name: task.engine for name, task in settings.steps.tasks.items()}
        variables = Secrets.read(name for engine in engines.values() for name in engine.secrets).variables
        locations = {"input": settings.input, "output": settings.output, "reuse": settings.reuse or ""}
        locations |= {f"{_MEDIA} {name}": engine.allowed_local_media_path or "" for name, engine in engines.items()}
        secrets = cls(variables, {name: uri for name, uri in locations.items() if uri != without_secrets(uri)})
        if path := variables.get(KEY_FILE_VARIABLE):
            try:
                secrets.key_file = Path(path).read_bytes()
            except OSError as error:
                raise InputError(f"cannot read the file that {KEY_FILE_VARIABLE} names: {error.strerror}") from None
        return secrets

    def __bool__(self) -> bool:
        return bool(self.variables or self.locations)

    def __repr__(self) -> str:
        return "JobSecrets(...)"

    def hide(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return _located(arguments, {name: without_secrets(uri) for name, uri in self.locations.items()})

    @contextlib.contextmanager
    def installed(self, arguments: dict[str, Any]) -> Iterator[dict[str, Any]]:
        """Put the secrets in the environment, and yield `arguments` with credentials back in their URIs."""
        os.environ.update(self.variables)
        with tempfile.TemporaryFile() as file:  # It has no name, so not even a killed job leaves it behind.
            if self.key_file is not None:
                file.write(self.key_file)
                file.flush()
                os.environ[KEY_FILE_VARIABLE] = f"/proc/{os.getpid()}/fd/{file.fileno()}"
            yield _located(arguments, self.locations)


def _located(arguments: dict[str, Any], locations: dict[str, str]) -> dict[str, Any]:
    located = copy.deepcopy(arguments)
    for key, location in locations.items():
        name, _, step = key.partition(" ")
        (step_arguments(located)[step]["engine"] if step else located)[name] = location
    return located
