"""Reads a chat template to choose the model's reasoning parser, and to tell whether the model thinks."""

from collections.abc import Mapping
from typing import Any

from ....params.reasoning import REASONING_PARSERS, Markers, thinking_switch

_QUESTION = "314159265358"


def suited_parser(tokenizer: Any, template: str = "") -> str | None:
    """Return the name of the reasoning parser whose markers a chat template mentions, or None.

    An empty `template` means the tokenizer's own.
    """
    own = tokenizer.chat_template or ""
    source = template or ("\n".join(own.values()) if isinstance(own, dict) else own)
    added = tokenizer.get_added_vocab()
    for name, markers in REASONING_PARSERS.items():
        mentioned = any(text.strip() in source for text in (*markers.opening, *markers.closing))
        if mentioned and markers.sign in source and markers.can_be_written(added):
            return name
    return None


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
