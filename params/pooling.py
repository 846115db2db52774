"""The settings of a request for an embedding, class probabilities or a score."""

from typing import Any

import msgspec

from . import checks

POOLING_TASKS = ("embed", "classify", "score")


class PoolingParams(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """The settings of `LLM.embed`, `classify` and `score`.

    All fields but `prompt_name` have vLLM's names. A field that is None takes the model's own setting.

    Raises:
        InputError: A value is out of range. The message names the field.

    Example:
        >>> llm.embed(["a red bicycle"], pooling_params=PoolingParams(truncate_prompt_tokens=-1))
    """

    dimensions: int | None = None
    """Truncate an embedding to this many values before normalizing it. For models with Matryoshka training."""
    use_activation: bool | None = None
    """Whether an embedding is normalized, and whether a classifier's logits become probabilities."""
    normalize: bool | None = None
    """vLLM's older name for the `use_activation` of an embedding."""
    truncate_prompt_tokens: int | None = None
    """Keep only this many of a text's first tokens; -1 for as many as fit. Without it, a text that is too long fails.
    """
    prompt_name: str | None = None
    """One of the checkpoint's sentence-transformers prompts, such as "query", which is put before each text."""
    task: str | None = None
    """The kind of request: embed, classify or score. The `LLM` method that is called sets it."""

    def __post_init__(self) -> None:
        self.dimensions = checks.optional_integer("dimensions", self.dimensions, 1)
        for field in ("use_activation", "normalize"):
            if (value := getattr(self, field)) is not None:
                setattr(self, field, checks.flag(field, value))
        self.truncate_prompt_tokens = checks.optional_integer("truncate_prompt_tokens", self.truncate_prompt_tokens, -1)
        if self.truncate_prompt_tokens == 0:
            checks.refuse("truncate_prompt_tokens", "-1 or at least 1", 0)
        if not isinstance(self.prompt_name, str | None):
            checks.refuse("prompt_name", "text", self.prompt_name)
        if self.task is not None:
            checks.one_of("task", self.task, POOLING_TASKS)

    def replace(self, **changes: Any) -> "PoolingParams":
        """Return a copy with these fields changed, and all fields checked again."""
        return PoolingParams(**msgspec.structs.asdict(self) | changes)


def wrong_task(model: str, own_task: str, asked: str | None) -> str:
    """Return the error message for asking a model whose task is `own_task` to do the task `asked`."""
    kind = {"generate": "a generative model", "embed": "an embedding model", "classify": "a classifier"}[own_task]
    example = {
        "generate": "HuggingFaceTB/SmolLM2-360M-Instruct",
        "embed": "sentence-transformers/all-MiniLM-L6-v2",
        "classify": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    }.get(asked or "", "cross-encoder/ms-marco-MiniLM-L6-v2")
    return f"{model} is {kind}, so it cannot {asked}; for that, use a model such as {example}"
