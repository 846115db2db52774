"""What the system message says of a constraint, since a mask tells the model nothing."""

import json

from ...params.instructions import label_instruction
from ...params.structured import StructuredOutputsParams


def has_descriptions(constraint: StructuredOutputsParams | None) -> bool:
    return constraint is not None and isinstance(constraint.choice, dict)


def instruction_of(constraint: StructuredOutputsParams) -> str:
    if constraint.is_json:
        return f"Answer with JSON that fits this schema:\n{json.dumps(constraint.schema(), ensure_ascii=False)}"
    if constraint.choice is not None:
        return label_instruction(constraint.choice)
    if constraint.regex is not None:
        return f"Answer with text that matches this regular expression:\n{constraint.regex}"
    return f"Answer with text that follows this grammar:\n{constraint.grammar}"
