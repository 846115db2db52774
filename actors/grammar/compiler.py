"""Turns a constraint into the form that travels to the workers."""

import json
from dataclasses import dataclass

from llguidance.gbnf_to_lark import any_to_lark

from ...params.structured import StructuredOutputsParams
from .matcher import check_lark
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class Grammar:
    params: StructuredOutputsParams
    unenforced: list[str]
    lark: str

    @property
    def nbytes(self) -> int:
        return len(self.lark)


def check_constraint(params: StructuredOutputsParams) -> list[str]:
    check_lark(_lark(params))
    return []


def compile_grammar(params: StructuredOutputsParams, vocabulary: Vocabulary, uses: int = 1) -> Grammar:
    return Grammar(params, check_constraint(params), _lark(params))


def _lark(params: StructuredOutputsParams) -> str:
    header = '%llguidance {"no_forcing": true}\n'
    if params.is_json:
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        return f"{header}start: %json {json.dumps({**params.schema(), 'x-guidance': spacing})}"
    if params.choice is not None:
        return f"{header}start: TEXT\nTEXT: {' | '.join(json.dumps(label) for label in params.choice)}"
    if params.regex is not None:
        return header + "start: /" + params.regex.replace("/", r"\/") + "/"
    return header + any_to_lark(params.grammar or "")
