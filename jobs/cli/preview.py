"""The preview of a finished job's first rows that `rayform run` prints."""

import shutil
from collections.abc import Iterator
from contextlib import suppress

import pyarrow as pa

from ..files.printable import printable
from ..runner.plan import Plan
from ..sources.cells import cell_text
from ..steps.fields import FieldPath, cell_at, field_paths
from ..steps.template import template_names

SHOWN_ROWS = 3


def first_rows(plan: Plan) -> Iterator[str]:
    """Yield preview lines for a job's first rows: the input cells that the prompts use, and the answers."""
    prefix, width = plan.pipeline.prefix, max(60, shutil.get_terminal_size((240, 0)).columns)
    paths, shown = field_paths(plan.schema), dict[str, FieldPath]()
    for task in plan.tasks.tasks.values():
        images = [name for name in task.image_columns or () if name in paths]
        names = [name for name in images if plan.schema.field(name).type in (pa.string(), pa.large_string())]
        names += template_names(task.template)
        names += filter(None, [task.messages_column, task.params_column, task.source_column])
        shown |= {name: paths[name] for name in names if name in paths}
    answers = [*plan.tasks.tasks] if plan.tasks.is_named else ["generated_text", "spans", "embedding"]
    added = [field.name for field in plan.pipeline.fields]
    shown |= {prefix + name: (prefix + name,) for name in (*answers, "error") if prefix + name in added}
    columns = list(dict.fromkeys([*(path[0] for path in shown.values()), added[0]]))
    rows = plan.folder.first_rows(SHOWN_ROWS, columns, plan.layout.newest_shard)
    for position in range(len(rows)):
        yield f"row {rows[added[0]][position]}"
        cells = {name: rows[name][position] for name in rows.column_names}
        for name, path in shown.items():
            with suppress(ValueError, KeyError):  # A null is left out, and so is a column that an older folder lacks.
                if name != f"{prefix}spans" or plan.tasks.is_named or name not in added:
                    yield _line(name, cell_text(name, cell_at(cells, path)), width)
                elif quotes := cells[name].as_py():
                    yield _line(name, ", ".join("{path} at {start}:{end}".format(**quote) for quote in quotes), width)


def _line(name: str, text: str, width: int) -> str:
    line = printable(f"  {name}: {text[: width + 10_000]}")  # Scrub before cutting, or a URL may keep its password.
    return line if len(line) <= width else f"{line[: width - 3]}..."
