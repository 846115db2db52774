"""Size limits for constraints. A larger constraint is refused before it can cost much time or memory."""

from ...params.structured import ConstraintError

MAX_SOURCE_CHARACTERS = 2_000_000
MAX_SCHEMA_NESTING = 200
MAX_GROUP_NESTING = 60
MAX_CHOICES = 50_000
MAX_GRAMMAR_LINES = 100_000
MAX_REPEAT = 1_000_000_000
MAX_SHORTEST_ANSWER_BYTES = 100_000
MAX_COMPILE_STEPS = 400_000


def check_shortest_answer(length: float) -> None:
    """Refuse a constraint whose shortest answer is too long, since computing its forced text would stall a worker."""
    if length > MAX_SHORTEST_ANSWER_BYTES:
        raise ConstraintError(f"the shortest answer is over the limit of {MAX_SHORTEST_ANSWER_BYTES:,} bytes")


class Fuel:
    """A budget for compiling one constraint.

    It counts steps and not seconds, so machine load cannot cause a refusal.
    """

    def __init__(self) -> None:
        self.spent = 0

    def spend(self, count: int, place: str) -> None:
        self.spent += count
        if self.spent > MAX_COMPILE_STEPS:
            raise ConstraintError(f"the constraint is too complex: over {MAX_COMPILE_STEPS:,} steps, at {place}")
