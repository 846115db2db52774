"""The schema keywords that rayform knows, and warnings about keywords that constrain nothing."""

import difflib
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

from .....params.quote import DATE_BOUNDS, QUOTE_KEYWORD
from .formats import KNOWN_FORMATS
from .paths import APPLICATORS, SCHEMA_MAPS, Path, Subschema, local_target, pointer

# The draft that introduced each keyword. Under an earlier draft, the validator ignores the keyword.
FIRST_DRAFT = {
    **dict.fromkeys(("const", "contains", "propertyNames"), 6),
    **dict.fromkeys(("if", "then", "else"), 7),
    **dict.fromkeys(("dependentRequired", "dependentSchemas", "minContains", "maxContains", "$recursiveRef"), 2019),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), 2019),
    **dict.fromkeys(("prefixItems", "$dynamicRef"), 2020),
}

# These two keywords let masks enforce Pydantic rules that no standard keyword can express. Validation ignores them.
NUMBER_IN_STRING = "x-rayform-number-in-string"
"""Keyword for a string that must spell an "integer" or a "number" within the schema's bounds."""
NUMBER_PATTERN = "x-rayform-number-pattern"
"""Keyword for a pattern that a number's JSON text must match."""

_ASSERTIONS = {
    *APPLICATORS,
    *(SCHEMA_MAPS - {"$defs", "definitions"}),
    *FIRST_DRAFT,
    *("type", "enum", "required", "pattern", "format", "uniqueItems", QUOTE_KEYWORD, *DATE_BOUNDS.values()),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *(end + noun for end in ("min", "max") for noun in ("Length", "Items", "Properties")),
}
_KEYWORDS = {
    *_ASSERTIONS,
    *("$schema", "$id", "$ref", "$defs", "definitions", "$anchor", "$dynamicAnchor", "$recursiveAnchor"),
    *("$vocabulary", "$comment", "title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("contentEncoding", "contentMediaType", "contentSchema", "propertyOrdering"),
}
# Annotations of OpenAPI, hyper-schemas, editors and code generators.
_ANNOTATIONS = {
    *("example", "xml", "externalDocs", "components", "defs", "links", "media", "self", "readonly", "$async"),
    *("markdownDescription", "enumDescriptions", "markdownEnumDescriptions", "enumNames", "enumTitles"),
    *("deprecationMessage", "errorMessage", "patternErrorMessage", "defaultSnippets", "propertyOrder"),
    *("javaType", "javaName", "javaInterfaces", "javaEnumNames", "existingJavaType", "tsType"),
}
# These are annotations too, unless they hold a schema: then a `properties` around them was probably forgotten.
_LABELS = {"id", "name", "version", "comment", "_comment", "label", "summary", "units", "unit", "discriminator"}
_MEANT = {"choices": "enum", "options": "enum", "regex": "pattern", "elements": "items", "fields": "properties"}
# Formats that other tools define, which are not to be reported as misspellings.
_OTHER_FORMATS = {*(f"uuid{version}" for version in range(1, 9)), "url", "guid", "date-time-local", "time-local"}
_NO_KEY = "allows no key at all, since keys are strings; give it a pattern or an enum"
_MAX_SHOWN = 5
_QUOTABLE = re.compile("string|number|integer")


def ignored_keywords(root: Any, schemas: list[Subschema], draft: int) -> list[str]:
    """Return warnings about the first few keywords that constrain nothing, each with its first location."""
    targets = filter(None, (local_target(root, schema.get("$ref")) for _, schema in schemas))
    containers = {path[:length] for path, _ in targets for length in range(1, len(path) + 1)}
    places: dict[tuple[str, str], list[Path]] = {}
    for path, schema in schemas:
        for keyword, reason in _ignored(root, schema, draft):
            if (*path, keyword) not in containers:
                places.setdefault((keyword, reason), []).append(path)
    # Likely misspellings are listed first. Finding the nearest name is slow, so only 200 keywords are tried.
    warnings = [_warning(keyword, reason, paths) for (keyword, reason), paths in list(places.items())[:200]]
    warnings.sort(key=lambda warning: not warning.endswith("?"))
    rest = [f"{len(places) - _MAX_SHOWN} more keywords of the schema constrain nothing"] * (len(places) > _MAX_SHOWN)
    return warnings[:_MAX_SHOWN] + rest


def _ignored(root: Any, schema: dict[str, Any], draft: int) -> Iterator[tuple[str, str]]:
    """Yield each keyword of `schema` that constrains nothing, with the reason (empty for an unknown keyword)."""
    for keyword, value in schema.items():
        if keyword not in _KEYWORDS:
            is_label = keyword in _LABELS and not isinstance(value, dict)
            if not (is_label or keyword in _ANNOTATIONS or _is_extension(keyword)):
                yield keyword, ""
        elif FIRST_DRAFT.get(keyword, 0) > draft:
            yield keyword, f"the schema is read as draft {draft}, and it came with draft {FIRST_DRAFT[keyword]}"
        elif draft <= 7 and "$ref" in schema and keyword in _ASSERTIONS:
            if (target := local_target(root, schema["$ref"])) is None or target[1].get(keyword) != value:
                yield keyword, f"draft {draft} ignores what stands beside a $ref"
        elif keyword == "propertyNames" and isinstance(value, dict):
            _, names = local_target(root, value.get("$ref")) or ((), value)
            if names.get("type") in ("integer", "number", "boolean"):
                yield keyword, _NO_KEY
        elif keyword == QUOTE_KEYWORD and value is True and not _QUOTABLE.search(str(schema.get("type", "string"))):
            advice = "; put it in items" if "array" in schema["type"] else ""
            yield keyword, f"only a string or a number can be a quote{advice}"
        elif keyword in DATE_BOUNDS.values() and not schema.get(QUOTE_KEYWORD):
            yield keyword, "it bounds only a date that is a quote"
        elif keyword == "format" and (meant := _misspelt_format(str(value))):
            yield keyword, f"no format is named {value!r:.80}; did you mean {meant!r}?"


def _is_extension(keyword: str) -> bool:
    """Tell whether an `x-` keyword belongs to another tool, and is not a misspelling of `x-quote`."""
    return keyword.lower().startswith("x-") and keyword.lower() not in ("x-quote", "x-quotes", "x-quoted", "x-qoute")


@lru_cache(maxsize=256)
def _misspelt_format(name: str) -> str | None:
    return None if name in KNOWN_FORMATS | _OTHER_FORMATS else _nearest(name, KNOWN_FORMATS, cutoff=0.8)


def _warning(keyword: str, reason: str, paths: list[Path]) -> str:
    if not reason:
        nearest = _MEANT.get(keyword) or _nearest(keyword, _KEYWORDS | {"nullable"}, cutoff=0.6)
        if keyword == "discriminator":
            reason = "no option has the property that it names"
        elif keyword == "nullable":
            reason = "it must be true or false"
        else:
            reason = "it is unknown" + (f"; did you mean {nearest!r}?" if nearest else "")
    others = f" and {len(paths) - 1} more" * (len(paths) > 1)
    place = repr(pointer(paths[0]))[1:-1]
    verdict = reason if reason == _NO_KEY else f"constrains nothing: {reason}"
    return f"the keyword {keyword!r:.80} at {place:.200}{others} {verdict}"


def _nearest(name: str, known: Collection[str], cutoff: float) -> str | None:
    by_folded = {candidate.casefold(): candidate for candidate in known}
    matches = difflib.get_close_matches(name[:80].casefold(), by_folded, n=1, cutoff=cutoff)
    return by_folded[matches[0]] if matches else None
