"""The text that starts the model's turn, and the quotation mark that then ends each label."""

import json
from typing import NamedTuple

import msgspec

from ...params.outputs import CompletionOutput
from ...params.sampling import SamplingParams

CHOICE_PREFIX = 'Label: "'
"""The default for a choice. Without one a model wants to start a sentence, and picks the label that looks like that."""

_CLOSING_MARKS = {'"': '"', "'": "'", "`": "`", "\u201c": "\u201d", "\u2018": "\u2019", "\u00ab": "\u00bb"}


class AnswerPrefix(NamedTuple):
    text: str
    closing: str
    """What follows a label if the text opens a quotation. Without it, `card` would lose to `card_fee`."""

    @classmethod
    def of(cls, given: str | None, default: str, params: SamplingParams) -> "AnswerPrefix":
        """Return the prefix of a request with these params. Only a choice has the default."""
        if params.structured_outputs is None or params.structured_outputs.choice is None:
            return cls(given or "", "")
        text = default if given is None else given
        closing, labels = _CLOSING_MARKS.get(text[-1:], ""), params.structured_outputs.labels
        # A stop string that ends a label would cut the mark off.
        is_cut = any(stop in label + closing for stop in params.stop or () for label in labels())
        return cls(text, "" if is_cut else closing)

    def closed(self, params: SamplingParams) -> SamplingParams:
        """Return params whose labels end with the closing mark, and that have room for it."""
        if not self.closing or (constraint := params.structured_outputs) is None:
            return params
        constraint = msgspec.structs.replace(constraint, choice=[label + self.closing for label in constraint.labels()])
        max_tokens = params.max_tokens and params.max_tokens + len(self.closing.encode())
        return msgspec.structs.replace(params, structured_outputs=constraint, max_tokens=max_tokens)

    def strip(self, sample: CompletionOutput, params: SamplingParams) -> None:
        """Take the closing mark off a sample's label and probabilities."""
        if self.closing and sample.valid and (constraint := params.structured_outputs):
            sample.text = name = sample.parsed.removesuffix(self.closing)
            sample.parsed = json.loads(name) if constraint.has_typed_choices else name
        if self.closing and sample.probabilities:
            sample.probabilities = {label.removesuffix(self.closing): p for label, p in sample.probabilities.items()}
