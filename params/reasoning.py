"""The table of reasoning parsers, under vLLM's names: how each family of models marks its thinking."""

from typing import NamedTuple


class Markers(NamedTuple):
    """A marker may have several spellings. The first is the one that rayform writes."""

    opening: tuple[str, ...] = ("<think>",)
    closing: tuple[str, ...] = ("</think>",)
    separator: str = ""
    """What stands between the closing and the answer, unless the chat template shows otherwise."""
    answer_header: tuple[str, ...] = ()
    """What every answer starts with, whether the model has thought or not."""
    plain_text: bool = False
    """The tokenizer has no tokens of its own for the markers."""
    sign: str = ""
    """What tells this family's chat templates from later rows' that have the same markers."""


_GLM = Markers(opening=("\n<think>", "<think>"), separator="\n", sign="[gMASK]")

REASONING_PARSERS = {
    "deepseek_v3": Markers(sign="not thinking is defined"),
    "deepseek_r1": Markers(separator="\n\n", sign="<\uff5cAssistant\uff5c>"),
    "gemma4": Markers(("<|channel>thought\n", "<|channel>"), ("<channel|>",)),
    "glm45": _GLM,
    "glm47": _GLM._replace(separator=""),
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
    ),
    "qwen3": Markers(separator="\n\n"),
    "olmo3": Markers(separator="\n\n", plain_text=True),
}
