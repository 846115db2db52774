"""Converts a normalized schema document into a graph of `Node` objects."""

import datetime
from fractions import Fraction
from typing import Any

from .....params.quote import DATE_BOUNDS, DECIMAL_LIMITS, QUOTE_KEYWORD
from .....params.structured import ConstraintError
from ...limits import MAX_REPEAT, Fuel
from .document import SchemaDocument
from .formats import KNOWN_FORMATS
from .keywords import FIRST_DRAFT, NUMBER_IN_STRING, NUMBER_PATTERN
from .nodes import ANYTHING, Bound, Clause, Count, Node, combined, never, only, synthetic, typed
from .paths import Path, pointer

# The dynamic scope: for each dynamic anchor, the outermost path that defined it on the way to the current node.
_Scope = tuple[tuple[str, Path], ...]


def load(document: SchemaDocument, fuel: Fuel, *, ignore_draft: bool = False) -> Node:
    """Convert the document into nodes, and return the root.

    `ignore_draft` also reads what an old draft ignores: newer keywords, and keywords beside a `$ref`.
    """
    return _Loader(document, fuel, max(FIRST_DRAFT.values()) if ignore_draft else document.draft).load()


class _Loader:
    def __init__(self, document: SchemaDocument, fuel: Fuel, draft: int) -> None:
        self.document, self.draft = document, draft
        self._fuel = fuel
        self._nodes: dict[tuple[Path, _Scope], Node] = {}
        self._unread: list[tuple[Node, Path, _Scope]] = []

    def load(self) -> Node:
        root = self.node((), ())
        while self._unread:
            node, path, scope = self._unread.pop()
            self._fuel.spend(3, node.place)
            try:
                _Reader(self, node, path, scope).read()
            except ConstraintError:
                raise
            except (TypeError, AttributeError, LookupError, ValueError):
                # The meta-schema does not check a subschema that is reached only through a reference.
                raise ConstraintError(f"the schema is malformed at {node.place}") from None
        return root

    def node(self, path: Path, scope: _Scope) -> Node:
        schema = self.document.at(path)
        if schema is True or schema == {}:
            return ANYTHING
        if schema is False:
            return never(pointer(path))
        if anchors := self.document.dynamic_anchors.get(self.document.base(path)):
            scope = tuple(sorted((anchors | dict(scope)).items()))
        if (path, scope) not in self._nodes:
            node = self._nodes[path, scope] = Node(pointer(path))
            self._unread.append((node, path, scope))
        return self._nodes[path, scope]


class _Reader:
    """Reads the keywords of one subschema into its `Node`."""

    def __init__(self, loader: _Loader, node: Node, path: Path, scope: _Scope) -> None:
        self._loader, self._document = loader, loader.document
        self._node, self._path, self._scope = node, path, scope
        schema, draft = self._document.at(path), loader.draft
        if draft <= 7 and "$ref" in schema:
            schema = {"$ref": schema["$ref"]}
        self._schema = {keyword: value for keyword, value in schema.items() if FIRST_DRAFT.get(keyword, 0) <= draft}

    def read(self) -> None:
        self._read_references()
        self._read_values()
        self._read_logic()
        self._read_dependencies()
        self._read_number()
        self._read_string()
        self._read_array()
        self._read_object()

    def _read_references(self) -> None:
        self._node.reference = self._schema.get("$ref")
        for keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
            if keyword not in self._schema:
                continue
            target = self._document.resolve(self._schema[keyword], (*self._path, keyword))
            if target is None:
                self._node.unenforced.append(keyword)
                continue
            anchor = self._schema[keyword].partition("#")[2]
            if keyword != "$ref" and anchor in self._document.dynamic_anchors.get(self._document.base(target), ()):
                target = dict(self._scope).get(anchor, target)
            self._node.clauses.append(Clause("all", [self._loader.node(target, self._scope)], keyword))

    def _read_values(self) -> None:
        schema, node = self._schema, self._node
        if "type" in schema:
            names = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
            node.types = frozenset().union(*map(only, names))
        for keyword in ("enum", "const"):
            if keyword in schema:
                values = schema["enum"] if keyword == "enum" else [schema["const"]]
                node.clauses.append(Clause("all", [_one_of_values(values, f"{node.place}/{keyword}")], keyword))

    def _read_logic(self) -> None:
        place, clauses = self._node.place, self._node.clauses
        for keyword in self._schema:
            match keyword:
                case "allOf":
                    clauses.append(Clause("all", self._children(keyword), keyword))
                case "anyOf":
                    clauses.append(Clause("any", self._children(keyword), keyword))
                case "oneOf":
                    clauses.append(Clause("one", self._children(keyword), keyword))
                case "not":
                    clauses.append(Clause("not", [self._child(keyword)], keyword))
                case "if":
                    condition = self._child("if")
                    unmet = combined(place, "not", [condition], "if")
                    cases = [
                        [condition, self._optional("then") or ANYTHING],
                        [unmet, self._optional("else") or ANYTHING],
                    ]
                    clauses.append(Clause("any", [combined(place, "all", case, "if") for case in cases], "if"))

    def _read_dependencies(self) -> None:
        place = self._node.place
        for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
            for key, needs in self._schema.get(keyword, {}).items():
                absent = synthetic(place, properties={key: never(place)})
                present = synthetic(place, types=only("object"), required=[key])
                if isinstance(needs, list):
                    present.required = [*needs, key]
                else:
                    present.clauses.append(Clause("all", [self._child(keyword, key)], keyword))
                self._node.clauses.append(Clause("any", [absent, present], keyword))

    def _read_number(self) -> None:
        schema, node = self._schema, self._node
        for bounds, inclusive, exclusive in (
            (node.minimums, "minimum", "exclusiveMinimum"),
            (node.maximums, "maximum", "exclusiveMaximum"),
        ):
            if inclusive in schema:  # In draft 4 the exclusive keyword is a flag on this one.
                bounds.append(Bound(schema[inclusive], schema.get(exclusive) is True))
            if not isinstance(schema.get(exclusive, False), bool):
                bounds.append(Bound(schema[exclusive], exclusive=True))
        if "multipleOf" in schema:
            node.multiple_of = Fraction(str(schema["multipleOf"]))
        node.decimal = self._decimal_limit("max_digits"), self._decimal_limit("decimal_places")
        if NUMBER_PATTERN in schema:
            node.number_pattern = self._document.pattern(schema[NUMBER_PATTERN], (*self._path, NUMBER_PATTERN))

    def _read_string(self) -> None:
        schema, node = self._schema, self._node
        node.length = self._count("Length")
        if "pattern" in schema:
            node.pattern = self._document.pattern(schema["pattern"], (*self._path, "pattern"))
        if schema.get("format") in KNOWN_FORMATS:
            node.format = schema["format"]
        node.quote = schema.get(QUOTE_KEYWORD) or None
        for name, keyword in DATE_BOUNDS.items() if node.format == "date" and self._document.has_quotes else ():
            if keyword in schema:
                bound = Bound(datetime.date.fromisoformat(schema[keyword]).toordinal(), exclusive=name in ("gt", "lt"))
                (node.earliest if name in ("ge", "gt") else node.latest).append(bound)
        if NUMBER_IN_STRING in schema:
            node.number_in_string = only(schema[NUMBER_IN_STRING])
        if self._document.draft in (6, 7):  # Later drafts made these annotations.
            checked = {"contentEncoding": "base64", "contentMediaType": "application/json"}
            node.unenforced += [keyword for keyword, value in checked.items() if schema.get(keyword) == value]

    def _read_array(self) -> None:
        node = self._node
        node.item_count = self._count("Items")
        prefix, rest = "prefixItems", "items"
        if isinstance(self._schema.get("items"), list):
            prefix, rest = "items", "additionalItems"
        node.prefix_items, node.items = self._children(prefix), self._optional(rest)
        node.contains, node.contains_count = self._optional("contains"), self._count("Contains", default=1)
        node.unique_items = self._schema.get("uniqueItems", False)
        node.unevaluated_items = self._optional("unevaluatedItems")

    def _read_object(self) -> None:
        schema, node = self._schema, self._node
        node.property_count = self._count("Properties")
        if "properties" in schema:
            node.properties = {key: self._child("properties", key) for key in schema["properties"]}
        if isinstance(order := schema.get("propertyOrdering"), list):
            node.property_order = [key for key in order if isinstance(key, str)]
        node.required = list(schema.get("required", ()))
        for source in schema.get("patternProperties", ()):
            pattern = self._document.pattern(source, (*self._path, "patternProperties"))
            node.pattern_properties[pattern] = self._child("patternProperties", source)
        node.additional_properties = self._optional("additionalProperties")
        node.property_names = self._optional("propertyNames")
        node.unevaluated_properties = self._optional("unevaluatedProperties")

    def _decimal_limit(self, name: str) -> int | None:
        limit: int | None = self._schema.get(keyword := DECIMAL_LIMITS[name])
        if limit is not None and (type(limit) is not int or not 0 <= limit <= 1000):
            raise ConstraintError(f"the schema is malformed at {self._node.place}: {keyword} is not from 0 to 1000")
        return limit

    def _count(self, noun: str, default: int = 0) -> Count:
        high = self._schema.get(f"max{noun}", MAX_REPEAT)  # No answer comes near MAX_REPEAT, so it means no limit.
        return Count(
            min(int(self._schema.get(f"min{noun}", default)), MAX_REPEAT), int(high) if high < MAX_REPEAT else None
        )

    def _child(self, *steps: str | int) -> Node:
        return self._loader.node((*self._path, *steps), self._scope)

    def _optional(self, keyword: str) -> Node | None:
        return self._child(keyword) if keyword in self._schema else None

    def _children(self, keyword: str) -> list[Node]:
        return [self._child(keyword, index) for index in range(len(self._schema.get(keyword, ())))]


def _one_of_values(values: list[Any], place: str) -> Node:
    """Return a node that allows exactly the values of an `enum` or `const`.

    Each array or object becomes a schema that matches only that value, so that it combines with other keywords.
    """
    scalars = dict.fromkeys(typed(value) for value in values if not isinstance(value, list | dict))
    options = [synthetic(place, values=scalars)]
    for value in values:
        if isinstance(value, list):
            items = [_one_of_values([item], place) for item in value]
            options.append(
                synthetic(place, types=only("array"), prefix_items=items, item_count=Count(len(items), len(items)))
            )
        elif isinstance(value, dict):
            members = {key: _one_of_values([member], place) for key, member in value.items()}
            options.append(
                synthetic(
                    place,
                    types=only("object"),
                    properties=members,
                    required=list(value),
                    additional_properties=never(place),
                )
            )
    return options[0] if len(options) == 1 else combined(place, "any", options, "enum")
