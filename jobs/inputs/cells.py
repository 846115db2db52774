"""How large a cell may be, if a request is to be made of it."""

import pyarrow as pa

MAX_CELL_BYTES = 16 * 2**20  # About four million tokens. A tokenizer needs a hundred times a text's size.


def require_small(column: str, cell: pa.Scalar, limit: int = MAX_CELL_BYTES) -> None:
    if (size := _bytes_in(cell)) > limit:
        raise ValueError(f"column {column!r} has a cell of {size:,} bytes, and the limit is {limit:,}")


def _bytes_in(cell: pa.Scalar) -> int:
    if not cell.is_valid:
        return 0
    if isinstance(cell, pa.BinaryScalar):  # Strings too.
        return int(cell.as_buffer().size)
    if isinstance(cell, pa.DictionaryScalar | pa.ExtensionScalar):
        return _bytes_in(cell.value)
    if isinstance(cell, pa.StructScalar):
        return sum(_bytes_in(cell[position]) for position in range(len(cell)))
    if isinstance(cell, pa.ListScalar):  # Maps too.
        kind = str(cell.values.type)
        shares_buffers = "dictionary<" in kind or "_view" in kind  # Then nbytes counts other rows' values as well.
        return sum(map(_bytes_in, cell.values)) if shares_buffers else int(cell.values.nbytes)
    return 8
