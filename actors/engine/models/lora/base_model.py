"""Finds the base model when the `model` argument names a LoRA adapter."""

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
    """Return the base model's config and the adapter to merge into it, or (config, None) if it is no adapter.

    An adapter in a folder has no revisions, so there `revision` applies to the base model.
    """
    if not _is_adapter(config.model, config.revision):
        return config, None
    is_folder = Path(config.model).is_dir()
    files = AdapterFiles.find(config.model, config.revision)
    files.settings()  # Refuse unsupported options now, before Ray starts.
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
        # Trainers may leave a config.json beside an adapter, or an adapter beside the model that it was merged into.
        return (folder / CONFIG).is_file() and not any((folder / name).is_file() for name in _OWN_WEIGHTS)
    from huggingface_hub import try_to_load_from_cache  # Imported late, since a folder does not need it.

    with contextlib.suppress(OSError, ValueError):  # Loading it as a model reports what is wrong.
        if not isinstance(try_to_load_from_cache(model, "config.json", revision=revision), str):
            return file_of(model, "config.json", revision) is None and file_of(model, CONFIG, revision) is not None
    return False


def _locate(base: str, files: AdapterFiles) -> str:
    """Return the base model's folder or Hub name.

    A relative path is looked up in each folder above the adapter, where the training most likely ran.
    """
    path = Path(base).expanduser()
    for folder in files.config.absolute().parents:
        if (folder / path / "config.json").is_file():
            return str((folder / path).resolve())
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", base):
        cause = f"its base {base} is not a model folder; correct base_model_name_or_path in its {CONFIG}"
        raise InputError(unusable(files.name, cause))
    return base
