"""Opens the file system of a path or URI. Object stores are set up to retry transient failures."""

import pyarrow as pa
from pyarrow import fs

from ...params.errors import InputError, StorageError
from .paths import absolute, is_uri, without_secrets
from .s3 import RetryingS3
from .uris import Uri

GCS_RETRY_SECONDS = 60  # Google's own limit would spend 15 minutes on a wrong endpoint.

_S3_OPTIONS_ONLY_IN_URIS = ("tls_verify_certificates", "tls_ca_dir_path", "smart_defaults")


def locate(location: str) -> tuple[fs.FileSystem, str]:
    """Return the file system and path of a location. Raise InputError or StorageError, without the URI's secrets."""
    if not is_uri(location):
        return fs.LocalFileSystem(), absolute(location)
    uri = Uri.parse(location)
    if uri.scheme in ("gs", "gcs") and not uri.has_option("retry_limit_seconds"):
        uri = uri.with_option("retry_limit_seconds", GCS_RETRY_SECONDS)
    text = location if uri.is_fsspec else uri.encoded()
    try:
        filesystem, path = fs.FileSystem.from_uri(text)
    except (ValueError, ImportError, OSError, pa.ArrowException) as error:
        reason = str(error).replace(text, without_secrets(location))
        kind = StorageError if isinstance(error, OSError) else InputError
        raise kind(f"cannot open {without_secrets(location)}: {reason}") from None
    if isinstance(filesystem, fs.S3FileSystem) and not any(map(uri.has_option, _S3_OPTIONS_ONLY_IN_URIS)):
        filesystem = RetryingS3.like(filesystem)
    return filesystem, path.rstrip("/")
