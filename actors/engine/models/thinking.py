"""Reads a chat template to choose the model's reasoning parser, and to tell whether the model thinks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ....params.config import EngineConfig
from ....params.reasoning import NO_PARSER, REASONING_PARSERS, Markers, thinking_switch
from .hub import optional_file

_QUESTION = "314159265358"
_TEMPLATE_FILES = ("tokenizer_config.json", "chat_template.jinja", "chat_template.json")


def may_think(config: EngineConfig, arguments: Mapping[str, Any]) -> bool:
    """Return False if the model's chat template mentions no marker of thinking. It needs no tokenizer, so it is quick.

    Args:
        config: The model's engine config.
        arguments: The arguments of the chat template.
    """
    if config.reasoning_parser or config.tokenizer or config.tokenizer_revision:
        return config.reasoning_parser != NO_PARSER
    try:
        files = filter(None, (optional_file(config.model, name, config.revision) for name in _TEMPLATE_FILES))
        texts = list(map(_text, files))
    except (OSError, ValueError):
        return True
    source = " ".join([*texts, config.chat_template or "", str(arguments.get("chat_template"))])
    # A model with no template in these files may get one from its base model, or from tekken.json.
    return "messages" not in source or any(_mentions(source, markers) for markers in REASONING_PARSERS.values())


def suited_parser(tokenizer: Any, template: str = "") -> str | None:
    """Return the name of the reasoning parser whose markers a chat template mentions, or None.

    An empty `template` means the tokenizer's own.
    """
    own = tokenizer.chat_template or ""
    source = template or ("\n".join(own.values()) if isinstance(own, dict) else own)
    added = tokenizer.get_added_vocab()
    for name, markers in REASONING_PARSERS.items():
        if _mentions(source, markers) and markers.sign in source and markers.can_be_written(added):
            return name
    return None


def _text(file: Path) -> str:
    text = file.read_text("utf-8")
    return json.dumps(json.loads(text), ensure_ascii=False) if file.suffix == ".json" else text


def _mentions(source: str, markers: Markers) -> bool:
    return any(text.strip() in source for text in (*markers.opening, *markers.closing))


def template_thinks(tokenizer: Any, markers: Markers, arguments: Mapping[str, Any], *, is_asked: bool) -> bool:
    """Tell whether a constrained answer to a chat comes after thinking.

    Args:
        tokenizer: The model's tokenizer, with its chat template.
        markers: The markers of the model's reasoning parser.
        arguments: The arguments of the chat template.
        is_asked: Whether the user named the parser. That decides where the template leaves thinking to the model.
    """
    if (switch := thinking_switch(arguments)) is False:
        return False
    options = {"add_generation_prompt": True, **arguments, "tokenize": False}
    try:
        text = tokenizer.apply_chat_template([{"role": "user", "content": _QUESTION}], **options)
    except Exception:  # A template is a program, and there may be none. Each request reports the failure.
        text = ""
    turn = text.rpartition(_QUESTION)[2]
    opened, closed = (max(map(turn.rfind, texts)) for texts in (markers.opening, markers.closing))
    if opened == closed or markers.answer_header:
        return bool(is_asked or switch or markers.answer_header)
    return bool(opened > closed)
