"""Finds a model's files, in a folder or on the Hugging Face Hub."""

import re
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import constants, get_cached_repo_tree, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)

from ....params.config import EngineConfig
from ....params.errors import StorageError, first_line


def optional_file(model: str, name: str, revision: str | None, cache_dir: str | None = None) -> Path | None:
    """Return the local path of a model's file, downloading it if needed, or None if the model has no such file.

    If the Hub cannot tell whether the file exists, raise an OSError rather than treat it as absent.
    """
    if Path(model).is_dir():
        return path if (path := Path(model, name)).is_file() else None
    is_known_absent = _is_known_absent(model, name, revision, cache_dir)
    if is_known_absent and revision and re.fullmatch("[0-9a-f]{40}", revision):
        return None
    try:
        return Path(hf_hub_download(model, name, revision=revision, cache_dir=cache_dir))
    except (RepositoryNotFoundError, RevisionNotFoundError):
        raise
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        # A mirror may answer with a bare 404. Offline, the cache is all that there is of the model.
        answers = [
            cause.response.status_code for cause in (error, error.__cause__) if isinstance(cause, HfHubHTTPError)
        ]
        if HTTPStatus.NOT_FOUND in answers or is_known_absent or constants.HF_HUB_OFFLINE:
            return None
        raise StorageError(
            f"the Hugging Face Hub did not provide {name}: {first_line(error)} (HF_HUB_OFFLINE=1 uses what is cached)"
        ) from error


def has_config(config: EngineConfig) -> bool:
    """Return whether the model has a config.json that can be read now. An adapter or a missing model has none."""
    try:
        return optional_file(config.model, "config.json", config.revision) is not None
    except (OSError, ValueError):
        return False


def _is_known_absent(model: str, name: str, revision: str | None, cache_dir: str | None) -> bool:
    """Return whether the local Hub cache shows that the model has no such file.

    The cache records files that were not found, and the file list of a model that was downloaded whole.
    """
    if (known := try_to_load_from_cache(model, name, cache_dir, revision)) is not None:
        return not isinstance(known, str)
    try:
        return all(file.path != name for file in get_cached_repo_tree(model, revision=revision, cache_dir=cache_dir))
    except CachedRepoTreeNotFoundError:
        return False


def required_file(model: str, name: str, revision: str | None, cache_dir: str | None = None) -> Path:
    if (path := optional_file(model, name, revision, cache_dir)) is None:
        raise FileNotFoundError(f"it has no file {name}")
    return path
