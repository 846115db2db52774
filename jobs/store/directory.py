"""The files of one folder, on a disk or in an object store, with atomic writes."""

import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from ...params.errors import StorageError
from ..files.filesystems import locate
from ..files.paths import without_secrets

DRAFT = re.compile(r"\.rayform-[0-9a-f]{32}\.tmp")

Content = bytes | Callable[[pa.NativeFile], None]
"""A file's content: its bytes, or a function that writes them to a stream."""


class Store:
    """Reads and writes the files of one folder, local or in an object store."""

    def __init__(self, location: str) -> None:
        self.name = without_secrets(location)
        self._filesystem, self.path = locate(location)
        self.is_local = isinstance(self._filesystem, fs.LocalFileSystem)

    def is_file(self) -> bool:
        return bool(self._filesystem.get_file_info(self.path).is_file)

    def create(self) -> None:
        if self._filesystem.get_file_info(self.path).type == fs.FileType.NotFound:
            self._filesystem.create_dir(self.path)

    def listing(self) -> dict[str, fs.FileInfo]:
        found = self._filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return dict(sorted((info.base_name, info) for info in found))

    def has(self, name: str) -> bool:
        return bool(self._filesystem.get_file_info(self._path_of(name)).is_file)

    def open(self, name: str) -> pa.NativeFile:
        return self._filesystem.open_input_file(self._path_of(name))

    def read(self, name: str) -> bytes:
        with self.open(name) as file:
            return bytes(file.read())

    def write(self, name: str, content: Content) -> None:
        """Write a file in place, so a reader may see it incomplete."""
        with self._filesystem.open_output_stream(self._path_of(name)) as stream:
            if callable(content):
                content(stream)
            else:
                stream.write(content)

    def delete(self, name: str) -> None:
        try:
            self._filesystem.delete_file(self._path_of(name))
        except OSError:
            if self.has(name):
                raise

    def commit(self, name: str, content: Content, require_ownership: Callable[[], None]) -> None:
        """Write a file atomically: first under a temporary name, and then rename it.

        Ownership is checked between the two steps. A job that takes over the folder deletes all temporary files, so a
        writer that was paused just after its check has nothing left to rename.
        """
        draft = f".rayform-{uuid.uuid4().hex}.tmp"
        try:
            self.write(draft, content)
            if self.is_local:
                with Path(self._path_of(draft)).open("rb") as file:
                    os.fsync(file.fileno())  # Otherwise a power cut could keep the new name and lose the bytes.
            require_ownership()
            self._rename(draft, name)
        except BaseException as error:
            with suppress(OSError):
                self.delete(draft)
            if isinstance(error, OSError):
                raise StorageError(f"cannot write {name} in {self.name}: {error}") from None
            raise

    def _rename(self, old: str, new: str) -> None:
        try:
            self._filesystem.move(self._path_of(old), self._path_of(new))
        except NotImplementedError:
            # Azure renames only with a hierarchical namespace. Writing in place would show an empty blob meanwhile.
            self._filesystem.copy_file(self._path_of(old), self._path_of(new))
            self.delete(old)

    def _path_of(self, name: str) -> str:
        return f"{self.path}/{name}"
