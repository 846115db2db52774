"""Translates any kind of constraint into an expression of the texts that its masks allow. It needs no tokenizer."""

from collections.abc import Collection
from typing import NamedTuple

from ...params.class_schema import ClassSchema
from ...params.structured import ConstraintError, StructuredOutputsParams
from .language.derivatives import Derivatives
from .language.expressions import NOTHING, UNBOUNDED, Expression, Rule, choice, lexeme, rules_of, shortest_lengths, text
from .language.gbnf import is_gbnf, read_gbnf
from .language.lark import check_lark_ends
from .language.lexing import with_safe_lexemes
from .language.regexes import read_regex
from .language.writers import LARK_OPTIONS, write_lark
from .limits import MAX_CHOICES, MAX_SOURCE_CHARACTERS, check_shortest_answer
from .matcher import check_lark
from .schema.checking.validator import JsonValidator
from .schema.reading.document import SchemaDocument
from .schema.writing.slots import Slot
from .schema.writing.translator import translate_schema

# An expression with this few states is far inside llguidance's limits, so skip the check, which doubles compile time.
_SURELY_COMPILES = 20_000


class Translation(NamedTuple):
    texts: Expression | None
    """The texts that masks allow. None for a user's Lark grammar, which only llguidance parses."""
    lark: str
    unenforced: list[str]
    warnings: list[str]
    has_quotes: bool = False


class ParsedConstraint(NamedTuple):
    texts: Expression
    """The texts that masks allow."""
    unenforced: list[str]
    warnings: list[str]
    slots: list[Slot] | None = None
    """The requirements on the schema's quotes, by placeholder number. None if the constraint needs no source."""


def translate(params: StructuredOutputsParams) -> Translation:
    """Translate a constraint into an expression and a Lark grammar.

    Raises a ConstraintError if the constraint is malformed, unsatisfiable or past a limit.
    """
    _check_source(params)
    if params.grammar is not None and not is_gbnf(params.grammar):
        lark = params.grammar + LARK_OPTIONS
        check_lark(lark)
        check_lark_ends(params.grammar)
        return Translation(None, lark, [], [])
    try:
        texts, unenforced, warnings, slots = read_texts(params)
    except RecursionError:
        raise ConstraintError(f"the {params.kind} nests or chains its parts too deeply") from None
    whole = Rule()
    whole.body = texts
    check_shortest_answer(shortest_lengths([whole, *rules_of(texts)])[whole])
    lark = write_lark(texts)
    if texts.states > _SURELY_COMPILES:
        check_lark(lark)
    return Translation(texts, lark, unenforced, warnings, slots is not None)


def read_texts(params: StructuredOutputsParams) -> ParsedConstraint:
    """Parse a choice, regex, GBNF grammar or JSON schema into an expression. Lark grammars are not supported."""
    if params.choice is not None:
        return ParsedConstraint(lexeme(choice(map(text, params.labels()))), [], [])
    if params.grammar is not None:
        return ParsedConstraint(with_safe_lexemes(read_gbnf(params.grammar)), [], [])
    if params.regex is not None:
        texts = read_regex(params.regex)
        if texts is NOTHING or (texts.states == UNBOUNDED and Derivatives().proves_empty(texts)):
            raise ConstraintError(f"no text can satisfy the regex {params.regex!r:.200}")
        return ParsedConstraint(lexeme(texts), [], [])
    return read_schema(params)


def read_schema(params: StructuredOutputsParams, missing: Collection[Slot] = ()) -> ParsedConstraint:
    """Translate a JSON constraint into an expression, leaving out the `missing` quotes that a source cannot supply."""
    if isinstance(schema := params.schema(), ClassSchema):
        from .schema.checking.pydantic_classes import PydanticClass

        schema = PydanticClass(schema).schema_for_masks()
    document = SchemaDocument(schema)
    texts, unenforced, slots = translate_schema(document, params, missing)
    JsonValidator(document)  # This checks the parts of the schema that no answer reaches.
    return ParsedConstraint(texts, unenforced, document.warnings(), slots if document.has_quotes else None)


def _check_source(params: StructuredOutputsParams) -> None:
    if params.grammar is not None and params.finish_within_max_tokens:
        raise ConstraintError("finish_within_max_tokens works for JSON, choices and regexes, but not for a grammar")
    if len(params.choice or ()) > MAX_CHOICES:
        raise ConstraintError(f"choice is over the limit of {MAX_CHOICES:,} labels")
    sources = {f"choice[{index}]": label for index, label in enumerate(params.labels() if params.choice else ())}
    for field in ("json", "regex", "grammar", "whitespace_pattern"):
        if isinstance(source := getattr(params, field), str):
            sources[field] = source
    if sum(map(len, sources.values())) > MAX_SOURCE_CHARACTERS:
        raise ConstraintError(f"{params.kind} is over the limit of {MAX_SOURCE_CHARACTERS:,} characters")
    for name, source in sources.items():
        try:
            source.encode()
        except UnicodeEncodeError as error:
            raise ConstraintError(f"{name} holds a lone surrogate, at position {error.start}") from None
