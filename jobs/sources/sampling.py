"""A seeded sample of an input's rows."""

import random


def sample_positions(rows: int, count: int, seed: int | None) -> list[int]:
    """Return a seeded random sample of up to `count` positions below `rows`, in ascending order.

    With the same seed, a larger sample contains a smaller one.

    A resumed job draws its sample again, so this must never change. Of Python's generator, only `random` is promised
    to stay the same.
    """
    draw = random.Random(seed or 0).random
    moved: dict[int, int] = {}  # The first steps of a Fisher-Yates shuffle, without the list.
    chosen = []
    for place in range(min(count, rows)):
        other = place + int(draw() * (rows - place))
        chosen.append(moved.get(other, other))
        moved[other] = moved.pop(place, place)
    return sorted(chosen)
