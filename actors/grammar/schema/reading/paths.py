"""Paths and JSON pointers into a schema, and traversal of its subschemas."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

Path = tuple[str | int, ...]
Subschema = tuple[Path, dict[str, Any]]

SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
APPLICATORS = {
    *("allOf", "anyOf", "oneOf", "not", "if", "then", "else"),
    *("items", "prefixItems", "additionalItems", "unevaluatedItems", "contains"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}


def pointer(path: Path | list[str | int]) -> str:
    return "#" + "".join("/" + str(step).replace("~", "~0").replace("/", "~1") for step in path)


def follow(value: Any, json_pointer: str) -> tuple[Path, Any] | None:
    """Follow a JSON pointer from `value`, and return its path and the value there, or None if there is none."""
    path: Path = ()
    try:
        for step in json_pointer.split("/")[1:]:
            path += (int(step) if isinstance(value, list) else step.replace("~1", "/").replace("~0", "~"),)
            value = value[path[-1]]
    except (LookupError, ValueError, TypeError):
        return None
    return path, value


def local_target(root: Any, reference: Any) -> Subschema | None:
    """Return the path and schema that a local reference such as `#/components/schemas/Pet` points to, or None."""
    found = follow(root, unquote(reference[1:])) if isinstance(reference, str) and reference[:2] == "#/" else None
    return found if found and isinstance(found[1], dict) else None


def subschemas(schema: Any, path: Path = ()) -> Iterator[Subschema]:
    """Yield each subschema with its path, parents first. The caller may edit a parent before its children are read.

    A property that is named like a keyword is not mistaken for that keyword.
    """
    if isinstance(schema, list):
        for index, item in enumerate(schema):
            yield from subschemas(item, (*path, index))
    elif isinstance(schema, dict):
        yield path, schema
        for keyword, value in schema.items():
            if keyword in APPLICATORS:
                yield from subschemas(value, (*path, keyword))
            elif keyword in SCHEMA_MAPS and isinstance(value, dict):
                for name, child in value.items():
                    yield from subschemas(child, (*path, keyword, name))


def subschemas_and_targets(root: Any) -> Iterator[Subschema]:
    """Yield each subschema with its path, including those reached only by `$ref`, as under OpenAPI's `components`."""
    seen: set[Path] = set()
    starts: dict[Path, Any] = {(): root}
    while starts:
        references = []
        for start, value in starts.items():
            for path, schema in subschemas(value, start):
                if path not in seen:
                    seen.add(path)
                    yield path, schema
                    references.append(schema.get("$ref"))
        targets = filter(None, (local_target(root, reference) for reference in references))
        starts = {path: schema for path, schema in targets if path not in seen}
