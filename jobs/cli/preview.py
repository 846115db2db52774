"""A few rows of a finished job, for the terminal."""

import json
import shutil
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from ..execution.plan import Plan
from ..spec.fields import FieldPath, cell_at, cell_text
from ..spec.rows import RowReader

SHOWN_ROWS = 3


def first_rows(plan: Plan) -> Iterator[str]:
    """The cells that each prompt was made of, and its answer."""
    task, width = plan.settings.task, max(60, shutil.get_terminal_size((240, 0)).columns)
    schema = plan.source.schema
    paths = [name for name in task.image_columns or () if schema.field(name).type in (pa.string(), pa.large_string())]
    row_index, answer, error = (task.output_prefix + name for name in ("row_index", "generated_text", "error"))
    shown: dict[str, FieldPath] = (
        {name: (name,) for name in paths} | RowReader(task, schema).fields | {answer: (answer,), error: (error,)}
    )
    columns = list(dict.fromkeys([*(path[0] for path in shown.values()), row_index]))
    rows = plan.folder.first_rows(SHOWN_ROWS, columns)
    for position in range(len(rows)):
        yield f"row {rows[row_index][position]}"
        cells = {name: rows[name][position] for name in columns}
        for name, path in shown.items():
            with suppress(ValueError):  # A null is left out.
                line = printable(f"  {name}: {cell_text(name, cell_at(cells, path))[:width]}")
                yield line if len(line) <= width else f"{line[: width - 3]}..."


def printable(text: str) -> str:
    """Neither a cell nor a model may steer the terminal."""
    return "".join(character if character.isprintable() else json.dumps(character)[1:-1] for character in text)
