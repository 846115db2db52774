"""Normalizes a user's JSON schema: detects its draft, checks that it is well formed, and resolves its references."""

import json
import re
from functools import cached_property, lru_cache
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

import jsonschema_rs

from .....params.quote import QUOTE_KEYWORD
from .....params.structured import ConstraintError
from ...language.regexes import Pattern, read_pattern, with_unicode_words
from ...limits import MAX_SCHEMA_NESTING, MAX_SOURCE_CHARACTERS
from .dialects import standardize
from .keywords import ignored_keywords
from .paths import Path, follow, pointer, subschemas, subschemas_and_targets
from .wrappers import unwrapped

_DRAFT_URIS = {
    2020: "https://json-schema.org/draft/2020-12/schema",
    2019: "https://json-schema.org/draft/2019-09/schema",
    7: "http://json-schema.org/draft-07/schema#",
    6: "http://json-schema.org/draft-06/schema#",
    4: "http://json-schema.org/draft-04/schema#",
}
_DRAFT_IN_URI = re.compile(r"json-schema\.org/draft[-/](2020|2019|0[467])")
_ROOT_URI = "https://schema.invalid/"


class SchemaDocument:
    def __init__(self, schema: Any) -> None:
        self.root = unwrapped(_plain_copy(schema))
        declared = _DRAFT_IN_URI.search(str(self.root.get("$schema"))) if isinstance(self.root, dict) else None
        self._declared_draft = int(declared[1]) if declared else None
        self._as_written = standardize(self.root, self._declared_draft)
        self.patterns: dict[str, Pattern] = {}
        """The parsed patterns, keyed by their text in `root`."""
        self.dynamic_anchors: dict[str, dict[str, Path]] = {}
        """The paths of dynamic anchors, by resource URI and then name. A recursive anchor has the empty name."""
        self._targets: dict[str, Path] = {_ROOT_URI: ()}
        self._bases: dict[Path, str] = {}
        for path, subschema in list(subschemas(self.root)):
            self._read_patterns(path, subschema)
            if path:  # One draft holds for the whole document, in masks and in validation alike.
                subschema.pop("$schema", None)
        self.draft = self._settle_draft()
        for path, subschema in subschemas(self.root):
            self._index(path, subschema)

    @cached_property
    def has_quotes(self) -> bool:
        marks = {path: part.get(QUOTE_KEYWORD, False) for path, part in subschemas_and_targets(self.root)}
        for path, mark in marks.items():
            if not isinstance(mark, bool):
                place = pointer((*path, QUOTE_KEYWORD))
                raise ConstraintError(f"the schema is malformed at {place}: {mark!r:.80} is not true or false")
        return any(marks.values())

    @cached_property
    def may_have_typed_quotes(self) -> bool:
        """Whether the schema might have a quoted date or number.

        True may be a false alarm, because the keywords of one quote can be spread over several subschemas.
        """
        return self.has_quotes and any(
            part.get("format") == "date" or (part.get(QUOTE_KEYWORD) and part.get("type") != "string")
            for _, part in subschemas_and_targets(self.root)
        )

    def warnings(self) -> list[str]:
        """Return warnings about keywords that look like constraints but constrain nothing."""
        return ignored_keywords(self.root, self._as_written, self.draft)

    def at(self, path: Path) -> Any:
        value = self.root
        for step in path:
            value = value[step]
        return value

    def base(self, path: Path) -> str:
        """Return the base URI of the schema resource that contains `path`."""
        while path and path not in self._bases:
            path = path[:-1]
        return self._bases.get(path, _ROOT_URI)

    def pattern(self, source: str, path: Path) -> Pattern:
        if source not in self.patterns:
            pattern = _read_pattern(source, f"the pattern at {pointer(path)}")
            self.patterns[source] = self.patterns[pattern.strict_source] = pattern
        return self.patterns[source]

    def resolve(self, reference: str, path: Path) -> Path | None:
        """Return the path of the target of the reference at `path`, or None for a meta-schema, left to validation."""
        resource, fragment = urldefrag(reference)
        resource, fragment = _join(self.base(path), resource), unquote(fragment)
        if resource not in self._targets:
            if _DRAFT_IN_URI.search(resource):
                return None
            raise ConstraintError(f"{pointer(path)} is remote, and is never fetched: {reference!r:.200}")
        if fragment and not fragment.startswith("/"):
            if (anchor := f"{resource}#{fragment}") in self._targets:
                return self._targets[anchor]
        elif (found := follow(self.at(self._targets[resource]), fragment)) and isinstance(found[1], dict | bool):
            return self._targets[resource] + found[0]
        raise ConstraintError(f"{pointer(path)} leads to no schema: {reference!r:.200}")

    def _read_patterns(self, path: Path, schema: dict[str, Any]) -> None:
        if isinstance(schema.get("pattern"), str):
            source = with_unicode_words(schema["pattern"]) if _is_quote(schema) else schema["pattern"]
            schema["pattern"] = self.pattern(source, (*path, "pattern")).strict_source
        if isinstance(schema.get("patternProperties"), dict):
            schema["patternProperties"] = {
                self.pattern(source, (*path, "patternProperties")).strict_source: value
                for source, value in schema["patternProperties"].items()
            }

    def _settle_draft(self) -> int:
        """Return the declared draft, or else the newest under which the schema is well formed, and set `$schema`."""
        if isinstance(self.root, bool):
            return 2020
        errors = []
        for draft in [self._declared_draft] if self._declared_draft else _DRAFT_URIS:
            self.root["$schema"] = _DRAFT_URIS[draft]
            try:
                jsonschema_rs.meta.validate(self.root)
            except jsonschema_rs.ValidationError as error:
                errors.append(error)
            else:
                return draft
        raise malformed(errors[0])

    def _index(self, path: Path, schema: dict[str, Any]) -> None:
        base = self.base(path)
        identifier = schema.get("id" if self.draft == 4 else "$id")
        anchors = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
        if isinstance(identifier, str) and not (self.draft <= 7 and "$ref" in schema and path):
            resource, fragment = urldefrag(identifier)
            anchors.append(fragment)
            if resource:
                base = self._bases[path] = _join(base, resource)
                self._targets.setdefault(base, path)
        self._targets.update({f"{base}#{anchor}": path for anchor in anchors if anchor})
        if "$dynamicAnchor" in schema or schema.get("$recursiveAnchor") is True:
            self.dynamic_anchors.setdefault(base, {})[str(schema.get("$dynamicAnchor", ""))] = path


def malformed(error: jsonschema_rs.ValidationError) -> ConstraintError:
    return ConstraintError(f"the schema is malformed at {pointer(error.instance_path)}: {error.message:.300}")


_read_pattern = lru_cache(maxsize=256)(read_pattern)


def _is_quote(schema: dict[str, Any]) -> bool:
    """Tell whether the schema, or one of its `anyOf`, `oneOf` or `allOf` subschemas, is marked as a quote."""
    options = [schema, *(each for key in ("anyOf", "oneOf", "allOf") for each in _listed(schema.get(key)))]
    return any(isinstance(option, dict) and option.get(QUOTE_KEYWORD) is True for option in options)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _plain_copy(schema: Any) -> Any:
    """Check the schema's size, and return a deep copy that has only JSON types."""
    if not isinstance(schema, dict | bool):
        raise ConstraintError(f"a schema must be an object or a boolean, got {schema!r:.80}")
    _check_size(schema)
    try:
        return json.loads(json.dumps(schema, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError) as error:
        raise ConstraintError(f"the schema is not valid JSON: {error}") from None


def _check_size(schema: Any) -> None:
    """Refuse a schema that is too large or too deep.

    It is measured without serializing it, since a dict with shared parts can expand to more text than memory holds.
    """
    size = 0
    pending: list[tuple[Path, Any]] = [((), schema)]
    while pending:
        path, value = pending.pop()
        if len(path) > MAX_SCHEMA_NESTING:
            raise ConstraintError(f"the schema nests more than {MAX_SCHEMA_NESTING} deep, under {pointer(path[:6])}")
        if isinstance(value, dict | list | tuple):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                size += 2 + sum(len(part) + 2 for part in (key, child) if isinstance(part, str))
                if isinstance(child, dict | list | tuple):
                    pending.append(((*path, key), child))
        if size > MAX_SOURCE_CHARACTERS:
            raise ConstraintError(f"the schema is over the limit of {MAX_SOURCE_CHARACTERS:,} characters")


def _join(base: str, reference: str) -> str:
    try:
        return urljoin(base, reference) if reference else base
    except ValueError as error:
        raise ConstraintError(f"{reference!r:.200} is not a URI: {error}") from None
