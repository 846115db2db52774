"""Small schemas and values over a few keys and scalars, so that they often meet and often conflict."""

KEYS = ["a", "b", "c"]
SCALARS = [None, True, False, -3, 0, 1, 2, 6, 10, 0.5, -1.25, "", "a", "ab", "b1", "é\n"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["^a", "b", "^[a-c]*$", "[0-9]$", "^(?!ab)"]


def random_value(rng, depth=2):
    kind = rng.random()
    if depth == 0 or kind < 0.45:
        return rng.choice(SCALARS)
    if kind < 0.7:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    return {key: random_value(rng, depth - 1) for key in rng.sample([*KEYS, "ab"], rng.randrange(3))}


def random_schema(rng, depth=2):
    if rng.random() < 0.08:
        return rng.random() < 0.6

    def child():
        return random_schema(rng, depth - 1)

    def member():
        return {"$ref": "#"} if rng.random() < 0.08 else child()

    def some(options):
        return rng.sample(options, rng.randint(1, 2))

    def count():
        return rng.randrange(3)

    def number():
        return rng.choice([-1.25, 0, 0.5, 1, 2, 6])

    keywords = {
        "type": lambda: some(TYPES),
        "enum": lambda: [random_value(rng, 1) for _ in range(3)],
        "const": lambda: random_value(rng, 1),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "pattern": lambda: rng.choice(PATTERNS),
        "required": lambda: some(KEYS),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {rng.choice(KEYS): some(KEYS)},
        **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], number),
        **{end + noun: count for end in ("min", "max") for noun in ("Length", "Items", "Properties", "Contains")},
    }
    nested = {
        "properties": lambda: {key: member() for key in some(KEYS)},
        "patternProperties": lambda: {pattern: member() for pattern in some(PATTERNS)},
        "dependentSchemas": lambda: {rng.choice(KEYS): child()},
        "prefixItems": lambda: [member() for _ in range(rng.randint(1, 2))],
        **dict.fromkeys(["allOf", "anyOf", "oneOf"], lambda: [child(), child()]),
        **dict.fromkeys(["not", "if", "then", "else", "propertyNames"], child),
        **dict.fromkeys(["items", "contains", "additionalProperties"], member),
        **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], child),
    }
    names = rng.sample(list(keywords), rng.randint(0 if depth else 1, 2))
    names += rng.sample(list(nested), rng.randint(1, 3) if depth else 0)
    schema = {name: (keywords | nested)[name]() for name in names}
    return schema | {"type": some(TYPES)} if rng.random() < 0.3 else schema
