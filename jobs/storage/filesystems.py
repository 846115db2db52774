"""The file system behind a path or a URI."""

from pyarrow import fs

from .paths import absolute, is_uri


def locate(location: str) -> tuple[fs.FileSystem, str]:
    if not is_uri(location):
        return fs.LocalFileSystem(), absolute(location)
    filesystem, path = fs.FileSystem.from_uri(location)
    return filesystem, path.rstrip("/")
