"""Normalizes the vLLM engine arguments that have several forms, or that rayform expresses through other settings."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import checks
from .errors import InputError, first_line

TOKEN_VARIABLE = "HF_TOKEN"
_STRUCTURED_DEFAULTS = {
    "disable_any_whitespace": True,
    "disable_additional_properties": True,
    "enable_in_reasoning": False,
    "reasoning_parser_plugin": "",
}
"""The values of `structured_outputs_config` that describe what rayform does by default."""


def chat_template(value: object) -> str | None:
    """Return the text of a template that is given as text or as a file's path."""
    if value is None or (isinstance(value, str) and "{" in value):
        return value
    if not isinstance(value, str | os.PathLike):
        checks.refuse("chat_template", "a Jinja template or the path of one", value)
    try:
        text = Path(value).expanduser().read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(
            f"chat_template is neither a Jinja template nor a readable file: {first_line(error)}"
        ) from None
    if "{" not in text:
        raise InputError(f"chat_template names {value}, which holds no Jinja template")
    return text


def hf_overrides(value: object) -> dict[str, Any] | None:
    """Validate `hf_overrides` as plain JSON values, so that a manifest can record them. A function is refused."""
    if value is None:
        return None
    try:
        return dict(json.loads(json.dumps({**value}))) or None  # type: ignore[dict-item]
    except (TypeError, ValueError, RecursionError):
        checks.refuse("hf_overrides", "a dict of JSON values, as config.json has them", value)


def export_token(token: object) -> tuple[str, ...]:
    """Put `hf_token` into the environment, and return the names of the secrets that take it to the workers."""
    if token is None or token is False:
        return ()
    if token is not True:
        if not (isinstance(token, str) and re.fullmatch(r"\s*[!-~]+\s*", token)):
            raise InputError("hf_token must be a token, or True for the stored one")  # It must not show the value.
        os.environ[TOKEN_VARIABLE] = token.strip()
    return (TOKEN_VARIABLE,)


def parser_in(structured_outputs_config: object) -> Any:
    """Check `structured_outputs_config`, and return its `reasoning_parser`. No `backend` can change a result."""
    if not isinstance(structured_outputs_config, Mapping):
        checks.refuse("structured_outputs_config", "a dict", structured_outputs_config)
    for name, value in structured_outputs_config.items():
        checks.one_of(
            "each key of structured_outputs_config", name, ["backend", "reasoning_parser", *_STRUCTURED_DEFAULTS]
        )
        if value is not None and value != _STRUCTURED_DEFAULTS.get(name, value):
            advice = "; set it in each request's StructuredOutputsParams" if name.startswith("disable_") else ""
            raise InputError(f"structured_outputs_config does not support {name}={value!r}{advice}")
    return structured_outputs_config.get("reasoning_parser")


def refuse_gguf(model: str) -> None:
    """Refuse llama.cpp's format, which is named as a file, a repository, `repository:quant` or a folder."""
    if (folder := Path(model)).is_dir():
        is_gguf = any(folder.glob("*.gguf")) and not any([*folder.glob("*.safetensors"), *folder.glob("*.bin")])
    else:
        is_gguf = bool(re.search(r"[-_.]gguf(:\w+)?$", model, re.IGNORECASE))
    if is_gguf:
        raise InputError(
            f"{model} is in the GGUF format, which is not supported; "
            "use the model that it was made from, with quantization=int8 if memory is short"
        )
