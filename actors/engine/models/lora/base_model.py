"""An adapter that is named as the model, and the base that it names in turn."""

import contextlib
import re
from pathlib import Path

import msgspec

from .....params.config import EngineConfig
from .....params.errors import InputError
from .....params.lora import unusable
from .files import CONFIG, AdapterFiles, file_of

_OWN_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def split_adapter(config: EngineConfig) -> tuple[EngineConfig, AdapterFiles | None]:
    """The config that loads the base, and the adapter to merge into it. Any other model is its own base.

    A folder has no revisions, so there `revision` is the base's.
    """
    if not _is_adapter(config.model, config.revision):
        return config, None
    is_folder = Path(config.model).is_dir()
    files = AdapterFiles.find(config.model, config.revision)
    files.settings()  # So that an option that is not implemented need not wait for Ray.
    options = files.options()
    if not isinstance(base := options.get("base_model_name_or_path"), str) or not base:
        raise InputError(unusable(files.name, f"its {CONFIG} has no base_model_name_or_path"))
    revision = (config.revision if is_folder else None) or options.get("revision") or None
    config_of_base = msgspec.structs.replace(config, model=_locate(base, files), revision=revision)
    # Training often adds tokens or a chat template, and then saves the tokenizer beside the adapter.
    if config.tokenizer is None and file_of(config.model, "tokenizer.json", config.revision):
        config_of_base.tokenizer = config.model
        config_of_base.tokenizer_revision = None if is_folder else config.tokenizer_revision or config.revision
    return config_of_base, files


def _is_adapter(model: str, revision: str | None) -> bool:
    if (folder := Path(model)).is_dir():
        # Trainers leave a config.json beside an adapter, and an adapter beside the model that has it merged.
        return (folder / CONFIG).is_file() and not any((folder / name).is_file() for name in _OWN_WEIGHTS)
    from huggingface_hub import try_to_load_from_cache  # A folder need not wait for it to load.

    with contextlib.suppress(OSError, ValueError):  # Loading it as a model reports what is wrong.
        if not isinstance(try_to_load_from_cache(model, "config.json", revision=revision), str):
            return file_of(model, "config.json", revision) is None and file_of(model, CONFIG, revision) is not None
    return False


def _locate(base: str, files: AdapterFiles) -> str:
    """A relative path started from where the training ran, which is most likely above the adapter."""
    path = Path(base).expanduser()
    for folder in files.config.absolute().parents:
        if (folder / path / "config.json").is_file():
            return str((folder / path).resolve())
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base):
        cause = f"its base {base} is no model's folder; correct base_model_name_or_path in its {CONFIG}"
        raise InputError(unusable(files.name, cause))
    return base
