"""Reads image files by path or URI, but only from under the allowed folders."""

import functools
import os
import posixpath
import re
import stat
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs

from ...params import media
from ...params.errors import InputError
from ..files.filesystems import locate
from ..files.paths import is_uri, scrubbed, without_secrets
from ..files.uris import Uri

_FILE_URL = re.compile(r"file:(?://(?:localhost)?)?(?P<path>/(?!/).*)", re.IGNORECASE | re.DOTALL)
_SAME_STORE = {"s3a": "s3", "gcs": "gs"}


class AllowedFolders:
    def __init__(self, base: str | None, other: str | None) -> None:
        """Allow the input's folder, `base`, where relative paths start, and `other`, the allowed_local_media_path."""
        folders = [_without_file_scheme(os.fspath(folder)) for folder in (base, other) if folder]
        self._local = [Path(os.path.realpath(folder)) for folder in folders if not is_uri(folder)]
        self._stores = [_StoreFolder(folder) for folder in folders if is_uri(folder)]
        self._base = Path() if not base else self._stores[0] if is_uri(folders[0]) else self._local[0]
        places = "the input's folder or allowed_local_media_path" if base else "allowed_local_media_path"
        self._refusal = f"it is not under {places}" + ("" if other else ", which is not set")

    def read(self, location: str) -> bytes:
        try:
            return self._read(_without_file_scheme(location))
        except FileNotFoundError:
            cause = "there is no such file"
        except (OSError, ValueError, pa.ArrowException) as error:
            cause = getattr(error, "strerror", None) or scrubbed(str(error))
        raise InputError(f"cannot open the image {shortened(without_secrets(location))}: {cause}")

    def _read(self, location: str) -> bytes:
        if is_uri(location):
            keys = [(store, store.key_of_uri(Uri.parse(location))) for store in self._stores]
        elif isinstance(self._base, _StoreFolder) and not location.startswith("/"):
            keys = [(self._base, _inside(location))]
        else:
            path = Path(os.path.realpath(self._base / location if isinstance(self._base, Path) else location))
            if any(map(path.is_relative_to, self._local)):
                return _read_regular_file(path)
            keys = []
        for store, key in keys:
            if key is not None:
                return store.read(key)
        raise InputError(self._refusal)


def shortened(location: str) -> str:
    """Quote a location for an error message, and cut out its middle if it is very long."""
    return repr(location if len(location) <= 200 else f"{location[:100]}...{location[-60:]}")


class _StoreFolder:
    """An allowed folder in an object store.

    Credentials and options, such as the endpoint, come only from the folder's own URI and never from a cell's.
    """

    def __init__(self, location: str) -> None:
        self._location = location
        self._uri = Uri.parse(location)

    @functools.cached_property
    def _located(self) -> tuple[fs.FileSystem, str]:
        return locate(self._location)

    def key_of_uri(self, uri: Uri) -> str | None:
        prefix, place = _address(self._uri).rstrip("/") + "/", _address(uri)
        return _inside(place.removeprefix(prefix)) if place.startswith(prefix) else None

    def read(self, key: str) -> bytes:
        filesystem, folder = self._located
        with filesystem.open_input_file(f"{folder}/{key}") as file:
            media.check_file_size(file.size())
            return bytes(file.read())


def _address(uri: Uri) -> str:
    return f"{_SAME_STORE.get(uri.scheme, uri.scheme)}://{uri.place if uri.is_fsspec else unquote(uri.place)}"


def _inside(relative: str) -> str | None:
    key = posixpath.normpath(relative)
    return None if key.startswith("/") or ".." in re.split(r"[/\\]", unquote(key)) else key


def _without_file_scheme(location: str) -> str:
    match = _FILE_URL.fullmatch(location)
    return unquote(match["path"]) if match else location


def _read_regular_file(path: Path) -> bytes:
    status = path.lstat()
    if not stat.S_ISREG(status.st_mode):  # A pipe or a device may never end.
        raise InputError("it is not a regular file")
    media.check_file_size(status.st_size)
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        if not os.path.samestat(status, os.fstat(file.fileno())):
            raise InputError("it was replaced while it was opened")
        return file.read(status.st_size)
