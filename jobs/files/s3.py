"""pyarrow's S3 file system, with retries for throttling and transient faults, and uploads in bounded memory."""

import io
import itertools
import random
import re
import shutil
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import IO, Any, Self, TypeVar

import pyarrow as pa
from pyarrow import fs

SDK_RETRIES = 10  # Per request. The waits double from 50 ms, and add up to 26 seconds.
RETRY_SECONDS = 30
SILENT_SECONDS = 120  # A store may send nothing while it copies or assembles a large object. The SDK waits only 3.
MAX_COPY_BYTES = 5 * 10**9  # S3 copies no larger object in one request.
UPLOAD_BYTES = 20 * 2**20  # Two of pyarrow's parts are in flight at a time.

# What AWS's SDK does not retry: another vendor's name for throttling, such as MinIO's SlowDownRead, and any
# error whose text is longer than the range that was asked for, since it is written to that range's buffer.
_MISSED_BY_SDK = re.compile(r"HTTP status (408|429|50[0234])|Failed to flush response stream")

T = TypeVar("T")


class RetryingS3(fs.S3FileSystem):  # type: ignore[misc]
    """An S3 file system that retries. A URI cannot set a retry strategy, and pyarrow's class loses it in pickling."""

    def __init__(self, options: dict[str, Any]) -> None:
        # Not AWS's "standard" strategy, whose quota of retries a long spell of throttling would use up.
        super().__init__(**options, retry_strategy=fs.AwsDefaultS3RetryStrategy(SDK_RETRIES))
        self._options = options

    @classmethod
    def like(cls, filesystem: fs.S3FileSystem) -> Self:
        _, (options,) = filesystem.__reduce__()  # The only way to the options that pyarrow has read from a URI.
        # With a delayed open, a small file is one request, not three.
        return cls(options | {"allow_delayed_open": True, "request_timeout": SILENT_SECONDS})

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._options,)

    def get_file_info(self, paths_or_selector: Any) -> Any:
        return _retried(super().get_file_info, paths_or_selector)

    def create_dir(self, path: str, *, recursive: bool = True) -> None:
        _retried(super().create_dir, path, recursive=recursive)

    def copy_file(self, src: str, dest: str) -> None:
        if (self.get_file_info(src).size or 0) <= MAX_COPY_BYTES:
            _retried(super().copy_file, src, dest)
            return
        with self.open_input_file(src) as source, tempfile.TemporaryFile() as file:
            shutil.copyfileobj(source, file, UPLOAD_BYTES)
            self.upload(file, dest)

    def move(self, src: str, dest: str) -> None:
        self.copy_file(src, dest)
        self.delete_file(src)

    def delete_file(self, path: str) -> None:
        delete, attempts = super().delete_file, itertools.count()

        def attempt() -> None:
            with suppress(FileNotFoundError) if next(attempts) else nullcontext():  # An earlier try deleted it.
                delete(path)

        _retried(attempt)

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(_Download(_retried(super().open_input_file, path)), "r")

    def open_input_stream(
        self, path: str, compression: str | None = "detect", buffer_size: int | None = None
    ) -> pa.NativeFile:
        if compression == "detect":
            compression = None
            with suppress(TypeError, ValueError):  # The name has no codec's suffix.
                compression = pa.Codec.detect(path).name
        return pa.input_stream(self.open_input_file(path), compression, buffer_size)

    def open_output_stream(self, path: str, compression: None = None) -> pa.NativeFile:
        """Return a stream into a temporary file, which is uploaded as it is when the stream closes."""
        return pa.PythonFile(_Spool(lambda file: self.upload(file, path)), "w")

    def upload(self, file: IO[bytes], path: str) -> None:
        """Send a whole local file. The object appears only when the upload is complete."""
        open_stream = super().open_output_stream

        def attempt() -> None:
            file.seek(0)
            with open_stream(path, compression=None) as stream:
                while block := file.read(UPLOAD_BYTES):
                    stream.flush()  # pyarrow would queue any number of parts in memory.
                    stream.write(block)

        # In a thread, since Ctrl-C would close the stream, and closing publishes whatever has been sent.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_retried, attempt).result()


class _Download(io.RawIOBase):
    def __init__(self, file: pa.NativeFile) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def read(self, size: int = -1) -> bytes:
        return bytes(_retried(self._file.read, None if size < 0 else size))  # A failed read keeps the position.


class _Spool(io.RawIOBase):
    def __init__(self, upload: Callable[[IO[bytes]], None]) -> None:
        self._upload, self._file = upload, tempfile.TemporaryFile()  # noqa: SIM115

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return self._file.write(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            with self._file:
                self._upload(self._file)


def _retried(operation: Callable[..., T], *arguments: Any, **options: Any) -> T:
    deadline, wait = time.monotonic() + RETRY_SECONDS, 0.05
    while True:
        try:
            return operation(*arguments, **options)
        except OSError as error:
            if not _MISSED_BY_SDK.search(str(error)) or time.monotonic() + wait > deadline:
                raise
        time.sleep(random.uniform(wait / 2, wait))
        wait = min(2 * wait, 5)
