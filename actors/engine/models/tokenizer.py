"""Load a model's tokenizer with its chat template, from transformers' files or from Mistral's tekken.json."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from ....params.config import EngineConfig
from .hub import optional_file

_OPTIONAL_FILES = ("tokenizer_config.json", "chat_template.jinja", "special_tokens_map.json", "added_tokens.json")


def load_tokenizer(config: EngineConfig, *, is_multimodal: bool) -> Any:
    """Return a tokenizer that the `tokenizers` library backs. Files that cannot be read raise their library's error."""
    name = config.tokenizer or config.model
    revision = config.tokenizer_revision or (config.revision if name == config.model else None)
    for file in _OPTIONAL_FILES:  # transformers would mistake a Hub outage for a missing file.
        optional_file(name, file, revision)
    if not optional_file(name, "tokenizer.json", revision) and (tekken := optional_file(name, "tekken.json", revision)):
        tokenizer = _from_tekken(tekken)
    else:
        # mistral-common's own tokenizer is not backed by `tokenizers`, which masks and the detokenizer need.
        options = {"revision": revision, "trust_remote_code": config.trust_remote_code, "mistral_format": False}
        tokenizer = AutoTokenizer.from_pretrained(name, **options)
    is_blind = is_multimodal and "image" not in str(tokenizer.chat_template)
    if config.chat_template:
        tokenizer.chat_template = config.chat_template
    elif is_blind and (template := optional_file(name, "chat_template.json", revision)):  # The processor's template.
        tokenizer.chat_template = json.loads(template.read_bytes())["chat_template"]
    elif not tokenizer.chat_template and "[INST]" in tokenizer.get_added_vocab():
        tekken = optional_file(name, "tekken.json", revision)
        tokenizer.chat_template = tekken and _from_tekken(tekken).chat_template
    return tokenizer


def _from_tekken(file: Path) -> Any:
    """Convert Mistral's vocabulary. mistral-common writes the chat template of the file's version."""
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer  # It loads mistral-common.

    tokenizer: Any = convert_tekken_tokenizer(str(file))
    tokenizer.add_bos_token = True  # Every text that Mistral's models have seen starts with it.
    return tokenizer
