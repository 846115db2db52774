"""A few rows of a finished job, for the terminal."""

import shutil
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from ...actors.grammar.answers import has_quotes
from ..runner.plan import Plan
from ..sources.cells import cell_text
from ..steps.fields import FieldPath, cell_at
from ..steps.rows import RowReader
from .printable import printable

SHOWN_ROWS = 3


def first_rows(plan: Plan) -> Iterator[str]:
    """The cells that each prompt was made of, and its answer."""
    task, width = plan.settings.task, max(60, shutil.get_terminal_size((240, 0)).columns)
    schema = plan.schema
    paths = [name for name in task.image_columns or () if schema.field(name).type in (pa.string(), pa.large_string())]
    row_index, answer, error = (task.output_prefix + name for name in ("row_index", "generated_text", "error"))
    shown: dict[str, FieldPath] = (
        {name: (name,) for name in paths} | RowReader(task, schema).fields | {answer: (answer,), error: (error,)}
    )
    columns = list(dict.fromkeys([*(path[0] for path in shown.values()), row_index]))
    spans = task.output_prefix + "spans" if has_quotes(task.sampling_params.structured_outputs) else None
    rows = plan.folder.first_rows(SHOWN_ROWS, [*columns, spans] if spans else columns, plan.layout.newest_shard)
    for position in range(len(rows)):
        yield f"row {rows[row_index][position]}"
        cells = {name: rows[name][position] for name in columns}
        for name, path in shown.items():
            with suppress(ValueError):  # A null is left out.
                yield _line(name, cell_text(name, cell_at(cells, path)), width)
        if spans is not None and (quotes := rows[spans][position].as_py()):
            yield _line(spans, ", ".join("{path} at {start}:{end}".format(**quote) for quote in quotes), width)


def _line(name: str, text: str, width: int) -> str:
    line = printable(f"  {name}: {text[:width]}")
    return line if len(line) <= width else f"{line[: width - 3]}..."
