"""Reads a step's answers, and the cells that it read, from the rows of an output."""

from collections.abc import Iterable

import pyarrow as pa

from .manifest import Manifest


def column_of(manifest: Manifest, name: str) -> str:
    """Return the output's name for a column that a step reads: one of the input's, or an earlier step's."""
    is_step = manifest.has_named_steps and (name in manifest.steps or name.removesuffix("_info") in manifest.steps)
    return manifest.prefix * is_step + name


def cells_of(table: pa.Table, manifest: Manifest, names: Iterable[str]) -> pa.Table:
    """Return the named columns of an output table, without the output prefix, as steps refer to them."""
    cells = {name: table[column_of(manifest, name)] for name in names}
    return pa.table(cells) if cells else table.select([])


def answers_of(table: pa.Table, manifest: Manifest, step: str, answer_column: str) -> pa.Table:
    """Return a step's answers in the columns that `Step.run` gives, and `answered_by`."""
    prefix = manifest.prefix
    if manifest.has_named_steps:
        info = table[f"{prefix}{step}_info"]
        return pa.table(dict(zip(info.type.names, info.flatten(), strict=True)) | {answer_column: table[prefix + step]})
    added = table.column_names[table.column_names.index(f"{prefix}row_index") + 1 :]
    columns = {name.removeprefix(prefix): table[name] for name in added}
    return pa.table({"answered_by": pa.repeat(step, len(table))} | columns)
