"""The table of reasoning parsers, under vLLM's names: how each family of models marks its thinking."""

import re
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

NO_PARSER = "none"
"""The value of `reasoning_parser` that turns off the choice of a parser from the chat template."""


class Markers(NamedTuple):
    """The texts that open and close a model family's thinking. Of several spellings, rayform writes the first."""

    opening: tuple[str, ...] = ("<think>",)
    closing: tuple[str, ...] = ("</think>",)
    separator: str = ""
    """The text between the closing marker and the answer, unless the chat template shows otherwise."""
    answer_header: tuple[str, ...] = ()
    """What every answer starts with, whether the model has thought or not."""
    header_end: str = ""
    """The tag that ends the opening marker and the answer's header. Any text, such as a content type, may precede it.
    """
    plain_text: bool = False
    """Whether the markers are ordinary text, with no tokens of their own."""
    sign: str = ""
    """A string in this family's chat templates that tells them from later parsers' with the same markers."""

    @property
    def tags(self) -> list[str]:
        """The tags, such as <think>, in the markers that rayform writes."""
        written = "".join([self.opening[0], self.closing[0], *self.answer_header[:1]])
        return list(dict.fromkeys(re.findall(r"<[^<>]+>|\[[^][]+\]", written)))

    def can_be_written(self, added_tokens: Container[str]) -> bool:
        return self.plain_text or all(tag in added_tokens for tag in self.tags)


_GLM = Markers(opening=("\n<think>", "<think>"), separator="\n", sign="[gMASK]")

REASONING_PARSERS = {
    "deepseek_v3": Markers(sign="not thinking is defined"),
    "deepseek_r1": Markers(separator="\n\n", sign="<\uff5cAssistant\uff5c>"),
    "gemma4": Markers(("<|channel>thought\n", "<|channel>"), ("<channel|>",)),
    "glm47": _GLM._replace(separator="", sign="clear_thinking"),
    "glm45": _GLM,
    "granite": Markers(
        ("Here is my thought process:", "Here's my thought process:"),
        ("\n\nHere is my response:", "Here is my response:", "Here's my response:"),
        separator="\n\n",
        plain_text=True,
    ),
    "mistral": Markers(("[THINK]",), ("[/THINK]",)),
    "nemotron_v3": Markers(separator="\n", sign="truncate_history_thinking"),
    "openai_gptoss": Markers(
        ("<|channel|>analysis<|message|>",),
        ("<|end|><|start|>assistant",),
        answer_header=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
        header_end="<|message|>",
    ),
    "qwen3": Markers(separator="\n\n"),
    "olmo3": Markers(separator="\n\n", plain_text=True),
}


def thinking_switch(template_arguments: Mapping[str, Any]) -> bool | None:
    """Return whether a chat's template arguments turn thinking on or off, or None if they do neither."""
    switches = (template_arguments.get(name) for name in ("enable_thinking", "thinking"))
    return next((switch for switch in switches if isinstance(switch, bool)), None)
