"""A compiled constraint: masks for an answer in progress, and the check of a finished one."""

import json
from typing import Any

import jsonschema_rs

from ...params.structured import StructuredOutputsParams
from .compiler import Grammar, compile_grammar
from .cursor import Cursor
from .matcher import Matcher
from .vocabulary import Vocabulary


class Constraint:
    def __init__(self, grammar: Grammar, vocabulary: Vocabulary) -> None:
        self.params = grammar.params
        self.unenforced = grammar.unenforced
        self.nbytes = grammar.nbytes
        self._vocabulary = vocabulary
        self._matcher = Matcher(grammar.lark, vocabulary)

    def start(self) -> Cursor:
        return self._matcher.start()

    def accepts(self, text: str) -> bool:
        cursor = self.start()
        try:
            cursor.advance(self._vocabulary.spell(text.encode()) or [])
        except ValueError:
            return False
        return cursor.can_end()

    def validates(self, text: str) -> bool:
        return self.error(text) is None

    def error(self, text: str) -> str | None:
        if not self.params.is_json:
            return None if self.accepts(text) else f"the answer does not match the {self.params.kind}"
        try:
            jsonschema_rs.validate(self.params.schema(), json.loads(text), offline=True)
        except ValueError as error:
            return str(error).partition("\n")[0]
        return None

    def parse(self, text: str) -> Any:
        return json.loads(text) if self.params.is_json else text


def compile_constraint(params: StructuredOutputsParams, tokenizer: Any) -> Constraint:
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    return Constraint(compile_grammar(params, vocabulary), vocabulary)
