"""A constraint ready for use: token masks for an answer in progress, and validation of a finished one."""

import copy
import logging
from functools import cached_property
from typing import Any, Self

import msgspec
import numpy as np

from ...params.class_schema import ClassSchema
from ...params.labels import Label
from ...params.outputs import Span
from ...params.structured import ConstraintError, StructuredOutputsParams
from .answers import JsonChecker
from .closing import MAX_REMEMBERED, Closer
from .compiler import Grammar, compile_grammar
from .cursor import Cursor
from .matcher import Matcher
from .quotes.cursor import FilledSkeleton
from .quotes.schema import QuotedSchema
from .quotes.skeleton import MAX_STEPS_REMEMBERED
from .schema.checking.validator import parse_json
from .table import TableMatcher
from .translation import read_texts
from .vocabulary import Vocabulary

logger = logging.getLogger("rayform")

# Estimates of resident memory, per byte of a constraint's text and per cache entry.
_MATCHER_BYTES, _MATCHER_BYTES_PER_BYTE = 100_000, 100
_VALIDATOR_BYTES_PER_BYTE = 20
_CLOSER_BYTES = 300 * MAX_REMEMBERED
_QUOTES_BYTES = 100 * MAX_STEPS_REMEMBERED


class Constraint:
    """A constraint compiled for one tokenizer, which masks tokens and validates answers.

    `compile_constraint` creates it.
    """

    def __init__(self, grammar: Grammar, vocabulary: Vocabulary) -> None:
        self.params = grammar.params
        self.unenforced = grammar.unenforced
        """The keywords that masks cannot enforce, such as "uniqueItems at #/properties/tags". Validation still does."""
        self.nbytes = _estimate_bytes(grammar)
        """The approximate memory that the constraint holds while in use, in bytes."""
        self._vocabulary = vocabulary
        masks = grammar.masks
        self._tier = Matcher(masks, vocabulary) if isinstance(masks, str) else TableMatcher(masks, vocabulary)
        self._quotes = QuotedSchema(self.params, self._tier, vocabulary) if grammar.has_quotes else None
        self._filled: FilledSkeleton | None = None
        # Built now, so that a Pydantic class that cannot load fails before sampling, and all sources share the checker.
        if isinstance(self.params.json, ClassSchema) or grammar.has_quotes:
            self._checker = JsonChecker(self.params)

    def __repr__(self) -> str:
        return f"<Constraint {self.params.kind}, unenforced={self.unenforced}>"

    def with_source(self, source: str) -> Self:
        """Return this constraint for another source text, without compiling it again.

        Args:
            source: The text that quotes are copied from. A constraint without quotes ignores it.
        """
        if self._quotes is None:
            return self
        bound = copy.copy(self)
        bound.params = msgspec.structs.replace(self.params, source=source)
        bound._filled = None
        return bound

    def start(self) -> Cursor:
        """Return a cursor at the start of a new answer.

        Raises:
            ConstraintError: The schema has quotes, and the source is missing or cannot supply a required quote.
        """
        if self._quotes is None:
            return self._tier.start(self._closer)
        if self.params.source is None:
            raise ConstraintError("the schema has quotes, so it needs a source: StructuredOutputsParams(source=...)")
        if self._filled is None:
            self._filled = self._quotes.fill(self.params.source)
        return self._filled.start()

    def accepts(self, text: str) -> bool:
        """Tell whether the token masks would let a model generate `text` as a complete answer.

        Args:
            text: The candidate answer. Masks may accept an answer that `validates` rejects; see `unenforced`.

        Raises:
            ConstraintError: The schema has quotes, and the source is missing or cannot supply a required quote.
        """
        tokens = self._vocabulary.spell(text.encode(errors="surrogatepass"))
        if tokens is None:
            return False
        cursor = self.start() if self._quotes else self._tier.start(None)
        mask = np.empty(self._vocabulary.mask_words, np.uint32)
        for token in tokens:
            cursor.fill_mask(mask)
            if not mask[token // 32] >> token % 32 & 1:
                return False
            cursor.advance([token])
        return cursor.can_end()

    def validates(self, text: str) -> bool:
        """Tell whether `text` is a valid answer, including by the unenforced keywords and any Pydantic class.

        Args:
            text: The complete answer.
        """
        return self.error(text) is None

    def error(self, text: str) -> str | None:
        """Return a one-line reason why `text` is not a valid answer, or None if it is valid.

        Args:
            text: The complete answer.
        """
        if self.params.is_json:
            return self._checker.error(text, self.params.source)
        if self.params.choice is not None:
            return None if text in self.labels else f"the answer is not a choice: {text!r:.80}"
        return self._mismatch(text)

    def parse(self, text: str) -> Any:
        """Return the value of a valid answer: its parsed JSON, its choice, or else the text itself.

        A quoted date is returned as ISO text, and a quoted number as a number.

        Args:
            text: An answer that `validates` accepts.
        """
        if self._quotes is not None:
            return self._checker.parse(text, self.params.source)
        if self.params.choice is not None:
            return self.labels[text].value
        return parse_json(text) if self.params.is_json else text

    def spans(self, text: str) -> list[Span] | None:
        """Return the position in the source of each quote of an answer, or None without quotes or a source.

        Args:
            text: An answer that `validates` accepts.
        """
        if self._quotes is None or self.params.source is None:
            return None
        return self._checker.spans(text, self.params.source)

    @cached_property
    def labels(self) -> dict[str, Label]:
        return self.params.labels()

    @cached_property
    def _checker(self) -> JsonChecker:
        return JsonChecker(self.params)

    @cached_property
    def _closer(self) -> Closer | None:
        return Closer(read_texts(self.params).texts, self._vocabulary) if self.params.finish_within_max_tokens else None

    def _mismatch(self, text: str) -> str | None:
        """Return why `text` does not match the regex or grammar, or None if it does.

        This replays the text through a cursor, which is exact and, unlike a backtracking matcher, cannot blow up.
        """
        kind, cursor = self.params.kind, self._tier.start(None)
        tokens = self._vocabulary.spell(text.encode(errors="surrogatepass"))
        if tokens is None:
            return f"the answer cannot be checked against the {kind}: the tokenizer cannot encode it"
        for count, token in enumerate(tokens):
            try:
                cursor.advance([token])
            except ConstraintError:
                return f"the answer departs from the {kind} after {self._vocabulary.decode(tokens[:count])[-40:]!r}"
        return None if cursor.can_end() else f"the answer ends before the {kind} is complete"


def compile_constraint(params: StructuredOutputsParams, tokenizer: Any) -> Constraint:
    """Compile a constraint, to check it or to validate answers, with no Ray and no model.

    Schema keywords that constrain nothing are logged as warnings.

    Args:
        params: The constraint. A schema with quotes also needs its `source`.
        tokenizer: A transformers fast tokenizer.

    Returns:
        The compiled constraint, with the methods `accepts`, `validates`, `error`, `parse` and `spans`.

    Raises:
        ConstraintError: The constraint is malformed, unsatisfiable or past a limit, or its source cannot supply a
            required quote.

    Example:
        ```python
        constraint = compile_constraint(StructuredOutputsParams(regex="[0-9]{4}"), tokenizer)
        assert constraint.validates("2031")
        ```
    """
    vocabulary = Vocabulary.from_tokenizer(tokenizer)
    grammar = compile_grammar(params, vocabulary)
    for warning in grammar.warnings:
        logger.warning("%s", warning)
    constraint = Constraint(grammar, vocabulary)
    if grammar.has_quotes:
        constraint.start()
    return constraint


def _estimate_bytes(grammar: Grammar) -> int:
    total = grammar.nbytes + _VALIDATOR_BYTES_PER_BYTE * grammar.source_bytes
    if isinstance(grammar.masks, str):
        total += _MATCHER_BYTES + _MATCHER_BYTES_PER_BYTE * len(grammar.masks)
    return total + _QUOTES_BYTES * grammar.has_quotes + _CLOSER_BYTES * grammar.params.finish_within_max_tokens
