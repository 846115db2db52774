"""Rewrites the keywords of OpenAPI, Gemini, Pydantic and the oldest drafts as those of standard JSON Schema.

This runs before the schema is known to be well formed. Unrecognized keywords stay, for a later error or warning.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .keywords import FIRST_DRAFT
from .paths import Subschema, local_target, subschemas_and_targets

_Schema = dict[str, Any]

_NUMBER, _COUNT = (int, float), (int, str)
_COUNTS = [(end, noun) for end in ("min", "max") for noun in ("Items", "Length", "Properties")]
# For each nonstandard keyword: its standard name, and the types that its value may have.
_SYNONYMS: dict[str, tuple[str, tuple[type, ...]]] = {
    "divisibleBy": ("multipleOf", _NUMBER),  # Draft 3.
    # Pydantic leaves these in the schema of a union, or of a type with a validator.
    "ge": ("minimum", _NUMBER),
    "le": ("maximum", _NUMBER),
    "gt": ("exclusiveMinimum", _NUMBER),
    "lt": ("exclusiveMaximum", _NUMBER),
    "multiple_of": ("multipleOf", _NUMBER),
    # Gemini's SDK.
    **{f"{end}_{noun.lower()}": (end + noun, _COUNT) for end, noun in _COUNTS},
    "any_of": ("anyOf", (list,)),
    "additional_properties": ("additionalProperties", (bool, dict)),
    "property_ordering": ("propertyOrdering", (list,)),
}
_DRAFT_3_FORMATS = {"ip-address": "ipv4", "host-name": "hostname"}
_TYPES = {"null", "boolean", "integer", "number", "string", "array", "object"}
_EXCLUSIVE = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_CAN_REFUSE_NULL = ("$ref", "allOf", "anyOf", "oneOf", "not", "if", "then", "else", "const")


def standardize(root: Any, declared_draft: int | None) -> list[Subschema]:
    """Rewrite `root` in place into standard JSON Schema, and return its subschemas with their original paths."""
    found = []
    for path, schema in subschemas_and_targets(root):
        _rename(root, schema, declared_draft)
        _read_types(schema)
        _read_gemini_numbers(schema)
        _read_draft_3(schema)
        found.append((path, schema))
    schemas = [schema for _, schema in found]
    _gather_required(root, schemas)
    if declared_draft != 4 and (declared_draft or any(_is_past_draft_4(schema) for schema in schemas)):
        for schema in schemas:
            _read_exclusive_flags(schema)
    for schema in schemas:
        _spell_keys(root, schema)
        _require_tag(root, schema)
    for schema in schemas:  # Last, since it moves subschemas.
        _allow_null(schema)
    return found


def _rename(root: Any, schema: _Schema, declared_draft: int | None) -> None:
    for name in [name for name in schema if name in _SYNONYMS]:
        keyword, types = _SYNONYMS[name]
        is_flag_in_this_draft = declared_draft == 4 and keyword in _EXCLUSIVE
        if keyword not in schema and type(schema[name]) in types and not is_flag_in_this_draft:
            schema[keyword] = schema.pop(name)
    if "$ref" not in schema and local_target(root, schema.get("ref")):
        schema["$ref"] = schema.pop("ref")


def _read_types(schema: _Schema) -> None:
    """Normalize `type`: Gemini's upper-case names, and draft 3's `any` and schemas in a list of types."""
    stated = schema.get("type")
    types = [each.lower() if isinstance(each, str) and each.lower() in _TYPES else each for each in _listed(stated)]
    if "any" in types or "TYPE_UNSPECIFIED" in types:
        del schema["type"]
    elif isinstance(stated, list) and any(isinstance(each, dict) for each in types):
        del schema["type"]
        _add(schema, {"anyOf": _as_schemas(types)})
    elif "type" in schema:
        schema["type"] = types if isinstance(stated, list) else types[0]


def _read_gemini_numbers(schema: _Schema) -> None:
    """Convert to integers the counts and integer enum values that Gemini's protobuf format writes as strings."""
    with suppress(ValueError, TypeError):
        for keyword in (end + noun for end, noun in _COUNTS):
            if isinstance(schema.get(keyword), str):
                schema[keyword] = int(schema[keyword])
        if schema.get("format") == "enum" and schema.get("type") == "integer" and "enum" in schema:
            schema["enum"] = [int(value) if isinstance(value, str) else value for value in schema["enum"]]


def _read_draft_3(schema: _Schema) -> None:
    bases = _listed(schema.get("extends"))
    if all(isinstance(base, dict) and str(base.get("$ref", "#")).startswith("#") for base in bases):
        del schema["extends"]
        _add(schema, *bases)
    banned = _listed(schema.get("disallow"))
    if banned and all(isinstance(each, dict) or each in (*_TYPES, "any") for each in banned):
        del schema["disallow"]
        _add(schema, {"not": {"anyOf": _as_schemas(banned)}})
    if isinstance(needs := schema.get("dependencies"), dict):
        needs.update({key: [needed] for key, needed in needs.items() if isinstance(needed, str)})
    if isinstance(name := schema.get("format"), str):
        schema["format"] = _DRAFT_3_FORMATS.get(name, name)


def _gather_required(root: Any, schemas: list[_Schema]) -> None:
    """Convert draft 3's boolean `required` on each property into the parent's list of required keys."""
    flags = {id(schema): schema.pop("required") for schema in schemas if isinstance(schema.get("required"), bool)}

    def is_required(member: _Schema) -> bool:
        return bool(flags.get(id(member), flags.get(id(_resolved(root, member)))))

    for schema in schemas if flags else ():
        members = {key: member for key, member in _properties(schema).items() if isinstance(member, dict)}
        _require(schema, [key for key, member in members.items() if is_required(member)])


def _is_past_draft_4(schema: _Schema) -> bool:
    states_bound = any(type(schema.get(keyword)) in _NUMBER for keyword in _EXCLUSIVE)
    return states_bound or not FIRST_DRAFT.keys().isdisjoint(schema)


def _read_exclusive_flags(schema: _Schema) -> None:
    """Convert the boolean `exclusiveMinimum` and `exclusiveMaximum` of draft 4 and OpenAPI 3.0 into numbers."""
    for exclusive, inclusive in _EXCLUSIVE.items():
        if isinstance(schema.get(exclusive), bool) and inclusive in schema and schema.pop(exclusive):
            schema[exclusive] = schema.pop(inclusive)


def _spell_keys(root: Any, schema: _Schema) -> None:
    """Convert a numeric enum in `propertyNames` to strings. Pydantic writes one for `dict[SomeIntEnum, ...]`."""
    if isinstance(names := schema.get("propertyNames"), dict):
        names = _resolved(root, names)
        if names.get("type") in ("integer", "number") and isinstance(names.get("enum"), list):
            schema["propertyNames"] = {"enum": [json.dumps(value) for value in names["enum"]]}


def _require_tag(root: Any, schema: _Schema) -> None:
    """Rewrite OpenAPI's `discriminator` in standard keywords.

    The tag property becomes required even if it has a default, and `mapping` fixes its value in each option.
    """
    discriminator = schema.get("discriminator")
    if not isinstance(discriminator, dict) or not isinstance(tag := discriminator.get("propertyName"), str):
        return
    options = _listed(schema.get("oneOf", schema.get("anyOf", [])))
    declarations = [list(_declarations(root, option, tag)) for option in options]
    is_shared = tag in _properties(schema)
    if not is_shared and not any(declarations):
        return
    del schema["discriminator"]
    _require(schema, [tag])
    names_by_target: dict[str, list[str]] = {}
    mapping = discriminator.get("mapping")
    for name, target in mapping.items() if isinstance(mapping, dict) else ():
        names_by_target.setdefault(str(target), []).append(name)
    for index, (option, declared) in enumerate(zip(options, declarations, strict=True)):
        reference = option.get("$ref") if isinstance(option, dict) else None
        if isinstance(reference, str) and (declared or is_shared):
            names = names_by_target.get(reference) or names_by_target.get(reference.rpartition("/")[2])
            if names and all(_allows_more(each, names) for each in declared):
                options[index] = {"allOf": [option, {"properties": {tag: {"enum": names}}}]}


def _declarations(root: Any, schema: Any, key: str) -> Iterator[_Schema]:
    """Yield each schema of the property `key` in `schema`, following `$ref`, `allOf`, `anyOf` and `oneOf`."""
    pending, seen = [schema], set()
    while pending:
        if isinstance(part := pending.pop(), dict) and id(part) not in seen:
            seen.add(id(part))
            if isinstance(member := _properties(part).get(key), dict):
                yield _resolved(root, member)
            pending.append(_resolved(root, part))
            pending += [each for keyword in ("allOf", "anyOf", "oneOf") for each in _listed(part.get(keyword))]


def _allows_more(tag: _Schema, names: list[str]) -> bool:
    """Tell whether a tag property's schema allows all of `names` and more, so that the mapping should narrow it.

    A mapping's keys are strings even if the tag is not, and then they do not apply.
    """
    if "enum" in tag:
        return all(name in _listed(tag["enum"]) for name in names) and len(_listed(tag["enum"])) > len(names)
    return tag.get("type") == "string" and "const" not in tag


def _allow_null(schema: _Schema) -> None:
    if not isinstance(schema.get("nullable"), bool) or not schema.pop("nullable"):
        return
    if "type" in schema and "null" not in _listed(schema["type"]):
        schema["type"] = [*_listed(schema["type"]), "null"]
    if isinstance(schema.get("enum"), list) and None not in schema["enum"]:
        schema["enum"].append(None)
    if others := {keyword: schema.pop(keyword) for keyword in _CAN_REFUSE_NULL if keyword in schema}:
        schema["anyOf"] = [others, {"type": "null"}]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _as_schemas(types: list[Any]) -> list[Any]:
    return [each if isinstance(each, dict) else {"type": each} for each in types]


def _properties(schema: _Schema) -> _Schema:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def _resolved(root: Any, schema: _Schema) -> _Schema:
    target = local_target(root, schema.get("$ref"))
    return target[1] if target else schema


def _add(schema: _Schema, *parts: _Schema) -> None:
    if parts:
        schema["allOf"] = [*_listed(schema.get("allOf", [])), *parts]


def _require(schema: _Schema, keys: list[str]) -> None:
    if keys and isinstance(required := schema.get("required", []), list):
        schema["required"] = required + [key for key in keys if key not in required]
