"""Validates a finished answer against its constraint, and explains why an invalid one failed."""

from ....params.outputs import CompletionOutput
from .stop_checker import Stop
from .structured_output import StructuredOutputState


def validate(
    output: CompletionOutput, structured: StructuredOutputState | None, stop: Stop, *, cut_off: bool, thinking: bool
) -> None:
    """Set the output's `valid` and `parsed`, or its `error`. The answer is tried without and with its stop string."""
    if structured is None:
        output.valid = True
        return
    constraint, cut = structured.constraint, f"cut off at {len(output.token_ids)} tokens"
    if thinking:
        output.error = f"{cut} while thinking; set thinking_token_budget"
        return
    if cut_off and stop.text_before.endswith("\ufffd") and not structured.cursor.can_end():
        output.error = f"{cut}, inside a character"
        return
    for answer in dict.fromkeys([stop.text_before, stop.text_through]):
        if (error := constraint.error(answer)) is None:
            output.valid, output.parsed, output.spans = True, constraint.parse(answer), constraint.spans(answer)
            return
    if isinstance(stop.reason, str):
        error = f"cut off by the stop string {stop.reason!r}: {error}"
    elif cut_off:
        error = f"{cut}: {error}"
        if constraint.unenforced:  # Unenforced keywords may be why the model never stopped.
            error += f"; masks cannot enforce {', '.join(map(str, constraint.unenforced[:3]))}"
    output.error = error
