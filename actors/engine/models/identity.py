"""Identifies a model without loading it: by its commit on the Hub, or by digests of its folder's files.

Output folders record these digests, so the way they are computed must not change.
"""

import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import msgspec
import xxhash

from ....params.config import EngineConfig
from ....params.errors import InputError
from ....params.wire import describe
from .lora.base_model import split_adapter

WHOLE_WEIGHTS_BYTES = 512 * 2**20
"""`ModelIdentity.weights` hashes larger weights by sampling: at each tensor's ends, and evenly through each file."""
SAMPLE_BYTES = 4096
EVEN_SAMPLES = 256
MAX_HEADER_BYTES = 100_000_000  # The safetensors format's own limit.

# In the order in which transformers prefers them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SENTENCE_TRANSFORMERS = (
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("*_Pooling/config.json", "*_Dense/*"),
)
_CONFIG = ("config.json", "generation_config.json", *_SENTENCE_TRANSFORMERS)
_TOKENIZER = (
    *("tokenizer.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.model", "*.tiktoken"),
)
_PROCESSOR = ("preprocessor_config.json", "processor_config.json")
_CHAT_TEMPLATE = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")


class ModelIdentity(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The commits of a Hub model, or the content digests of a model folder. Neither depends on the files' location."""

    commit: str | None = None
    weights: str | None = None
    """The weights' digest that older outputs recorded. It samples large files, so it can miss an edit in a tensor."""
    all_weights: str | None = None
    """The digest of every byte of the weights."""
    config: str | None = None
    tokenizer_commit: str | None = None
    tokenizer: str | None = None
    chat_template: str | None = None
    processor: str | None = None
    """The digest of the image processor's config. None without one, and in outputs from before image support."""
    adapter: str | None = None
    """If the model is a LoRA adapter, its digest. The other fields but `commit` then describe its base model."""
    base_commit: str | None = None

    def pin(self, config: EngineConfig) -> EngineConfig:
        """Return `config` with its revisions pinned to these commits, in case the branches have moved since."""
        return msgspec.structs.replace(
            config,
            revision=self.commit or config.revision,
            tokenizer_revision=self.tokenizer_commit or config.tokenizer_revision,
        )

    def differences(self, new: Self) -> list[str]:
        """Describe each part in which `new` differs. A digest that older outputs lack is compared only if recorded."""
        phrases = {
            "commit": f"the model's commit was {self.commit} and is now {new.commit}",
            "weights": "the weights differ",
            "config": "the model's config differs",
            "tokenizer_commit": f"the tokenizer's commit was {self.tokenizer_commit} and is now {new.tokenizer_commit}",
            "tokenizer": "the tokenizer differs",
            "chat_template": "the chat template differs",
            "adapter": "the adapter differs",
            "base_commit": f"the commit of the adapter's base was {self.base_commit} and is now {new.base_commit}",
        }
        if self.processor is not None:
            phrases["processor"] = "the image processor differs"
        if self.all_weights is not None:
            phrases["all_weights"] = phrases.pop("weights")
        return [phrase for field, phrase in phrases.items() if getattr(self, field) != getattr(new, field)]


def identify(config: EngineConfig, *, uses_hub: bool = True) -> ModelIdentity:
    """Identify a model and its tokenizer: by file digests for a local folder, and by commit for a Hub name.

    Finding a commit may contact the Hub. If `uses_hub` is false, only local folders are identified.
    """
    is_folder = Path(config.model).is_dir()
    base, adapter = split_adapter(config) if is_folder or uses_hub else (config, None)
    parts = _parts(base, uses_hub)
    if adapter:
        parts["adapter"] = adapter.read().key
        if not is_folder:
            parts["commit"], parts["base_commit"] = adapter.config.parent.name, parts.get("commit")
    return ModelIdentity(**parts)


def _parts(config: EngineConfig, uses_hub: bool) -> dict[str, str | None]:
    model, tokenizer = config.model, config.tokenizer or config.model
    parts: dict[str, str | None] = {}
    try:
        if Path(model).is_dir():
            parts |= _model_digests(Path(model), config)
        elif uses_hub:
            parts["commit"] = _resolve("model", model, config.revision, ["config.json"])
        if Path(tokenizer).is_dir():
            parts |= _tokenizer_digests(Path(tokenizer), config)
        elif tokenizer == model and config.tokenizer_revision in (None, config.revision):
            parts["tokenizer_commit"] = parts.get("commit")
        elif uses_hub:
            files = ["tokenizer_config.json", "tokenizer.json", "config.json"]
            parts["tokenizer_commit"] = _resolve("tokenizer of", tokenizer, config.tokenizer_revision, files)
    except OSError as error:
        raise InputError(f"cannot load the model {model}: {describe(error)}") from error
    return parts


def _resolve(what: str, name: str, revision: str | None, files: list[str]) -> str:
    """Resolve a revision to its commit by fetching a small file, which also works on mirrors and from the cache."""
    if revision is not None and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    from huggingface_hub import hf_hub_download  # Imported late, since a local folder does not need it.
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(name, files[0], revision=revision)).parent.name
    except Exception as error:  # The Hub's HTTP library raises errors that are not OSErrors.
        if isinstance(error, EntryNotFoundError) and files[1:]:
            return _resolve(what, name, revision, files[1:])
        cause = f"it is not a folder, and the Hugging Face Hub did not provide it ({describe(error)})"
        raise InputError(f"cannot load the {what} {name}: {cause}") from error


def _model_digests(folder: Path, config: EngineConfig) -> dict[str, str]:
    weights = [] if config.load_format == "dummy" else _weight_files(folder)
    is_small = sum(file.stat().st_size for file in weights) <= WHOLE_WEIGHTS_BYTES
    with ThreadPoolExecutor(16) as threads:  # A network disk is faster with many reads at once.
        whole = list(threads.map(lambda file: _xxh3(file, _version(file)), weights))
        digests = list(threads.map(_file_digest if is_small else _sampled_digest, weights))
    parts = {"weights": _digest(digests), "config": _digest(_files(folder, [*_CONFIG, *_code(config)]))}
    parts["all_weights"] = _digest(whole)
    if processor := _files(folder, _PROCESSOR):
        parts["processor"] = _digest(processor)
    return parts


def _tokenizer_digests(folder: Path, config: EngineConfig) -> dict[str, str]:
    settings = _read_json(folder / "tokenizer_config.json")
    template = settings.pop("chat_template", None)
    return {
        "tokenizer": _digest([settings, _files(folder, [*_TOKENIZER, *_code(config)])]),
        "chat_template": _digest([template, _files(folder, _CHAT_TEMPLATE)]),
    }


def _code(config: EngineConfig) -> list[str]:
    return ["*.py"] if config.trust_remote_code else []


def _weight_files(folder: Path) -> list[Path]:
    """Return the weight files that the loader would read. Missing or damaged ones are left for it to report."""
    named = _read_json(folder / "config.json").get("transformers_weights")
    for name in [named] if isinstance(named, str) else _WEIGHTS:
        if (folder / name).is_file():
            shards = _read_json(folder / name).get("weight_map") if name.endswith(".json") else None
            names = sorted(set(map(str, shards.values()))) if isinstance(shards, dict) else [name]
            return [folder / each for each in names if (folder / each).is_file()]
    return []


@functools.lru_cache(4096)
def _xxh3(path: Path, version: object) -> str:
    """Hash a whole file. Cached by `version`, since a replica asks both before and after it loads the model."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _version(path: Path) -> object:
    """Return a value that changes with every write to a file.

    A file under two seconds old gets a unique value, since it may be written again within one clock tick.
    """
    status = path.stat()
    return (status.st_ino, status.st_size, status.st_ctime_ns) if time.time() - status.st_ctime > 2 else object()


def _sampled_digest(path: Path) -> str:
    size = path.stat().st_size
    with path.open("rb", buffering=0) as file:
        length = int.from_bytes(file.read(8), "little") if path.suffix == ".safetensors" else 0
        header = file.read(length) if length <= MAX_HEADER_BYTES else b""
        places = {size * step // EVEN_SAMPLES for step in range(EVEN_SAMPLES + 1)}
        places.update(min(8 + length + start, size) for start in _tensor_starts(header))
        digest = hashlib.sha256(size.to_bytes(8, "little") + header)
        for place in sorted(places):
            digest.update(os.pread(file.fileno(), SAMPLE_BYTES, max(place - SAMPLE_BYTES // 2, 0)))
    return digest.hexdigest()


class _Tensor(msgspec.Struct):
    data_offsets: tuple[int, int] = (0, 0)


def _tensor_starts(header: bytes) -> list[int]:
    try:
        tensors = msgspec.json.decode(header, type=dict[str, _Tensor | None])
    except msgspec.DecodeError:
        return []
    return [tensor.data_offsets[0] for tensor in tensors.values() if tensor]


def _files(folder: Path, patterns: Iterable[str]) -> dict[str, str]:
    files = [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]
    # macOS adds a hidden companion (._name) to each file that it copies.
    return {file.relative_to(folder).as_posix(): _file_digest(file) for file in files if not file.name.startswith(".")}


def _file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
