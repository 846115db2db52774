"""Writes a batch run's output file atomically, and chooses where its journal is kept."""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath

import pyarrow as pa
from pyarrow import fs

from ...params.errors import InputError, StorageError
from ..files.filesystems import locate
from ..files.paths import absolute, without_secrets
from ..files.s3 import RetryingS3

_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}


class OutputFile:
    """The output file of a batch run. The constructor raises InputError if `location` cannot be a regular file."""

    def __init__(self, location: str, tmp_dir: str | None) -> None:
        self.name = without_secrets(location)
        self._filesystem, self._path = locate(location)
        self._is_local = isinstance(self._filesystem, fs.LocalFileSystem)
        kind = self._filesystem.get_file_info(self._path).type
        if kind not in (fs.FileType.File, fs.FileType.NotFound) or location.endswith("/"):
            raise InputError(f"the output {self.name} must be a regular file, such as results.jsonl")
        if self._is_local:
            self._path = os.path.realpath(self._path)  # A link stays a link.
            Path(self._path).parent.mkdir(parents=True, exist_ok=True)
        if self._is_local and tmp_dir is None:
            self.journal = Path(f"{self._path}.journal")
        else:
            place = hashlib.sha256(absolute(self.name).encode()).hexdigest()[:16]
            self.journal = Path(absolute(tmp_dir or tempfile.gettempdir()), f"rayform-{place}.journal")
            self.journal.parent.mkdir(parents=True, exist_ok=True)
            _create_private(self.journal)  # SQLite gives its log the same mode.

    def is_at(self, location: str) -> bool:
        filesystem, path = locate(location)
        is_local = isinstance(filesystem, fs.LocalFileSystem)
        return filesystem.type_name == self._filesystem.type_name and self._path == (
            os.path.realpath(path) if is_local else path
        )

    def write(self, lines: Iterable[str]) -> None:
        draft = Path(f"{self._path if self._is_local else self.journal}.draft")
        if not self._is_local:
            _create_private(draft)
        try:
            with pa.output_stream(str(draft), _CODECS.get(PurePosixPath(self.name).suffix), 2**20) as stream:
                for line in lines:
                    stream.write(f"{line}\n".encode())
            if self._is_local:
                with draft.open("rb") as file:
                    os.fsync(file.fileno())  # Otherwise a power cut could keep the new name and lose the bytes.
                draft.replace(self._path)
            elif isinstance(self._filesystem, RetryingS3):
                with draft.open("rb") as file:
                    self._filesystem.upload(file, self._path)
            else:
                fs.copy_files(str(draft), self._path, destination_filesystem=self._filesystem)
        except OSError as error:
            raise StorageError(f"cannot write {self.name}: {error}. The answers are kept for the next run") from None
        finally:
            draft.unlink(missing_ok=True)


def _create_private(path: Path) -> None:
    """Make sure that a file in a shared folder exists, belongs to this user, and can be read by nobody else."""
    with suppress(FileExistsError):
        path.touch(0o600, exist_ok=False)
    if path.is_symlink() or path.stat().st_uid != os.geteuid():
        raise InputError(f"{path} is a link or belongs to another user; choose another folder with --output-tmp-dir")
    path.chmod(0o600)
