"""`Quote` and `Quoted`: the types of schema fields whose values are copied verbatim from a source text."""

from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from .errors import InputError

if TYPE_CHECKING:
    from babel import Locale

QUOTE_KEYWORD = "x-quote"
DATE_BOUNDS = {
    "ge": "formatMinimum",
    "gt": "formatExclusiveMinimum",
    "le": "formatMaximum",
    "lt": "formatExclusiveMaximum",
}
"""The JSON Schema keywords (from Ajv) that bound a quoted date, keyed by Pydantic's names."""
DECIMAL_LIMITS = {"decimal_places": "x-decimal-places", "max_digits": "x-max-digits"}
"""The JSON Schema keywords that give a number a decimal column, keyed by Pydantic's names."""
NEEDS_LOCALE = "set locale (--locale) to settle it"
"""The end of the error message for an ambiguous date or number. Such an answer is not sampled again."""

_T = TypeVar("_T")
_UNQUOTABLE = {"bool", "datetime", "time", "timedelta", "list", "set", "tuple", "dict", "model"}


class _QuoteMarker:
    def __get_pydantic_json_schema__(self, core_schema: Any, handler: Any) -> Any:
        schema, inner = handler(core_schema), core_schema
        while "schema" in inner and inner["type"] != "model":  # Validators and `| None` wrap the type.
            inner = inner["schema"]
        if inner["type"] in _UNQUOTABLE:
            raise InputError(f"Quoted takes a date, an int, a float or a Decimal, and not a {inner['type']}")
        first, *others = schema.get("anyOf", [schema])
        if inner["type"] == "date":
            first = first | {word: inner[name].isoformat() for name, word in DATE_BOUNDS.items() if name in inner}
        elif inner["type"] == "decimal":  # Pydantic also allows it as a string, which would be a quote of any text.
            first, others = first | decimal_keywords(inner), [each for each in others if each["type"] != "string"]
        return {**(schema | {"anyOf": [first, *others]} if others else first), QUOTE_KEYWORD: True}

    def __repr__(self) -> str:
        return "rayform.Quote"


def decimal_keywords(core_schema: Any) -> dict[str, int]:
    """Return the keywords for a Decimal's `decimal_places` and `max_digits`, which Pydantic's schema omits."""
    return {word: core_schema[name] for name, word in DECIMAL_LIMITS.items() if core_schema.get(name) is not None}


Quote = Annotated[str, _QuoteMarker()]
"""The type of a string field that the model must copy verbatim from the source text.

In a JSON Schema it is `{"type": "string", "x-quote": true}`.

Example:
    >>> class Contract(pydantic.BaseModel):
    ...     parties: list[Quote]
"""

Quoted = Annotated[_T, _QuoteMarker()]
"""The type of a `date`, `int`, `float` or `Decimal` field that is copied from the source text and then parsed.

Example:
    >>> class Invoice(pydantic.BaseModel):
    ...     due: Quoted[datetime.date]
"""


@lru_cache(maxsize=64)
def read_locale(name: str) -> "Locale":
    """Load a CLDR locale such as "en_GB" or "de-CH". Raise an InputError if there is none of that name."""
    from babel import Locale, UnknownLocaleError

    try:
        return Locale.parse(name.replace("-", "_"))
    except (ValueError, UnknownLocaleError):
        raise InputError(f"locale must be a CLDR name such as 'en_GB', 'en_US' or 'de', got {name!r:.80}") from None
