"""Random schemas, against the jsonschema package."""

import itertools
import json
import random
from decimal import Decimal

import jsonschema
import pytest

from rayform import ConstraintError
from tests.actors.grammar.random_schemas import random_schema, random_value
from tests.actors.grammar.support import answers, dumps, standard


def orderings(value):
    if isinstance(value, list):
        return [list(items) for items in itertools.product(*map(orderings, value))]
    if not isinstance(value, dict):
        return [value]
    return [
        dict(zip(keys, members, strict=True))
        for keys in itertools.permutations(value)
        for members in itertools.product(*(orderings(value[key]) for key in keys))
    ]


def check_schema(seed):
    rng = random.Random(seed)
    schema = random_schema(rng)
    reference = jsonschema.Draft202012Validator(schema)
    valid_values = [value for value in (random_value(rng) for _ in range(40)) if reference.is_valid(value)]
    try:
        constraint = standard(schema, finish_within_max_tokens=True)
    except ConstraintError as error:
        assert "no value can satisfy" in str(error), schema
        assert not valid_values, schema
        return
    for value in valid_values:
        assert any(constraint.accepts(dumps(ordered)) for ordered in orderings(value)), (schema, value)
    for text in answers(constraint, rng, 8, budget=60):
        if "appears twice" not in (constraint.error(text) or ""):
            assert constraint.validates(text) == reference.is_valid(json.loads(text)), (schema, text)
            assert constraint.validates(text) or constraint.unenforced, (schema, text)


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_masks_allow_every_valid_value_and_no_other_without_saying_so(first_seed):
    for seed in range(first_seed, first_seed + 50):
        check_schema(seed)


@pytest.mark.parametrize("seed", range(30))
def test_numbers_keep_to_their_bounds_and_step(seed):
    rng = random.Random(seed)
    low, high = sorted(round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 4), rng.randint(0, 3)) for _ in range(2))
    schema = {
        "type": rng.choice(["integer", "number"]),
        rng.choice(["minimum", "exclusiveMinimum"]): low - 8,
        rng.choice(["maximum", "exclusiveMaximum"]): high + 8,
    }
    bounds = jsonschema.Draft202012Validator(schema)
    step = rng.choice([None, None, 7, 5, 0.25, 0.01, 1.5])
    constraint = standard(schema | ({"multipleOf": step} if step else {}))

    def is_valid(value):
        return bounds.is_valid(value) and not (step and Decimal(str(value)) % Decimal(str(step)))

    assert not constraint.unenforced
    assert all(is_valid(json.loads(text)) for text in answers(constraint, rng, 20))
    near = [edge + offset for edge in (low - 8, high + 8, 0) for offset in (-1, -0.25, -0.001, 0, 0.001, 0.5, 1)]
    for value in {int(value) if value == int(value) else round(value, 6) for value in near}:
        assert constraint.accepts(dumps(value)) == is_valid(value), value
