"""The answer prefix: text that starts the model's turn, and the quotation mark that then closes each label."""

import json
from typing import NamedTuple

import msgspec

from ...params.outputs import CompletionOutput
from ...params.sampling import SamplingParams

CHOICE_PREFIX = 'Label: "'
"""The default prefix for choices. Without one, a model favours whichever label looks like the start of a sentence."""

_CLOSING_MARKS = {'"': '"', "'": "'", "`": "`", "\u201c": "\u201d", "\u2018": "\u2019", "\u00ab": "\u00bb"}


class AnswerPrefix(NamedTuple):
    text: str
    closing: str
    """The quotation mark that follows a label if `text` opens one, or "". Without it, `card` would lose to
    `card_fee`.
    """

    @classmethod
    def of(cls, given: str | None, default: str, params: SamplingParams) -> "AnswerPrefix":
        """Return the answer prefix for a request: `given` if it is set, or else `default`, which only choices get."""
        if params.structured_outputs is None or params.structured_outputs.choice is None:
            return cls(given or "", "")
        text = default if given is None else given
        closing, labels = _CLOSING_MARKS.get(text[-1:], ""), params.structured_outputs.labels
        # A stop string that ends a label would cut the mark off.
        is_cut = any(stop in label + closing for stop in params.stop or () for label in labels())
        return cls(text, "" if is_cut else closing)

    def closed(self, params: SamplingParams) -> SamplingParams:
        """Return params with the closing mark appended to each choice label, and max_tokens raised to fit it."""
        if not self.closing or (constraint := params.structured_outputs) is None:
            return params
        constraint = msgspec.structs.replace(constraint, choice=[label + self.closing for label in constraint.labels()])
        max_tokens = params.max_tokens and params.max_tokens + len(self.closing.encode())
        return msgspec.structs.replace(params, structured_outputs=constraint, max_tokens=max_tokens)

    def strip(self, sample: CompletionOutput, params: SamplingParams) -> None:
        """Remove the closing mark from a sample's label and from the keys of its probabilities, in place."""
        if self.closing and sample.valid and (constraint := params.structured_outputs):
            sample.text = name = sample.parsed.removesuffix(self.closing)
            sample.parsed = json.loads(name) if constraint.has_typed_choices else name
        if self.closing and sample.probabilities:
            sample.probabilities = {label.removesuffix(self.closing): p for label, p in sample.probabilities.items()}
